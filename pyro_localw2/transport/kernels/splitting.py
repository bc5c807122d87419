"""The leaves of a random projection tree."""

import numpy as np

from ..._kernels import Int1, Real1, Real2, kernel
from .workspace import subroutine


@subroutine
def _ranked(keys: np.ndarray, size: int, rank: int, scratch: np.ndarray) -> float:
    """Hoare's selection among the first keys. numba takes eight seconds to compile its own."""
    for i in range(size):
        scratch[i] = keys[i]
    low, high = 0, size - 1
    while low < high:
        pivot, i, j = scratch[rank], low, high
        while i <= j:
            while scratch[i] < pivot:
                i += 1
            while pivot < scratch[j]:
                j -= 1
            if i <= j:
                scratch[i], scratch[j] = scratch[j], scratch[i]
                i, j = i + 1, j - 1
        low, high = i if j < rank else low, j if rank < i else high
    return scratch[rank]


@kernel()
def halve(
    context: Real2, order: Int1, directions: Real2, keys: Real1, scratch: Real1, spare: Int1
) -> None:
    """Reorder the subjects so that each node of the tree holds its lower half first.

    ``directions`` has a row for each node, level by level. Ties split in the order given.
    """
    node, size = 0, len(order)
    while node < len(directions):
        for start in range(0, len(order), size):
            for i in range(size):
                spare[i], keys[i] = order[start + i], 0.0
                for axis in range(context.shape[1]):
                    keys[i] += context[spare[i], axis] * directions[node, axis]
            half, low, high = size // 2, start, start + size // 2
            pivot = _ranked(keys, size, half, scratch)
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
