"""Shortest augmenting paths on a dense cost matrix, from any prices and partial matching."""

import numpy as np

from .simd import (
    LANES,
    Pointer,
    add_square,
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
from .workspace import Workspace, subroutine


@subroutine
def fill_costs(w: Workspace) -> None:
    """Squared distances by differences, which do not cancel as the expanded square does."""
    for i in range(0, w.n, 4):
        # Four rows share each load of y. Rows past n fall in the padding.
        for block in range(w.width // LANES):
            j = block * LANES
            sum0 = sum1 = sum2 = sum3 = splat(0.0)
            for d in range(w.channels):
                x, y = at(w.x, d * w.width + i), load(w.y, d * w.width + j)
                sum0, sum1 = add_square(sum0, y - splat(x[0])), add_square(sum1, y - splat(x[1]))
                sum2, sum3 = add_square(sum2, y - splat(x[2])), add_square(sum3, y - splat(x[3]))
            cost = at(w.cost, i * w.width + j)
            store(cost, 0, sum0)
            store(cost, w.width, sum1)
            store(cost, 2 * w.width, sum2)
            store(cost, 3 * w.width, sum3)
    for j in range(w.n, w.width):
        w.price[j] = -np.inf


@subroutine
def row_minimum(cost: Pointer, price: Pointer, width: int) -> float:
    lowest = splat(np.inf)
    for block in range(width // LANES):
        lowest = lesser(load(cost, block * LANES) - load(price, block * LANES), lowest)
    return lane(least(lowest), 0)


@subroutine
def _settle_nearest(
    cost: Pointer, price: Pointer, distance: Pointer, width: int, offset: float
) -> tuple[int, float]:
    """Relax the edges of one row, then settle the nearest column and return it with its distance.

    A settled column's distance is NaN, which no comparison changes or picks.
    """
    lowest, lowest_block, blocks = splat(np.inf), splat(0.0), splat(0.0)
    for block in range(width // LANES):
        j = block * LANES
        reach = lower(distance, j, load(cost, j) - load(price, j) + splat(offset))
        lowest_block = where_less(reach, lowest, blocks, lowest_block)
        lowest = lesser(reach, lowest)
        blocks = blocks + splat(LANES)
    nearest = least(lowest)
    k = first_equal(lowest, nearest)
    j = int(lane(lowest_block, k))
    # A scalar store here would stall the next scan's vector load.
    store(distance, j, load(distance, j) + with_lane(splat(0.0), k, splat(np.nan)))
    return j + k, lane(nearest, 0)


@subroutine
def _search(w: Workspace, row: int) -> int:
    """Dijkstra from a free row to the nearest free column. Returns the number of the last step."""
    for block in range(w.width // LANES):
        store(w.distance, block * LANES, splat(np.inf))
    step, offset = 0, 0.0
    while True:
        cost = at(w.cost, row * w.width)
        column, reach = _settle_nearest(cost, w.price, w.distance, w.width, offset)
        if step % 8 == 7 and reach == w.settled_at[step - 7]:
            # Repeated points make long runs of ties, and any free column among them will do.
            for j in range(w.n):
                if w.owner[j] < 0 and w.distance[j] == reach:
                    column = j
        w.rows[step], w.offset[step] = row, offset
        w.columns[step], w.settled_at[step] = column, reach
        row = w.owner[column]
        if row < 0:
            return step
        offset = reach - (w.spare[column] - w.price[column])
        step += 1


@subroutine
def augment(w: Workspace, row: int) -> None:
    """Match one more row. ``spare`` holds the cost of each matched column's pair."""
    last = _search(w, row)
    column, reach = w.columns[last], w.settled_at[last]
    for step in range(last, -1, -1):
        # The scans keep no predecessors: the row that set a distance reproduces it to the bit.
        row = w.rows[step]
        cost = w.cost[row * w.width + column]
        if step == 0 or cost - w.price[column] + w.offset[step] == reach:
            w.partner[row], w.owner[column], w.spare[column] = column, row, cost
            before = max(step - 1, 0)
            column, reach = w.columns[before], w.settled_at[before]
    for step in range(last):
        w.price[w.columns[step]] += w.settled_at[step] - w.settled_at[last]


@subroutine
def complete(w: Workspace) -> None:
    """Finish a matching in which each matched row already has its cheapest column at the prices."""
    keep_small()
    for j in range(w.n):
        w.owner[j] = -1
    for i in range(w.n):
        j = w.partner[i]
        if j >= 0:
            w.owner[j], w.spare[j] = i, w.cost[i * w.width + j]
    for i in range(w.n):
        if w.partner[i] < 0:
            augment(w, i)
    for i in range(w.n):
        w.potential[i] = w.spare[w.partner[i]] - w.price[w.partner[i]]


@subroutine
def centre_duals(w: Workspace) -> None:
    """Move each pair's duals to the middle of the range that the other pairs' duals leave them."""
    for i in range(w.n):
        w.cost[i * w.width + w.partner[i]] = np.inf
    for block in range(w.width // LANES):
        store(w.distance, block * LANES, splat(np.inf))
    for i in range(w.n):
        cost, potential, row_slack = at(w.cost, i * w.width), splat(w.potential[i]), splat(np.inf)
        for block in range(w.width // LANES):
            j = block * LANES
            slack = load(cost, j) - load(w.price, j) - potential
            row_slack = lesser(slack, row_slack)
            lower(w.distance, j, slack)
        w.offset[i] = lane(least(row_slack), 0)
    for i in range(w.n):
        w.potential[i] += 0.5 * (w.offset[i] - w.distance[w.partner[i]])
