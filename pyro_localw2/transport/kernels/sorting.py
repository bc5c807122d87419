"""Matching on a line, which is a sort."""

import numpy as np

from .simd import LANES, Pointer, count_less, keep_small, load, splat
from .workspace import Workspace, subroutine

# Up to here, comparing all pairs in vectors beats a merge, whose steps wait for one another.
_LONGEST_COUNTED = 512


@subroutine
def _sort_by_counting(keys: Pointer, n: int, width: int, order: Pointer, tally: Pointer) -> None:
    for i in range(width):
        tally[i] = 0
    for i in range(n, width):
        keys[i] = np.inf
    for i in range(n):
        key, rank = splat(keys[i]), 0
        for block in range(width // LANES):
            rank += count_less(load(keys, block * LANES), key)
        order[rank + tally[rank]] = i
        tally[rank] += 1


@subroutine
def _sort_by_merging(keys: Pointer, n: int, order: Pointer, merged: Pointer) -> None:
    keep_small()
    for i in range(n):
        order[i] = i
    run = 1
    while run < n:
        for start in range(0, n, 2 * run):
            middle, stop = min(start + run, n), min(start + 2 * run, n)
            i, j = start, middle
            for k in range(start, stop):
                left = j == stop or (i < middle and keys[order[i]] <= keys[order[j]])
                merged[k] = order[i if left else j]
                i, j = i + left, j + 1 - left
        for i in range(n):
            order[i] = merged[i]
        run *= 2


@subroutine
def match_on_line(w: Workspace, x: Pointer, y: Pointer) -> None:
    """Match by rank, and integrate the duals' slopes, 2(x - y) and 2(y - x), by trapezoids.

    That puts each step of a dual in the middle of its feasible range. The prices are added to.
    """
    keep_small()
    for keys, order in ((x, w.rows), (y, w.columns)):
        if w.n <= _LONGEST_COUNTED:
            _sort_by_counting(keys, w.n, w.width, order, w.tally)
        else:
            _sort_by_merging(keys, w.n, order, w.tally)
    potential, price, last_i, last_j = 0.0, 0.0, w.rows[0], w.columns[0]
    for rank in range(w.n):
        i, j = w.rows[rank], w.columns[rank]
        gaps = (x[i] - y[j]) + (x[last_i] - y[last_j])
        potential += gaps * (x[i] - x[last_i])
        price -= gaps * (y[j] - y[last_j])
        w.partner[i], w.potential[i] = j, potential
        w.price[j] += price
        last_i, last_j = i, j
