import itertools

import numpy as np
import pytest

from hal.planning.partitioner import partition_ops


@pytest.mark.parametrize("seed", range(40))
def test_two_backends_get_the_fewest_partitions(seed):
    rng = np.random.default_rng(seed)
    owners = rng.integers(0, 2, 6).tolist()
    predecessors = [[j for j in range(i) if rng.random() < 0.3] for i in range(6)]

    def is_topological(order):
        return all(order.index(j) < order.index(i) for i in order for j in predecessors[i])

    orders = filter(is_topological, itertools.permutations(range(6)))
    min_count = min(len(list(itertools.groupby(order, owners.__getitem__))) for order in orders)
    partitions = partition_ops(owners, predecessors)
    assert len(partitions) == min_count
    assert is_topological([index for partition in partitions for index in partition])
    assert all(len({owners[index] for index in partition}) == 1 for partition in partitions)
