"""Groups assigned operators into the fewest partitions that keep the graph acyclic."""

from collections import defaultdict
from collections.abc import Hashable, Sequence


def partition_ops(
    owners: Sequence[Hashable], predecessors: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Split the indices of `owners` into partitions with one owner each, in execution order.

    `predecessors[i]` lists the earlier operators that operator i reads from. Each partition takes
    every operator of its owner that is or becomes ready. With two owners the only choice is which
    starts, so trying both is optimal. With more the problem is NP-hard, and the next owner is the
    one whose ready operator has the most owner changes on a path after it.
    """
    distinct_owners = list(dict.fromkeys(owners))
    if len(distinct_owners) < 2:
        return [list(range(len(owners)))] if owners else []
    successors: list[list[int]] = [[] for _ in owners]
    change_counts = [0] * len(owners)
    for index in reversed(range(len(owners))):
        for predecessor in predecessors[index]:
            successors[predecessor].append(index)
            change_count = change_counts[index] + (owners[predecessor] != owners[index])
            change_counts[predecessor] = max(change_counts[predecessor], change_count)

    def partition_greedily(owner: Hashable) -> list[list[int]]:
        in_degrees = list(map(len, predecessors))
        ready = defaultdict(list)
        for index, in_degree in enumerate(in_degrees):
            if not in_degree:
                ready[owners[index]].append(index)
        priorities = {key: max(change_counts[i] for i in ready[key]) for key in ready}
        partitions = []
        while ready:
            if owner not in ready:
                owner = max(ready, key=lambda key: priorities[key])
            partition = ready[owner]
            for index in partition:  # grows as operators become ready
                for successor in successors[index]:
                    in_degrees[successor] -= 1
                    if not in_degrees[successor]:
                        key = owners[successor]
                        ready[key].append(successor)
                        priorities[key] = max(priorities.get(key, 0), change_counts[successor])
            del ready[owner], priorities[owner]
            partitions.append(sorted(partition))
        return partitions

    return min(map(partition_greedily, distinct_owners), key=len)


def find_connected_components(
    partition: Sequence[int], predecessors: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Split the operator indices in `partition` into connected components."""
    neighbors: dict[int, list[int]] = {index: [] for index in partition}
    for index in partition:
        for predecessor in predecessors[index]:
            if predecessor in neighbors:
                neighbors[index].append(predecessor)
                neighbors[predecessor].append(index)
    components, visited = [], set()
    for start in partition:
        if start not in visited:
            visited.add(start)
            component = [start]
            for index in component:
                unvisited = set(neighbors[index]) - visited
                visited |= unvisited
                component += unvisited
            components.append(sorted(component))
    return components
