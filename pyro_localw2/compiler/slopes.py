"""The gradient of a sum over the times of a recorded run, through the tangents of its solves."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .derivatives import cotangents
from .expression import ONE, ZERO, Expr, in_order, reading, rows, substitute
from .mapping import Inputs, Mapped, varies_in_time


class Slopes(NamedTuple):
    """In two passes, so that neither repeats the other's work."""

    moving: tuple[tuple[int, ...], ...]
    """For each solve, which of its initial states and inputs depend on a leaf."""
    summed: Mapped
    """The sum, and its slope in each of those and in each term that is steady in time."""
    chained: Mapped
    """From the points and those slopes, to the gradient."""

    def gradient(self, given: Inputs, totals: np.ndarray) -> np.ndarray:
        """``(B, leaves)``, from the totals of `summed`."""
        points = np.hstack([given.own, totals[:, 1:]])
        return self.chained(Inputs(points, given.subject, shared=given.shared, rows=given.rows))[0]


def stacked(solved: list[np.ndarray]) -> np.ndarray:
    """As `Inputs.state`: every solve's states, and then all their tangents."""
    if len(solved) == 1:
        return solved[0]
    return np.concatenate([x[0] for x in solved] + [y for x in solved for y in x[1:]], 2)[None]


@lru_cache(maxsize=64)
def steady_terms(total: Expr) -> tuple[Expr, ...]:
    """The terms that are the same at all times, and enter one that is not."""
    varying = varies_in_time([total])
    used = [x for node in in_order([total]) if node in varying for x in node.operands]
    return tuple(
        x for x in dict.fromkeys([*used, total]) if x not in varying and x.op != "constant"
    )


@lru_cache(maxsize=64)
def slopes_of(
    total: Expr,
    solves: tuple[tuple[int, tuple[Expr, ...]], ...],
    size: int,
    leaves: tuple[Expr, ...],
) -> Slopes:
    """Each solve is its number of states, and its inputs. A point has ``size`` coordinates."""
    inputs = [x for _, arguments in solves for x in arguments]
    reached = reading([total, *inputs], leaves)
    steady = [x for x in steady_terms(total) if x in reached]
    cut = rows("cut", 0, len(steady))
    states = rows("state", 0, sum(width for width, _ in solves))
    of_cut = cotangents(
        substitute([total], dict(zip(steady, cut, strict=True))), [ONE], cut + states
    )
    slopes = substitute(of_cut, dict(zip(cut, steady, strict=True)))
    summed, of_states, moving, tangent = slopes[: len(cut)], slopes[len(cut) :], [], len(states)
    for width, arguments in solves:
        # The solver has tangents for all of the initial state, or for none of it.
        start = any(x in reached for x in arguments[:width])
        moving.append(
            tuple(i for i, x in enumerate(arguments) if x in reached or (i < width and start))
        )
        for index in moving[-1]:
            pairs = zip(of_states, rows("state", tangent, width), strict=False)
            summed.append(sum((slope * change for slope, change in pairs), ZERO))
            steady.append(arguments[index])
            tangent += width
        of_states = of_states[width:]
    chained = cotangents(steady, rows("own", size, len(steady)), leaves)
    return Slopes(tuple(moving), Mapped((total, *summed)), Mapped(tuple(chained)))
