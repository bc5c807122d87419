"""Solve all neighbourhoods of a time slice, each from the solution of a similar one."""

from typing import NamedTuple

import numpy as np

from ..._kernels import kernel, run_in_chunks
from ..assignment import ENTRIES_PER_THREAD
from ..neighbourhoods import Neighbourhoods
from .augmenting import complete, fill_costs
from .simd import (
    LANES,
    Pointer,
    at,
    count_less,
    keep_small,
    lesser,
    load,
    pointer,
    splat,
    store,
    where_less,
)
from .solver import gather, is_wild, match, normalise
from .workspace import Workspace, allocate, carve, subroutine


def solve_slices(
    x: np.ndarray, y: np.ndarray, neighbourhoods: Neighbourhoods, patterns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For ``(S, N, D)`` clouds, each slice's sum of W2² over centres, and its two gradients."""
    slices, subjects, channels = x.shape
    members, starts, index = neighbourhoods.members, neighbourhoods.starts, neighbourhoods.index
    order, parents = _spanning_forest(neighbourhoods, warm=channels > 1)
    total, x_gradient, y_gradient = np.zeros(slices), np.zeros_like(x), np.zeros_like(y)
    sizes = np.diff(starts)

    # Some times are much harder than others, so each thread takes the next slice when it is free.
    pending = iter(range(slices))

    def work(*_: int) -> None:
        reals, integers = allocate(int(sizes.max()), channels)
        solved = np.empty((2, len(members)), np.int64), np.empty(len(members))
        for s in pending:
            for pattern in range(patterns[s].max() + 1):
                chosen = patterns[s] == pattern
                centres = np.bincount(index[chosen], minlength=len(order))
                total[s] += _solve_slice(
                    x[s], y[s], x_gradient[s], y_gradient[s], chosen, members, starts, centres,
                    order, parents, *solved, reals, integers,
                )  # fmt: skip

    entries = int(sizes @ sizes) if channels > 1 else 8 * len(members)
    run_in_chunks(work, slices, grain=1 + ENTRIES_PER_THREAD // max(entries, subjects))
    return total, x_gradient, y_gradient


def _spanning_forest(neighbourhoods: Neighbourhoods, warm: bool) -> tuple[np.ndarray, np.ndarray]:
    """An order with parents first, and each neighbourhood's parent (or -1), a similar one."""
    from scipy.sparse import coo_matrix, csgraph
    from scipy.spatial import KDTree

    centres, count = neighbourhoods.centres, len(neighbourhoods.centres)
    if not warm or count == 1 or len(neighbourhoods.members) < 12 * count:
        return np.arange(count), np.full(count, -1)
    near = KDTree(centres).query(centres, k=min(count, 9))[1][:, 1:]
    ends = np.repeat(np.arange(count), near.shape[1]), near.reshape(-1)
    changes = np.empty(near.size)
    _count_changes(neighbourhoods.members, neighbourhoods.starts, *ends, changes)
    # Dear edges to one extra node join the components under one root.
    weights = np.concatenate([changes, np.full(count, changes.max() + 1)])
    rows, columns = np.append(ends[0], np.arange(count)), np.append(ends[1], np.full(count, count))
    graph = coo_matrix(
        (weights, (rows.astype(np.int32), columns.astype(np.int32))), (count + 1,) * 2
    )
    tree = csgraph.minimum_spanning_tree(graph)
    order, parents = csgraph.breadth_first_order(tree, count, directed=False)
    return order[1:].astype(np.int64), np.where(parents == count, -1, parents)[:-1].astype(np.int64)


@kernel()
def _count_changes(
    members: np.ndarray, starts: np.ndarray, a: np.ndarray, b: np.ndarray, changes: np.ndarray
) -> None:
    """The number of subjects in just one of neighbourhoods ``a[k]`` and ``b[k]``."""
    for k in range(len(a)):
        i, i_stop, j, j_stop = starts[a[k]], starts[a[k] + 1], starts[b[k]], starts[b[k] + 1]
        count = (i_stop - i) + (j_stop - j)
        while i < i_stop and j < j_stop:
            left, right = members[i], members[j]
            count -= 2 * (left == right)
            i, j = i + (left <= right), j + (right <= left)
        changes[k] = count


class _Solution(NamedTuple):
    """One neighbourhood's members, and each one's partner (as a position) and potential."""

    n: int
    members: Pointer
    partner: Pointer
    potential: Pointer


@subroutine
def _inherit(w: Workspace, parent: _Solution, members: Pointer) -> int:
    """Keep the parent's pairs whose two ends are still here, and return how many there are."""
    keep_small()
    position, kept, i, k = w.rows, 0, 0, 0  # twice the width, as it runs on into columns
    for j in range(parent.n):
        position[j] = -1
    while i < w.n and k < parent.n:
        here, there = members[i], parent.members[k]
        position[k] = i if here == there else -1
        i, k = i + (here <= there), k + (there <= here)
    for i in range(w.n):
        w.partner[i] = -1
    for k in range(parent.n):
        i, j = position[k], position[parent.partner[k]]
        if i >= 0 and j >= 0:
            w.partner[i], w.potential[i] = j, parent.potential[k]
            kept += 1
    return kept


@subroutine
def _resume(w: Workspace) -> None:
    """Price every column as high as the inherited potentials allow, and match the other rows."""
    fill_costs(w)
    for j in range(w.n):
        w.price[j] = np.inf
    for i in range(w.n):
        j = w.partner[i]
        if j >= 0:
            w.price[j] = w.cost[i * w.width + j] - w.potential[i]
        else:
            w.potential[i] = -np.inf
    for block in range(w.width // LANES):
        j = block * LANES
        price = load(w.price, j)
        if count_less(price, splat(np.inf)) < LANES:
            highest = splat(np.inf)
            for i in range(w.n):
                highest = lesser(load(w.cost, i * w.width + j) - splat(w.potential[i]), highest)
            store(w.price, j, where_less(price, splat(np.inf), price, highest))
    complete(w)


@subroutine
def _add_gradients(
    solution: _Solution, x: np.ndarray, y: np.ndarray, dx: np.ndarray, dy: np.ndarray, weight: float
) -> float:
    total = 0.0
    for k in range(solution.n):
        i, j = solution.members[k], solution.members[solution.partner[k]]
        for d in range(x.shape[1]):
            gap = x[i, d] - y[j, d]
            total += gap * gap
            dx[i, d] += 2 * weight * gap
            dy[j, d] -= 2 * weight * gap
    return weight * total


@kernel(_nrt=True)
def _solve_slice(
    x: np.ndarray,
    y: np.ndarray,
    x_gradient: np.ndarray,
    y_gradient: np.ndarray,
    chosen: np.ndarray,
    members: np.ndarray,
    starts: np.ndarray,
    centres: np.ndarray,
    order: np.ndarray,
    parents: np.ndarray,
    pairs: np.ndarray,
    potentials: np.ndarray,
    reals: np.ndarray,
    integers: np.ndarray,
) -> float:
    """Sum W2² over the chosen subjects of each neighbourhood, once for each of its centres."""
    total = 0.0
    present, partners, duals = pointer(pairs), at(pointer(pairs), len(members)), pointer(potentials)
    # How many points each neighbourhood can pass on, which is none if it was wild or not solved.
    passes_on = np.zeros(len(order) + 1, np.int64)
    for g in order:
        if centres[g] == 0:
            continue
        n, start = 0, starts[g]
        for k in range(start, starts[g + 1]):
            present[start + n] = members[k]
            n += chosen[members[k]]
        solution = _Solution(n, at(present, start), at(partners, start), at(duals, start))
        w = carve(reals, integers, n, x.shape[1])
        unit = normalise(w, gather(w, pointer(x), pointer(y), solution.members))
        wild = w.channels > 1 and (is_wild(w, w.x) or is_wild(w, w.y))
        tame = unit == 1 and not wild
        k, size = starts[parents[g]], passes_on[parents[g]]
        parent = _Solution(size, at(present, k), at(partners, k), at(duals, k))
        if tame and 0 < size <= 2 * n and 4 * _inherit(w, parent, solution.members) >= 3 * n:
            _resume(w)
        else:
            match(w, wild)
        for i in range(n):
            solution.partner[i], solution.potential[i] = w.partner[i], w.potential[i]
        passes_on[g] = n if tame else 0
        total += _add_gradients(solution, x, y, x_gradient, y_gradient, centres[g] / n)
    return total
