"""Events that the state triggers, as one level to watch and one map to apply where it reaches 0.

The solver is given more states than the user's: for each event, whether it is armed; and a clock,
whose tangents say how the time of an event moves.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...compiler.derivatives import magnitudes
from ...compiler.expression import ZERO, Expr, equal, rows, where
from ..eager import Function
from ..problem import check_result


def _vector(name: str, result: Any, size: int) -> list[Tensor]:
    parts = list(result if isinstance(result, list | tuple) else result.reshape(-1))
    check_result(name, (len(parts),), size)
    return parts


def extended(
    rhs: Function, events: Sequence[tuple[Function, Function]], initial: Tensor
) -> tuple[Function, Function, Tensor]:
    """The rates; each event's condition and new state, as one function; and the initial state."""
    size = initial.shape[-1]
    if not all(isinstance(x, tuple | list) and [*map(callable, x)] == [True] * 2 for x in events):
        raise TypeError("events must be a list of pairs of functions, as in [(when, then)].")

    def rates(time: Tensor, state: Tensor, *args: Any) -> Any:
        return [*_vector("rhs", rhs(time, state[:size], *args), size), *[0.0] * len(events), 1.0]

    def marks(time: Tensor, state: Tensor, *args: Any) -> Any:
        outputs = []
        for when, then in events:
            outputs += _vector("An event's condition", when(time, state[:size].clone(), *args), 1)
            outputs += _vector("An event", then(time, state[:size].clone(), *args), size)
        return outputs

    parts = initial.unbind(-1)
    return rates, marks, torch.stack([*parts, *[torch.ones_like(parts[0])] * (len(events) + 1)], -1)


def level_and_jump(marks: Sequence[Expr], count: int) -> tuple[Expr, list[Expr]]:
    """Where the level is 0 or less, one event fires or is armed again."""
    size = len(marks) // count - 1
    state, levels = rows("a", 0, size + count + 1), []
    for condition, armed in zip(marks[:: size + 1], state[size:], strict=False):
        if condition.op not in ("lt", "le"):
            raise ValueError(
                "An event's condition must be one comparison, as in lambda t, y: y[0] < 5. For "
                "'and' or 'or', compare the torch.minimum or torch.maximum of two margins with 0."
            )
        gap = condition.operands[1] - condition.operands[0]
        # It is armed again only beyond the reach of rounding, so that it fires once.
        waiting = gap + 1e-12 * magnitudes([gap])[0] + 1e-300
        levels.append(where(armed > 0, 1e-300 * (condition.op == "lt") - gap, waiting))
    level, new, done = reduce(lambda a, b: where(b < a, b, a), levels), list(state), ZERO
    for i, margin in enumerate(levels):
        hit, armed = where(done, 0, margin <= 0), state[size + i]
        new[size + i], done = where(hit, equal(armed, 0), armed), done + hit
        for j, value in enumerate(marks[i * (size + 1) + 1 : (i + 1) * (size + 1)]):
            new[j] = where(hit * armed, value, new[j])
    return level, new
