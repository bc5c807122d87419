"""Sparse LU factors: as straight code for a small matrix, and as a table of row operations."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...compiler.expression import ZERO, Expr, load, rows
from ...compiler.program import Block, Call, Sweep, assign

_MOST_WRITTEN_OUT, _MOST_ELIMINATIONS = 3000, 30_000_000

Matrix = Mapping[int, Mapping[int, Expr]]
_Pivots = list[tuple[int, list[int], list[int]]]
"""Each pivot, with the rows below it and the columns to its right that have an entry."""


class Factors(NamedTuple):
    factorise: list[Call]
    solve: list[Call]
    """In place, for the vector at ``b``."""


def factors(matrix: Matrix, state: int, first: int) -> Factors | None:
    """They take the rows from ``first`` on. None means that a step would take seconds."""
    pivots = _order(matrix)
    eliminations = sum(len(below) * len(right) for _, below, right in pivots)
    if eliminations > _MOST_ELIMINATIONS:
        return None
    small = eliminations <= _MOST_WRITTEN_OUT
    return (_written_out if small else _tabulated)(matrix, pivots, state, first)


def _order(matrix: Matrix) -> _Pivots:
    """Each pivot is the diagonal element that fills in least, by Markowitz's count.

    Values have no say: a poor pivot spoils the error estimate, and the shorter step that follows
    makes the diagonal dominant again.
    """
    right = {i: set(row) - {i} for i, row in matrix.items()}
    below, pivots = {i: set[int]() for i in matrix}, []
    for i, row in right.items():
        for j in row:
            below[j].add(i)
    while right:
        j = min(right, key=lambda i: len(right[i]) * len(below[i]))
        across, down = right.pop(j), below.pop(j)
        pivots.append((j, sorted(down), sorted(across)))
        for lines, others, entries in ((right, down, across), (below, across, down)):
            for i in others:
                lines[i] |= entries
                lines[i] -= {i, j}
    return pivots


def _written_out(matrix: Matrix, pivots: _Pivots, state: int, first: int) -> Factors:
    entries = {(i, j): value for i, row in matrix.items() for j, value in row.items()}
    for j, below, right in pivots:
        inverse = entries[j, j] = 1 / entries[j, j]
        for i in below:
            weight = entries[i, j] = entries[i, j] * inverse
            entries |= {(i, k): entries.get((i, k), ZERO) - weight * entries[j, k] for k in right}
    stored = dict(zip(entries, rows("work", first, len(entries)), strict=True))
    x = rows("b", 0, len(pivots))
    for j, below, _ in pivots:
        for i in below:
            x[i] -= stored[i, j] * x[j]
    for j, _, right in reversed(pivots):
        x[j] = (x[j] - sum((stored[j, k] * x[k] for k in right), ZERO)) * stored[j, j]
    solve = Block({load("b", j): x[j] for j, _, _ in reversed(pivots)})
    return Factors([Call(Block({stored[k]: entries[k] for k in entries}), state)], [Call(solve)])


def _tabulated(matrix: Matrix, pivots: _Pivots, state: int, first: int) -> Factors:
    """The entries lie column by column in the pivots' order, so most operations cover long runs."""
    size, order = len(pivots), [j for j, _, _ in pivots]
    rank, filled = np.argsort(order), np.eye(size, dtype=bool)
    for j, (_, down, across) in enumerate(pivots):
        filled[rank[down], j] = filled[j, rank[across]] = True
    place = first - 1 + filled.T.cumsum().reshape(size, size).T
    x = first + int(filled.sum()) + np.arange(size)
    factorise, forward, backward = [], [], []
    for j in range(size):
        below, right = (j + 1 + np.flatnonzero(line[j + 1 :]) for line in (filled[:, j], filled[j]))
        above, lower = np.flatnonzero(filled[:j, j]), place[below, j]
        factorise += [_runs(lower[None], lower, -place[j, j])]
        factorise += [_runs(place[np.ix_(below, right)].T, lower, place[j, right])]
        forward += [_runs(x[below][None], lower, x[j])]
        backward += [_runs(x[above][None], place[above, j], x[j])]
        backward += [_runs(x[j][None, None], x[j][None], -place[j, j])]
    entries = {
        load("work", int(place[rank[i], rank[j]])): value
        for i, row in matrix.items()
        for j, value in row.items()
    }
    given, ordered = [load("b", j) for j in order], rows("work", int(x[0]), size)
    clear = assign({load("a", first): ZERO}, int(x[0]) - first)
    vector = range(int(x[0]), int(x[0]) + size)
    solve = [
        assign(dict(zip(ordered, given, strict=True))),
        Call(Sweep(np.concatenate(forward + backward[::-1]), first, vector, vector)),
    ]
    eliminate = Sweep(np.concatenate(factorise), first, range(first, vector.start), range(0))
    return Factors(
        [clear, Call(Block(entries), state), Call(eliminate)],
        [*solve, assign(dict(zip(given, ordered, strict=True)))],
    )


def _runs(targets: np.ndarray, sources: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """A `Sweep`'s table, for a line of targets to each factor. The sources are consecutive."""
    line, start = np.nonzero(np.diff(targets, prepend=-2) != 1)
    lengths = np.diff(line * len(sources) + start, append=targets.size)
    return np.stack([targets[line, start], sources[start], np.ravel(factors)[line], lengths], 1)
