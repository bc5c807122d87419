"""Shortest augmenting paths on a CUDA device: a warp for each problem, its lanes over columns.

A lane keeps its columns' points, prices and distances in registers, and costs are recomputed, so a
step of the search writes no memory.
"""

import math
from functools import cache
from typing import Any

import numba.cuda
from numba import float64, int32, uint32

cuda: Any = numba.cuda  # its annotations describe the host's stubs, not device code

WARP = 32
_EVERY_LANE = 0xFFFFFFFF


@cuda.jit(device=True)
def _least(value: float) -> float:
    """Over the warp. The built-in ``min`` does not compile here."""
    step = WARP // 2
    while step:
        other = cuda.shfl_xor_sync(_EVERY_LANE, value, step)
        value, step = other if other < value else value, step // 2
    return value


@cuda.jit(device=True)
def _total(value: float) -> float:
    step = WARP // 2
    while step:
        value, step = value + cuda.shfl_xor_sync(_EVERY_LANE, value, step), step // 2
    return value


@cuda.jit(device=True)
def _normalise(x: Any, y: Any) -> float:
    """Divide both clouds by a power of two, which keeps every cost finite and rounds nothing."""
    largest = 1e-300
    for d in range(x.shape[1]):
        for j in range(cuda.threadIdx.x, len(x), WARP):
            for size in abs(x[j, d]), abs(y[j, d]):
                largest = size if size > largest else largest
    unit = math.ldexp(0.5, math.frexp(-_least(-largest))[1])
    for d in range(x.shape[1]):
        for j in range(cuda.threadIdx.x, len(x), WARP):
            x[j, d], y[j, d] = x[j, d] / unit, y[j, d] / unit
    cuda.syncthreads()
    return unit


@cuda.jit(device=True)
def _moments(cloud: Any, mean: Any) -> float:
    """Fill in the mean and return the sum of squares, or 0 if a few gaps dwarf many others.

    Prices taken from such a cloud, as with an outlier, would round its finer structure away.
    """
    (n, channels), squares, narrow = cloud.shape, 0.0, 0.0
    for d in range(channels):
        total = 0.0
        for j in range(cuda.threadIdx.x, n, WARP):
            total += cloud[j, d]
        mean[d] = _total(total) / n
        for j in range(cuda.threadIdx.x, n, WARP):
            squares += (cloud[j, d] - mean[d]) * (cloud[j, d] - mean[d])
    squares = _total(squares)
    for j in range(cuda.threadIdx.x + 1, n, WARP):
        gap = 0.0
        for d in range(channels):
            gap += (cloud[j, d] - cloud[j - 1, d]) * (cloud[j, d] - cloud[j - 1, d])
        narrow += gap < 1e-9 * squares
    return squares if 8 * _total(narrow) < n else 0.0


@cache
def build(slots: int, channels: int) -> Any:
    """A kernel for clouds of up to ``slots * WARP`` points. Lane ``l`` has columns ``l + k WARP``.

    Both numbers are constants to the compiler, which can then unroll the loops over them.
    """
    width = slots * WARP

    @cuda.jit(device=True)
    def cost(x: Any, columns: Any, i: int, k: int) -> float:
        total = 0.0
        for d in range(channels):
            gap = x[uint32(i), d] - columns[k, d]  # an unsigned index needs no test of its sign
            total += gap * gap
        return total

    @cuda.jit(device=True)
    def guess_prices(x: Any, y: Any, price: Any) -> None:
        """Those that are right if one cloud is the other, moved and stretched."""
        x_mean, y_mean = cuda.local.array(channels, float64), cuda.local.array(channels, float64)
        x_squares, y_squares = _moments(x, x_mean), _moments(y, y_mean)
        for k in range(slots):
            j, price[k] = cuda.threadIdx.x + k * WARP, 0.0
            if j < len(x) and x_squares > 1e-200 and y_squares > 1e-200:
                for d in range(channels):
                    far, near = y[j, d] - x_mean[d], y[j, d] - y_mean[d]
                    price[k] += far * far - near * near * math.sqrt(x_squares / y_squares)

    @cuda.jit(device=True)
    def add_row(start: int, x: Any, columns: Any, price: Any, shared: Any) -> None:
        """Search from a free row to the nearest free column, and flip the pairs on that path."""
        potential, partner, owner, path = shared
        distance, previous = cuda.local.array(slots, float64), cuda.local.array(slots, int32)
        n, lane, waiting = len(x), cuda.threadIdx.x, uint32(0)
        for k in range(slots):
            distance[k], previous[k] = math.inf, start
            waiting = uint32(waiting | (lane + k * WARP < n) << k)
        row, reach, column = int32(start), 0.0, int32(0)
        while row >= 0:
            offset, nearest, slot = reach - potential[uint32(row)], math.inf, int32(0)
            for k in range(slots):
                if waiting >> k & 1:
                    through = cost(x, columns, row, k) - price[k] + offset
                    if through < distance[k]:
                        distance[k], previous[k] = through, row
                    if distance[k] < nearest:
                        nearest, slot = distance[k], int32(k)
            reach = _least(nearest)
            winner = cuda.ffs(cuda.ballot_sync(_EVERY_LANE, nearest == reach)) - 1
            column = int32(winner + WARP * cuda.shfl_sync(_EVERY_LANE, slot, winner))
            if lane == winner:
                waiting = uint32(waiting ^ 1 << slot)
            row = owner[uint32(column)]
        cuda.syncthreads()
        for k in range(slots):
            j = lane + k * WARP
            if j < n and not waiting >> k & 1:
                price[k], path[j] = price[k] - (reach - distance[k]), previous[k]
                if j == column:
                    potential[start] += reach
                else:
                    potential[owner[j]] += reach - distance[k]
        cuda.syncthreads()
        while lane == 0 and row != start:
            row = path[column]
            freed = partner[row]
            owner[column], partner[row] = row, column
            column = freed
        cuda.syncthreads()

    @cuda.jit(device=True)
    def centre_duals(x: Any, columns: Any, price: Any, shared: Any, out: Any) -> None:
        """Move each pair's duals to the middle of the range that the other pairs leave them."""
        potential, partner, owner, _ = shared
        n, lane, column_slack = len(x), cuda.threadIdx.x, cuda.local.array(slots, float64)
        for k in range(slots):
            column_slack[k] = math.inf
        for i in range(n):
            row_slack = math.inf
            for k in range(slots):
                j = lane + k * WARP
                if j < n and j != partner[i]:
                    slack = cost(x, columns, i, k) - price[k] - potential[i]
                    row_slack = slack if slack < row_slack else row_slack
                    column_slack[k] = slack if slack < column_slack[k] else column_slack[k]
            row_slack = _least(row_slack)
            if lane == 0:
                out[i] = potential[i] + row_slack / 2
        cuda.syncthreads()
        for k in range(slots):
            if lane + k * WARP < n:
                i = owner[lane + k * WARP]
                out[i] = out[i] - column_slack[k] / 2 if n > 1 else 0.0
        cuda.syncthreads()

    @cuda.jit
    def solve(xs: Any, ys: Any, starts: Any, partners: Any, potentials: Any) -> None:
        """Match the finite points ``starts[p]:starts[p + 1]``, and overwrite them.

        ``potentials`` may be empty.
        """
        potential = cuda.shared.array(width, float64)
        partner = cuda.shared.array(width, int32)
        owner = cuda.shared.array(width, int32)
        path = cuda.shared.array(width, int32)
        a, b, lane = starts[cuda.blockIdx.x], starts[cuda.blockIdx.x + 1], cuda.threadIdx.x
        x, y, price = xs[a:b], ys[a:b], cuda.local.array(slots, float64)
        for j in range(lane, width, WARP):
            potential[j], owner[j] = 0.0, -1
        unit, shared = _normalise(x, y), (potential, partner, owner, path)
        guess_prices(x, y, price)
        columns = cuda.local.array((slots, channels), float64)
        for k in range(slots):
            for d in range(channels):
                columns[k, d] = y[lane + k * WARP, d] if lane + k * WARP < b - a else 0.0
        for row in range(b - a):
            add_row(row, x, columns, price, shared)
        if len(potentials):
            centre_duals(x, columns, price, shared, potentials[a:b])
        for i in range(lane, b - a, WARP):
            partners[a + i] = a + partner[i]
            if len(potentials):
                potentials[a + i] = potentials[a + i] * unit * unit

    return solve
