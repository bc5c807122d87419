"""Solve one assignment problem from cold, at any scale, and batches of them."""

import math

import numpy as np

from ..._kernels import Int1, Int2, Real1, Real2, Real3, kernel
from .augmenting import centre_duals, complete, fill_costs, row_minimum
from .simd import (
    LANES,
    Pointer,
    add_square,
    at,
    count_less,
    keep_small,
    lane,
    least,
    lesser,
    load,
    lower,
    pointer,
    splat,
    store,
)
from .sorting import match_on_line
from .start import bid, dot, price_by_rank, raise_prices
from .workspace import Workspace, carve, subroutine


@subroutine
def is_wild(w: Workspace, cloud: Pointer) -> bool:
    """Whether a few gaps dwarf many others, as with an outlier or distant clusters.

    A mean, a scale or a price taken from such a cloud would round its finer structure away.
    """
    gaps, zero, narrow = w.distance, splat(0.0), 0
    for block in range(w.width // LANES):
        total = zero
        for d in range(w.channels):
            j = d * w.width + block * LANES
            total = add_square(total, load(cloud, j + 1) - load(cloud, j))
        store(gaps, block * LANES, zero - total)  # negated, so that the widest is the least
    for i in range(w.n - 1, w.width):
        gaps[i] = np.nan
    widest = zero
    for block in range(w.width // LANES):
        widest = lesser(load(gaps, block * LANES), widest)
    limit = least(widest) * splat(1e-6) - splat(1e-300)
    for block in range(w.width // LANES):
        narrow += count_less(limit, load(gaps, block * LANES))
    return 8 * narrow >= w.n


@subroutine
def _rescale(w: Workspace, values: Pointer, factor: float) -> None:
    for block in range(w.channels * w.width // LANES):
        store(values, block * LANES, load(values, block * LANES) * splat(factor))


@subroutine
def _centre(w: Workspace, cloud: Pointer, sign: float) -> float:
    """Centre a cloud, add ``sign`` times its mean to the shift, and return its norm."""
    for d in range(w.channels):
        values, total = at(cloud, d * w.width), 0.0
        for i in range(w.n):
            total += values[i]
        mean = total / w.n
        for i in range(w.n):
            values[i] -= mean
        w.shift[d] += sign * mean
    return math.sqrt(dot(cloud, cloud, w.channels * w.width))


@subroutine
def _reduce_costs(w: Workspace) -> None:
    """Take each row's least cost and then each column's out of the matrix, before any sum."""
    for block in range(w.width // LANES):
        store(w.distance, block * LANES, splat(np.inf))
    for i in range(w.n):
        cost = at(w.cost, i * w.width)
        w.base[i] = row_minimum(cost, w.price, w.width)
        for block in range(w.width // LANES):
            reduced = load(cost, block * LANES) - splat(w.base[i])
            store(cost, block * LANES, reduced)
            lower(w.distance, block * LANES, reduced)
    for i in range(w.n):
        cost = at(w.cost, i * w.width)
        for j in range(w.n):
            cost[j] -= w.distance[j]
        w.partner[i] = i if cost[i] == 0 else -1


@subroutine
def _align(w: Workspace) -> float:
    """Give y the mean and spread of x, which leaves the matching as it is; return y's factor.

    ``base`` gets what that takes out of each row's dual.
    """
    for d in range(w.channels):
        w.shift[d] = 0.0
    x_norm, y_norm = _centre(w, w.x, 1.0), _centre(w, w.y, -1.0)
    factor = x_norm / y_norm if min(x_norm, y_norm) > 1e-140 else 1.0
    _rescale(w, w.y, factor)
    for i in range(w.n):
        w.base[i] = 0.0
    for d in range(w.channels):
        x, shift, stretch = at(w.x, d * w.width), w.shift[d], 1 - 1 / factor
        for i in range(w.n):
            w.base[i] += x[i] * (x[i] * stretch + 2 * shift)
    return factor


@subroutine
def match(w: Workspace, wild: bool) -> None:
    """Find ``partner`` and ``potential`` for the clouds in ``x`` and ``y``, and overwrite those."""
    keep_small()
    for j in range(w.n):
        w.price[j] = 0.0
    if w.channels == 1 or w.n == 1:
        match_on_line(w, w.x, w.y)
        return
    if wild:
        factor = 1.0
        fill_costs(w)
        _reduce_costs(w)
    else:
        factor = _align(w)
        price_by_rank(w)
        fill_costs(w)
        raise_prices(w)
        bid(w)
    complete(w)
    centre_duals(w)
    for i in range(w.n):
        w.potential[i] = w.potential[i] / factor + w.base[i]


@subroutine
def gather(w: Workspace, x: Pointer, y: Pointer, members: Pointer) -> float:
    """Copy the listed points of two (points, channels) arrays in.

    Returns their largest magnitude, which is infinite if any value is not finite.
    """
    for d in range(w.channels):
        for i in range(w.n):
            w.x[d * w.width + i] = x[members[i] * w.channels + d]
            w.y[d * w.width + i] = y[members[i] * w.channels + d]
        for i in range(w.n, w.width):
            w.x[d * w.width + i] = w.y[d * w.width + i] = 0.0
    return magnitude(w.x, 2 * w.channels * w.width)


@subroutine
def magnitude(values: Pointer, count: int) -> float:
    lowest, poison = splat(0.0), splat(0.0)
    for block in range(count // LANES):
        vector = load(values, block * LANES)
        lowest = lesser(lesser(vector, splat(0.0) - vector), lowest)
        poison = poison + (vector - vector)
    return -lane(least(lowest), 0) if count_less(poison, splat(1.0)) == LANES else np.inf


@subroutine
def normalise(w: Workspace, largest: float) -> float:
    """Bring clouds whose squares would overflow or vanish into range; return the unit used."""
    if largest == 0 or 1e-50 < largest < 1e50:
        return 1.0
    unit = math.ldexp(1.0, min(max(math.frexp(largest)[1], -1000), 1000))
    _rescale(w, w.x, 1 / unit)
    _rescale(w, w.y, 1 / unit)
    return unit


@kernel()
def solve(
    x: Real3,
    y: Real3,
    partner: Int2,
    potential: Real2,
    reals: Real1,
    integers: Int1,
) -> int:
    """Fill in `assign`'s results. Returns the first problem that is not finite, or -1."""
    problems, n, channels = x.shape
    w = carve(reals, integers, n, channels)
    for i in range(n):
        w.members[i] = i
    for p in range(problems):
        start = p * n * channels
        largest = gather(w, at(pointer(x), start), at(pointer(y), start), w.members)
        if largest == np.inf:
            return p
        unit = normalise(w, largest)
        match(w, channels > 1 and (is_wild(w, w.x) or is_wild(w, w.y)))
        total = 0.0
        for i in range(n):
            total += w.potential[i]
        for i in range(n):
            partner[p, i] = w.partner[i]
            potential[p, i] = (w.potential[i] - total / n) * unit * unit
    return -1
