"""The leaves of a random projection tree."""

import numpy as np

from ..._kernels import kernel


@kernel()
def halve(context: np.ndarray, order: np.ndarray, directions: np.ndarray) -> None:
    """Reorder the subjects so that each node of the tree holds its lower half first.

    ``directions`` has a row for each node, level by level. Ties split in the order given.
    """
    keys, spare = np.empty(len(order)), np.empty(len(order), np.int64)
    node, size = 0, len(order)
    while node < len(directions):
        for start in range(0, len(order), size):
            for i in range(size):
                spare[i], keys[i] = order[start + i], 0.0
                for axis in range(context.shape[1]):
                    keys[i] += context[spare[i], axis] * directions[node, axis]
            half, low, high = size // 2, start, start + size // 2
            pivot = np.partition(keys[:size], half)[half]
            ties = half
            for i in range(size):
                ties -= keys[i] < pivot
            for i in range(size):
                if keys[i] < pivot or (keys[i] == pivot and ties > 0):
                    ties -= keys[i] == pivot
                    order[low], low = spare[i], low + 1
                else:
                    order[high], high = spare[i], high + 1
            node += 1
        size //= 2
