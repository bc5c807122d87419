"""Solve algebraic rules for the variables that nothing else sets."""

from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching

from ...compiler.derivatives import magnitudes, tangents
from ...compiler.expression import ONE, ZERO, Expr, apply, substitute, where
from ..formulas import leaves

_LARGEST_BLOCK = 30


def matched(candidates: Sequence[set[str]]) -> list[str] | None:
    """For each rule, the variable that it determines. None unless there are just enough."""
    names = sorted(set().union(*candidates))
    if len(names) != len(candidates):
        return None
    columns = maximum_bipartite_matching(_graph(candidates, names), perm_type="column")
    return None if (columns < 0).any() else [names[i] for i in columns]


def _graph(reads: Sequence[set], names: Sequence) -> csr_array:  # type: ignore[type-arg]
    return csr_array(np.array([[x in read for x in names] for read in reads], int))


def blocks(residuals: Sequence[Expr], unknowns: Sequence[Expr]) -> Iterator[list[int]]:
    """The rules that must be solved together, each block after those that it reads."""
    graph = _graph([set(leaves([x])) for x in residuals], unknowns)
    _, labels = connected_components(graph, connection="strong")
    needs = {label: set[int]() for label in labels}
    for i, j in zip(*graph.nonzero(), strict=True):
        needs[labels[i]] |= {labels[j]} - {labels[i]}
    for label in TopologicalSorter(needs).static_order():
        yield np.flatnonzero(labels == label).tolist()


def newton_step(residuals: Sequence[Expr], unknowns: Sequence[Expr]) -> tuple[list[Expr], bool]:
    """The unknowns after one step, and whether the rules are linear, so that it is the solution."""
    if len(unknowns) > _LARGEST_BLOCK:
        raise ValueError(f"Over {_LARGEST_BLOCK} algebraic rules must be solved together.")
    columns = [tangents(residuals, {x: ONE}) for x in unknowns]
    linear = set(unknowns).isdisjoint(leaves(x for column in columns for x in column))
    rows = [list(row) for row in zip(*columns, residuals, strict=True)]
    for j in range(len(rows)):  # Gauss-Jordan, with the largest pivot of each column
        for i in (i for i in range(j + 1, len(rows)) if rows[i][j] is not ZERO):
            swap, pairs = abs(rows[i][j]) > abs(rows[j][j]), [*zip(rows[i], rows[j], strict=True)]
            rows[j], rows[i] = ([where(swap, *x[::way]) for x in pairs] for way in (1, -1))
        rows[j] = [x / rows[j][j] for x in rows[j]]
        for i in set(range(len(rows))) - {j}:
            rows[i] = [x - rows[i][j] * y for x, y in zip(rows[i], rows[j], strict=True)]
    return [x - row[-1] for x, row in zip(unknowns, rows, strict=True)], linear


def iterated(
    residuals: Sequence[Expr], unknowns: Sequence[Expr], start: Sequence[Expr], steps: int
) -> list[Expr]:
    """The root that Newton's method reaches from ``start``, or NaN if it reaches none."""
    (step, linear), roots = newton_step(residuals, unknowns), list(start)
    if linear:
        return substitute(step, dict.fromkeys(unknowns, ZERO))
    for _ in range(steps):
        # The last step alone has the root's derivative, and its rounding.
        earlier = (apply("detach", x) for x in roots)
        roots = substitute(step, dict(zip(unknowns, earlier, strict=True)))
    errors = [abs(x) <= 1e-9 * y for x, y in zip(residuals, magnitudes(residuals), strict=True)]
    (count,) = substitute([sum(errors, ZERO)], dict(zip(unknowns, roots, strict=True)))
    return [where(count >= len(errors), x, np.nan) for x in roots]
