"""Error control, common to the explicit and the stiff method."""

from collections.abc import Callable, Sequence

from ..compiler.expression import ZERO, Expr, equal, load, maximum, minimum, where
from ..compiler.layout import (
    ATOL,
    CLOCK,
    ERROR,
    FACTOR,
    LARGEST,
    LEVEL,
    RTOL,
    STEP,
    TIME,
    TINY,
    Layout,
)
from ..compiler.program import Call, assign, function
from .system import System

# A state keeps its relative accuracy down to this fraction of the largest value it has had.
_FLOOR = 1e-6
# Tangents only set the step where the state itself is too quiet to, as at an equilibrium.
_TANGENT_SLACK = 30.0
_ROUNDING = 4e-15

time, step, clock = (load("work", row) for row in (TIME, STEP, CLOCK))
_error, _largest = load("work", ERROR), load("work", LARGEST)


def each(first: int) -> Expr:
    """Inside a loop over the state, the current element of the group that starts at ``first``."""
    return load("a", first)


def slopes(at: Layout) -> list[Expr]:
    return [each(at.slopes + i * at.width) for i in range(7)]


def _measure(at: Layout, error: Expr, of_tangent: bool) -> dict[Expr, Expr]:
    old, new, peak = each(at.state), each(at.new), each(at.peak)
    size = where(abs(old) > abs(new), abs(old), abs(new))
    relative = _TANGENT_SLACK * (size + 1e-3 * peak) if of_tangent else size + _FLOOR * peak
    absolute = _ROUNDING * step * each(at.noise) + load("work", ATOL) + 1e-300
    ratio = abs(error) / (load("work", RTOL) * relative + absolute)
    # A state that leaves zero as t**5 has the same relative error at any step length.
    unborn = equal(old, 0) * equal(each(at.slopes), 0) * (step <= load("work", TINY))
    ratio = where(unborn * equal(ratio, ratio), 0, ratio)
    return {_error: maximum(ratio, _error), _largest: where(size > _largest, size, _largest)}


def conclude(
    system: System,
    error: Expr,
    curve: Sequence[Expr],
    growth: Callable[[Expr], Expr],
    carried: dict[Expr, Expr],
) -> list[Call]:
    """Judge the step in ``new``, and move the lanes that pass it on, along with ``carried``.

    ``curve`` holds the coefficients of the step's polynomial, from the linear one up.
    """
    at = system.layout
    old, new, peak = each(at.state), each(at.new), each(at.peak)
    commits = {old: new, peak: where(abs(new) > peak, abs(new), peak), **carried}
    stores = {target: where(_error <= 1, value, target) for target, value in commits.items()}
    stores |= {each(at.curve + i * at.width): c for i, c in enumerate([old, *curve])}
    factor = where(equal(_error, _error), minimum(maximum(0.8 * growth(_error), 0.1), 8), 0.2)
    return [
        assign({_error: ZERO, _largest: ZERO, clock: time + step}),
        *level(system, at.new),
        assign(_measure(at, error, False), at.size),
        assign(_measure(at, error, True), at.width - at.size, first=at.size),
        assign({load("work", FACTOR): factor}),
        assign(stores, at.width),
    ]


def level(system: System, state: int) -> list[Call]:
    return [] if system.stop is None else [Call(function([system.stop]), state, LEVEL)]


def refresh(system: System) -> list[Call]:
    """Recompute the first slope and the stop function, after a kernel changed a lane."""
    at = system.layout
    slope = Call(system.slope_block, at.state, at.slopes)
    return [assign({clock: time}), slope, *level(system, at.state)]
