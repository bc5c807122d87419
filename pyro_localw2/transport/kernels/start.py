"""First prices and pairs for the path search. They decide only how long it takes."""

import numpy as np

from .augmenting import row_minimum
from .simd import (
    LANES,
    Pointer,
    at,
    first_equal,
    keep_small,
    lane,
    least,
    lesser,
    load,
    lower,
    splat,
    store,
    where_less,
    with_lane,
)
from .sorting import match_on_line
from .workspace import Workspace, subroutine


@subroutine
def _project(w: Workspace, cloud: Pointer, out: Pointer) -> None:
    for block in range(w.width // LANES):
        total = splat(0.0)
        for d in range(w.channels):
            total = total + splat(w.axis[d]) * load(cloud, d * w.width + block * LANES)
        store(out, block * LANES, total)


@subroutine
def dot(a: Pointer, b: Pointer, width: int) -> float:
    sums, total = splat(0.0), 0.0
    for block in range(width // LANES):
        sums = sums + load(a, block * LANES) * load(b, block * LANES)
    for k in range(LANES):
        total += lane(sums, k)
    return total


@subroutine
def _find_main_axis(w: Workspace) -> None:
    """A few power iterations on both clouds together."""
    for d in range(w.channels):
        w.axis[d] = 1.0 / (d + 1.37)
    for _ in range(4):
        _project(w, w.x, w.distance)
        _project(w, w.y, w.offset)
        norm = 1e-300
        for d in range(w.channels):
            w.axis[d] = dot(at(w.x, d * w.width), w.distance, w.width)
            w.axis[d] += dot(at(w.y, d * w.width), w.offset, w.width)
            norm += w.axis[d] * w.axis[d]
        for d in range(w.channels):
            w.axis[d] /= np.sqrt(norm)


@subroutine
def price_by_rank(w: Workspace) -> None:
    """Add the exact prices of the problem along the main axis and, in a plane, across it."""
    keep_small()
    _find_main_axis(w)
    for _ in range(2 if w.channels == 2 else 1):
        _project(w, w.x, w.distance)
        _project(w, w.y, w.offset)
        match_on_line(w, w.distance, w.offset)
        w.axis[0], w.axis[1] = -w.axis[1], w.axis[0]


@subroutine
def raise_prices(w: Workspace) -> None:
    """Raise each price until some row is indifferent between that column and its cheapest."""
    for block in range(w.width // LANES):
        store(w.distance, block * LANES, splat(np.inf))
    for i in range(w.n):
        cost = at(w.cost, i * w.width)
        potential = splat(row_minimum(cost, w.price, w.width))
        for block in range(w.width // LANES):
            lower(w.distance, block * LANES, load(cost, block * LANES) - potential)
    for j in range(w.n):
        w.price[j] = w.distance[j]


@subroutine
def _cheapest(cost: Pointer, price: Pointer, width: int) -> tuple[int, float]:
    """A row's cheapest column, and its margin over the next."""
    lowest, second, lowest_block, blocks = splat(np.inf), splat(np.inf), splat(0.0), splat(0.0)
    for block in range(width // LANES):
        value = load(cost, block * LANES) - load(price, block * LANES)
        second = lesser(where_less(value, lowest, lowest, value), second)
        lowest_block = where_less(value, lowest, blocks, lowest_block)
        lowest = lesser(value, lowest)
        blocks = blocks + splat(LANES)
    best = least(lowest)
    k = first_equal(lowest, best)
    return int(lane(lowest_block, k)) + k, lane(least(with_lane(lowest, k, second)) - best, 0)


@subroutine
def bid(w: Workspace) -> None:
    """Match most rows by Jonker and Volgenant's row reduction, an auction with no increment.

    Bids are cheaper than a search's steps but may go on for ever, so they are rationed.
    """
    for i in range(w.n):
        w.rows[i], w.owner[i], w.partner[i] = i, -1, -1
    waiting, ration = w.n, (3 if w.channels == 2 else 4) * w.n
    while waiting > 0 and ration > 0:
        ration -= waiting + 4
        outbid = 0
        for k in range(waiting):
            i = w.rows[k]
            j, margin = _cheapest(at(w.cost, i * w.width), w.price, w.width)
            w.price[j] -= margin
            w.rows[outbid] = w.owner[j]
            outbid += w.owner[j] >= 0
            w.owner[j] = i
        waiting = outbid
    for j in range(w.n):
        if w.owner[j] >= 0:
            w.partner[w.owner[j]] = j
