"""Shortest augmenting paths on a CUDA device: a block for each problem, its threads over columns.

Costs are recomputed from the points, so memory is linear in their number.
"""

import math
from typing import Any

import numba.cuda
from numba import float64, int64

cuda: Any = numba.cuda  # its annotations describe the host's stubs, not device code

MOST_THREADS = 128
REAL_ROWS, INTEGER_ROWS = 2, 3


@cuda.jit(device=True)
def _cost(x: Any, y: Any, i: int, j: int) -> float:
    total = 0.0
    for d in range(x.shape[1]):
        gap = x[i, d] - y[j, d]
        total += gap * gap
    return total


@cuda.jit(device=True)
def _block_minimum(value: float, key: int, values: Any, keys: Any) -> tuple[float, int]:
    """The least (value, key) pair of all threads, whose number is a power of two."""
    me, half = cuda.threadIdx.x, cuda.blockDim.x // 2
    values[me], keys[me] = value, key
    cuda.syncthreads()
    while half > 0:
        if me < half:
            value, key = values[me + half], keys[me + half]
            if value < values[me] or (value == values[me] and key < keys[me]):
                values[me], keys[me] = value, key
        cuda.syncthreads()
        half //= 2
    value, key = values[0], keys[0]
    cuda.syncthreads()
    return value, key


@cuda.jit(device=True)
def _reduce(x: Any, y: Any, potential: Any, price: Any) -> None:
    """Start from each row's least cost, and then each column's. ``min`` does not compile here."""
    for i in range(cuda.threadIdx.x, len(x), cuda.blockDim.x):
        lowest = math.inf
        for j in range(len(x)):
            cost = _cost(x, y, i, j)
            lowest = cost if cost < lowest else lowest
        potential[i] = lowest
    cuda.syncthreads()
    for j in range(cuda.threadIdx.x, len(x), cuda.blockDim.x):
        lowest = math.inf
        for i in range(len(x)):
            cost = _cost(x, y, i, j) - potential[i]
            lowest = cost if cost < lowest else lowest
        price[j] = lowest


@cuda.jit(device=True)
def _search(
    start: int, x: Any, y: Any, duals: Any, paths: Any, values: Any, keys: Any
) -> tuple[float, int]:
    """Dijkstra from a free row. Returns the distance to the nearest free column, and the column."""
    (potential, price, distance), (owner, previous, settled) = duals, paths
    n, me, threads = len(x), cuda.threadIdx.x, cuda.blockDim.x
    for j in range(me, n, threads):
        distance[j], settled[j] = math.inf, 0
    row, reach, column = start, 0.0, -1
    while row >= 0:
        nearest, key = math.inf, 2 * n
        for j in range(me, n, threads):
            if j == column:
                settled[j] = 1
            if settled[j] == 0:
                through = _cost(x, y, row, j) - potential[row] - price[j] + reach
                if through < distance[j]:
                    distance[j], previous[j] = through, row
                rank = j + n if owner[j] >= 0 else j  # a free column wins a tie
                if distance[j] < nearest or (distance[j] == nearest and rank < key):
                    nearest, key = distance[j], rank
        reach, key = _block_minimum(nearest, key, values, keys)
        column = key % n
        row = owner[column]
    return reach, column


@cuda.jit(device=True)
def _augment(start: int, reach: float, column: int, partner: Any, duals: Any, paths: Any) -> None:
    (potential, price, distance), (owner, previous, settled) = duals, paths
    for j in range(cuda.threadIdx.x, len(partner), cuda.blockDim.x):
        if settled[j] == 1:
            price[j] -= reach - distance[j]
            potential[owner[j]] += reach - distance[j]
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        potential[start] += reach
        row = -1
        while row != start:
            row = previous[column]
            freed = partner[row]
            owner[column], partner[row] = row, column
            column = freed
    cuda.syncthreads()


@cuda.jit
def solve(
    xs: Any, ys: Any, starts: Any, partners: Any, potentials: Any, reals: Any, integers: Any
) -> None:
    """Match points ``starts[p]:starts[p + 1]`` of ``xs`` and ``ys``, whose costs must be finite."""
    values = cuda.shared.array(MOST_THREADS, float64)
    keys = cuda.shared.array(MOST_THREADS, int64)
    a, b = starts[cuda.blockIdx.x], starts[cuda.blockIdx.x + 1]
    x, y, partner = xs[a:b], ys[a:b], partners[a:b]
    duals = potentials[a:b], reals[0, a:b], reals[1, a:b]
    paths = integers[0, a:b], integers[1, a:b], integers[2, a:b]
    for j in range(cuda.threadIdx.x, b - a, cuda.blockDim.x):
        paths[0][j] = -1
    _reduce(x, y, duals[0], duals[1])
    cuda.syncthreads()
    for row in range(b - a):
        reach, column = _search(row, x, y, duals, paths, values, keys)
        _augment(row, reach, column, partner, duals, paths)
