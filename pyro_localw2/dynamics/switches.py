"""Find the places where a traced right-hand side jumps.

A comparison, ``floor`` or ``abs`` of the time alone is a *switch*. It gets a clock of its own,
which the solver holds still between two flips, so that every step sees a smooth function. One that
also reads the state is a *threshold*, and is found by the step that crosses it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.derivatives import magnitudes, tangents
from ..compiler.expression import (
    COMPARISONS,
    ONE,
    ZERO,
    Expr,
    apply,
    equal,
    in_order,
    minimum,
    substitute,
    where,
)
from .control import clock
from .system import gap_of, input_leaf


class Switch(NamedTuple):
    time: Expr  # of its next flip, if that is after its clock
    clock: Expr
    gap: Expr
    curved: bool  # then ``time`` is a cautious estimate, which is exact only close by
    jumps: bool  # False where the function is known to be continuous, as at a clamp


class Breaks(NamedTuple):
    rates: list[Expr]
    switches: list[Switch]
    thresholds: list[Expr]
    singular: bool  # could a slope be infinite at some time?


def _at_tie(node: Expr, old: Expr, new: Expr, depth: int = 3) -> Expr:
    """The top of an expression with ``old`` replaced, simplified enough to compare branches."""
    if node is old or not (depth and node.operands):
        return new if node is old else node
    parts = [x if x is new else _at_tie(x, old, new, depth - 1) for x in node.operands]
    if node.op in ("exp", "expm1", "neg") and parts[0] is ZERO:
        return ONE if node.op == "exp" else ZERO
    if node.op == "mul" and ZERO in parts:
        return ZERO
    return where(*parts) if node.op == "where" else apply(node.op, *parts)


def _is_continuous(choice: Expr) -> bool:
    """Is this ``where`` one of those that make up clamp, relu, sigmoid, softplus and the like?"""
    condition, yes, no = choice.operands
    if condition.op not in COMPARISONS:
        return False
    old, new = sorted(condition.operands, key=lambda operand: operand.op == "constant")
    soft = no.operands[0] if no.op == "div" else no
    if soft.op == "log1p" and soft.operands[0] is apply("exp", condition.operands[1]):
        return True
    return _at_tie(yes, old, new) is _at_tie(no, old, new)


def _jumping(rates: Sequence[Expr]) -> set[Expr]:
    """Every node but the conditions that only choose between branches that meet."""
    jumping = set(rates)
    for node in in_order(rates):
        jumping.update(node.operands[node.op == "where" and _is_continuous(node) :])
    return jumping


def _wait(gap: Expr, held_clock: Expr) -> Expr:
    """How long the gap takes to close if it bends towards zero all the way."""
    (speed,) = tangents([gap], {held_clock: ONE})
    (bend,) = tangents([speed], {held_clock: ONE})
    closed = equal(gap, 0)
    size = where(closed, 1e-16 * magnitudes([gap])[0] + 1e-300, abs(gap))
    closing = where(closed, abs(speed), where(gap > 0, -speed, speed))
    root = (closing * closing + 2 * abs(bend) * size) ** 0.5
    turning = where(abs(bend) > 0, (root - closing) / abs(bend), math.inf)
    return where(closing > 0, 2 * size / (closing + root), turning)


def _switch(node: Expr, held_clock: Expr, jumps: bool) -> Switch:
    gap = gap_of(node)
    (speed,) = tangents([gap], {held_clock: ONE})
    if held_clock in in_order([speed]):
        wait = _wait(gap, held_clock)
        if node.op == "floor":
            wait = minimum(_wait(gap - node, held_clock), _wait(gap - node - 1, held_clock))
        return Switch(held_clock + wait + 4e-16 * abs(held_clock), held_clock, gap, True, jumps)
    level = node + (speed > 0) if node.op == "floor" else ZERO
    rough = held_clock - (gap - level) / speed
    # A second pass removes the rounding, so that t - lag is exactly 0 at the switch.
    time = rough - (substitute([gap], {held_clock: rough})[0] - level) / speed
    return Switch(time, held_clock, gap, False, jumps)


def find_breaks(rates: Sequence[Expr], first: int, delayed: Sequence[Expr]) -> Breaks:
    """The clocks of the switches are the inputs from ``first`` on. ``delayed`` count as states."""
    jumping, switches, thresholds = _jumping(rates), list[Switch](), []
    new: dict[Expr, Expr] = {}
    timed, stateful, singular = {clock}, set[Expr](), False

    def freeze(node: Expr, jumps: bool) -> Expr:
        held_clock = input_leaf(first + len(switches))
        (frozen,) = substitute([node], {clock: held_clock})
        switches.append(_switch(frozen, held_clock, jumps))
        return frozen

    for old in in_order(rates):
        parts = [new[operand] for operand in old.operands]
        node = apply(old.op, *parts) if parts else old
        on_time = any(part in timed for part in parts)
        is_state = node.op == "load" and (node.value[0] == "a" or node in delayed)
        on_state = is_state or any(part in stateful for part in parts)
        discrete = node.op == "floor" or (node.op in COMPARISONS and parts[0] is not parts[1])
        if discrete and on_state and old in jumping and node.op not in ("eq", "ne"):
            thresholds.append(node)
        elif discrete and on_time and not on_state:
            node, on_time = freeze(node, old in jumping), False
        elif node.op in COMPARISONS and parts[0] is parts[1] and on_time and not on_state:
            node, on_time = (ZERO if node.op in ("ne", "lt") else ONE), False  # a test for NaN
        elif node.op == "abs" and on_time and not on_state:
            node = where(freeze(parts[0] < 0, False), -parts[0], parts[0])
        elif node.op in ("pow", "sqrt", "log", "div"):
            singular |= parts[node.op == "div"] in timed
        new[old] = node
        timed.update([node] * on_time)
        stateful.update([node] * on_state)
    return Breaks([new[rate] for rate in rates], switches, thresholds, singular)
