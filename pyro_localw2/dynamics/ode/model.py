"""A traced ODE with one choice of gradients, and the machine code made for it."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...compiler import layout as L
from ...compiler.derivatives import tangents
from ...compiler.expression import ONE, ZERO, Expr, as_expr, in_order, substitute
from ...compiler.native import Library
from ...compiler.program import Call, Program, function, height
from ...compiler.tracing import Node
from .. import control
from ..gradients import Wanted
from ..switches import Breaks, Switch, find_breaks
from ..system import System, input_leaf, may_pulse
from . import exact, explicit, stiff, triggers
from .events import PLAIN, Extras


class Code(NamedTuple):
    library: Library
    height: int


def _build(at: L.Layout, programs: dict[str, Program]) -> Code:
    return Code(Library(programs), max(at.scratch, height(programs.values())))


@dataclass(frozen=True, eq=False)
class Model:
    """Each method is compiled on first use."""

    rates: list[Expr]
    stop: Expr | None
    given: int  # inputs that the caller supplies; the switches' clocks and the feeds follow them
    wanted: Wanted
    probing: bool  # carry one tangent that mixes all, only so that the steps suit an adjoint
    extras: Extras
    jump: list[Expr]

    def _on_own_clock(self, outputs: list[Expr]) -> list[Expr]:
        if self.extras.origin < 0:
            return outputs
        return substitute(outputs, {control.clock: control.clock - input_leaf(self.extras.origin)})

    @cached_property
    def breaks(self) -> Breaks:
        return find_breaks(self._on_own_clock(self.rates), self.given, self._delayed)

    @property
    def _delayed(self) -> list[Expr]:
        """The inputs that stand for the user's states, at each delay."""
        count, size = self.extras.delays, len(self.rates) - self.extras.events - bool(self.jump)
        return [input_leaf(count + i) for i in range(count * size)]

    def _with_past(self, first: int, directions: list[dict[Expr, Expr]]) -> dict[Expr, Expr]:
        """Each delayed state as a polynomial over the step, whose terms move along the tangents."""
        size, states = len(self.rates), len(self._delayed) // max(self.extras.delays, 1)
        x, past = (control.clock - input_leaf(first)) * input_leaf(first + 1), {}
        for index, leaf in enumerate(self._delayed):
            past[leaf] = ZERO
            for power in reversed(range(5)):
                width = size * (1 + len(directions))
                row = first + 2 + (index // states * 5 + power) * width + index % states
                past[leaf] = past[leaf] * x + input_leaf(row)
                for column, direction in enumerate(directions, 1):
                    direction[input_leaf(row)] = input_leaf(row + column * size)
        return past

    @property
    def switches(self) -> list[Switch]:
        return self.breaks.switches

    def _delays(self, direction: dict[Expr, Expr]) -> list[Expr]:
        """How much later each switch flips along a tangent."""
        changes = tangents([switch.gap for switch in self.switches], direction)
        return [
            -change / tangents([switch.gap], {switch.clock: ONE})[0] if switch.jumps else ZERO
            for switch, change in zip(self.switches, changes, strict=True)
        ]

    @cached_property
    def moving(self) -> bool:
        """Does the time of a switch need a gradient?"""
        return any(x is not ZERO for x in self._delays(dict.fromkeys(self.wanted.leaves, ONE)))

    @cached_property
    def max_fraction(self) -> float:
        # Error control cannot see a forcing that lies wholly between the stages of a long step.
        return 1 / 32 if may_pulse(self.breaks.rates) else 1.0

    @cached_property
    def budget(self) -> int:
        """So many steps take a fraction of a second."""
        return 4 + 500_000 // (len(in_order(self.system.slopes)) + 10 * self.system.layout.width)

    @cached_property
    def system(self) -> System:
        leaves, size = self.wanted.leaves, len(self.rates)
        directions: list[dict[Expr, Expr]] = [{} for _ in range(size * self.wanted.initial)]
        directions += [{leaf: ONE} for leaf in leaves]
        if self.probing:
            directions = [{leaf: as_expr(math.cos(i)) for i, leaf in enumerate(leaves)}]
        inputs, fed = self.given + len(self.switches), self.extras.paced and not self.probing
        first = inputs + fed * size * len(directions)
        past = self._with_past(first, directions)
        return System(
            substitute(self.breaks.rates, past),
            None if self.stop is None else substitute(self._on_own_clock([self.stop]), past)[0],
            first + self.past_rows(len(directions)),
            directions,
            thresholds=substitute(self.breaks.thresholds, past) if directions else (),
            jump=substitute(self._on_own_clock(self.jump), past),
            valves=self.extras.valves,
            feeds=inputs if fed else -1,
        )

    def past_rows(self, tangents: int) -> int:
        """How many of the last inputs hold a step's start, its inverse length, and its past."""
        return self.extras.delays and 2 + 5 * self.extras.delays * len(self.rates) * (1 + tangents)

    @cached_property
    def columns(self) -> np.ndarray:
        columns = np.zeros(self.system.inputs, np.int64)
        first = 1 + len(self.rates) * self.wanted.initial
        if not self.probing:
            columns[list(self.wanted.inputs)] = first + np.arange(len(self.wanted.inputs))
        return columns

    def programs(self, attempt: Program) -> dict[str, Program]:
        system, at = self.system, self.system.layout
        flips = [switch.time for switch in self.switches]
        if self.moving:
            flips += [delay for direction in system.directions for delay in self._delays(direction)]
        return {
            "attempt": attempt,
            "refresh": control.refresh(system),
            "stopped": [Call(function(system.stopped()), at.stage, at.scratch)],
            "locate": [Call(function(flips), b=at.scratch)],
        }

    @cached_property
    def explicit(self) -> Code:
        return _build(self.system.layout, self.programs(explicit.attempt(self.system)))

    @cached_property
    def exact(self) -> Code | None:
        attempt = None if self.switches or self.extras.delays else exact.attempt(self.system)
        return None if attempt is None else _build(self.system.layout, self.programs(attempt))

    @cached_property
    def stiff(self) -> Code | None:
        attempt = stiff.attempt(self.system)
        return None if attempt is None else _build(self.system.layout, self.programs(attempt))

    @cached_property
    def reverse(self) -> tuple[Code, L.Layout]:
        plain = System(self.breaks.rates, None, self.system.inputs, [])
        program = explicit.reverse(plain, self.wanted.leaves)
        return _build(plain.layout, {"reverse": program}), plain.layout


@lru_cache(maxsize=256)
def find_model(
    rates: Node,
    stop: Node | None,
    given: int,
    wanted: Wanted,
    probing: bool,
    extras: Extras = PLAIN,
) -> Model:
    level, jump = stop.elements[0] if stop else None, list[Expr]()
    if stop and extras.events:
        level, jump = triggers.level_and_jump(stop.elements, extras.events)
    return Model(rates.elements, level, given, wanted, probing, extras, jump)
