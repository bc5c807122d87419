"""Error control, common to the explicit and the stiff method."""

from collections.abc import Callable, Sequence

from ..compiler.expression import ZERO, Expr, equal, load, maximum, minimum, rows, where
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
from .system import System, gap_of

# A state keeps its relative accuracy down to this fraction of the largest value it has had.
_FLOOR = 1e-6
# Below that it may err this many times as much, which still serves a logarithm, down to _DEPTH.
_DEEP_SLACK, _DEPTH = 500.0, 1e-36
# Tangents only set the step where the state itself is too quiet to, as at an equilibrium.
_TANGENT_SLACK = 30.0
_ROUNDING = 4e-15

time, step, clock = (load("work", row) for row in (TIME, STEP, CLOCK))
_error, _largest = load("work", ERROR), load("work", LARGEST)
# A step this short is closing in on a kink or a jump.
_brief = step <= 1e3 * load("work", TINY)


def each(first: int) -> Expr:
    """Inside a loop over the state, the current element of the group that starts at ``first``."""
    return load("a", first)


def slopes(at: Layout) -> list[Expr]:
    return [each(at.slopes + i * at.width) for i in range(7)]


def _measure(at: Layout, error: Expr, of_tangent: bool, negligible: Expr) -> dict[Expr, Expr]:
    old, new, peak = each(at.state), each(at.new), each(at.peak)
    size = where(abs(old) > abs(new), abs(old), abs(new))
    floor, deep = _FLOOR * peak, _DEEP_SLACK * size + _DEPTH * peak + negligible
    floor = where(_brief, floor, where(deep < floor, deep, floor))
    relative = _TANGENT_SLACK * (size + 1e-3 * peak) if of_tangent else size + floor
    absolute = _ROUNDING * step * each(at.noise) + load("work", ATOL) + 1e-300
    ratio = abs(error) / (load("work", RTOL) * relative + absolute)
    # A state that leaves zero as t**5 has the same relative error at any step length.
    unborn = equal(old, 0) * equal(each(at.slopes), 0) * (step <= load("work", TINY))
    ratio = where(unborn * equal(ratio, ratio), 0, ratio)
    return {_error: maximum(ratio, _error), _largest: where(size > _largest, size, _largest)}


def _control(system: System, error: Expr) -> list[Call]:
    """An empty depot is not followed down, unless the state that it feeds falls as far."""
    at, outlets = system.layout, system.outlets
    sizes = [abs(system.state[outlets[i]]) if i in outlets else ZERO for i in range(at.size)]
    return [
        *([Call(function(sizes), at.new, at.stage)] if outlets else []),
        assign(_measure(at, error, False, each(at.stage) if outlets else ZERO), at.size),
        assign(_measure(at, error, True, ZERO), at.width - at.size, first=at.size),
    ]


def _cross(system: System) -> list[Call]:
    """Only a brief step may cross a threshold. Tangents gain (slope before - after) * delay."""
    at, nodes = system.layout, system.thresholds
    after = rows("work", at.scratch, at.size + len(nodes))
    crossed, delays = ZERO, [ZERO] * len(system.directions)
    for node, later in zip(nodes, after[at.size :], strict=True):
        flipped, lateness = abs(node - later) > 0, system.delays(gap_of(node))
        crossed = crossed + flipped
        delays = [where(flipped, x, other) for x, other in zip(lateness, delays, strict=True)]
    too_long = where(step <= 30 * load("work", TINY), 0, crossed)
    stores = {_error: where(too_long, maximum(_error, 100), _error)}
    for m, tangent in enumerate(rows("b", at.size, at.width - at.size)):
        jump = system.slopes[m % at.size] - after[m % at.size]
        stores[tangent] = tangent + where(crossed, jump * delays[m // at.size], 0)
    return [
        Call(function([*system.slopes[: at.size], *nodes]), at.new, at.scratch),
        assign({clock: time}),
        Call(assign(stores).block, at.state, at.new),
    ]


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
    renewal = [
        assign({clock: where(_error <= 1, time + step, time)}),
        Call(system.slope_block, at.state, at.slopes),
    ]
    return [
        assign({_error: ZERO, _largest: ZERO, clock: time + step}),
        *level(system, at.new),
        *_control(system, error),
        *(_cross(system) if system.thresholds else []),
        assign({load("work", FACTOR): factor}),
        assign(stores, at.width),
        *(renewal if system.thresholds else []),
    ]


def level(system: System, state: int) -> list[Call]:
    return [] if system.stop is None else [Call(function([system.stop]), state, LEVEL)]


def refresh(system: System) -> list[Call]:
    """Recompute the first slope and the stop function, after a kernel changed a lane."""
    at = system.layout
    slope = Call(system.slope_block, at.state, at.slopes)
    return [assign({clock: time}), slope, *level(system, at.state)]
