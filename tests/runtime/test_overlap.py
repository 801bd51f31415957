from itertools import combinations, product

import numpy as np

from hal.runtime.overlap import has_overlap


def test_overlap_matches_the_pairwise_comparison():
    rng, memory, results = np.random.default_rng(0), np.zeros((12, 16), np.uint8), set()

    def create_view():
        array = memory.view(rng.choice([np.uint8, np.float32]))
        index = tuple(
            slice(*sorted(rng.integers(0, size + 1, 2)), rng.integers(1, 4)) for size in array.shape
        )
        return array[index][:: rng.choice([1, -1])].transpose(rng.permutation(2))

    for _ in range(1000):
        outputs, inputs = ([create_view() for _ in range(rng.integers(4))] for _ in range(2))
        pairs = [*combinations(outputs, 2), *product(outputs, inputs)]
        expected = any(np.shares_memory(*pair) for pair in pairs)
        assert has_overlap(outputs, inputs) == expected
        results.add(expected)
    assert results == {False, True}


def test_the_columns_of_a_matrix_are_disjoint():
    matrix = np.zeros((3, 500), np.float32)
    assert not has_overlap(matrix.T)
    assert has_overlap(matrix.T, [matrix[2, 499:]])


def test_device_buffers_overlap_only_themselves():
    first, second = object(), object()
    assert not has_overlap([first], [second, second])
    assert has_overlap([first, first])
    assert has_overlap([first], [first])
