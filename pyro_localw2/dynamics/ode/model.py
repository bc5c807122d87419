"""A traced ODE with one choice of gradients, and the machine code made for it."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ...compiler import layout as L
from ...compiler.expression import ONE, Expr, as_expr
from ...compiler.native import Library
from ...compiler.program import Call, Program, assign, function, height
from ...compiler.tracing import Node
from .. import control
from ..gradients import Wanted
from ..system import System, may_pulse, switch_times
from . import explicit, stiff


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
    given: int  # inputs that the caller supplies; the switch times follow them
    wanted: Wanted
    probing: bool  # carry one tangent that mixes all, only so that the steps suit an adjoint

    @cached_property
    def switches(self) -> list[Expr]:
        return switch_times(self.rates)

    @cached_property
    def max_fraction(self) -> float:
        # Error control cannot see a forcing that lies wholly between the stages of a long step.
        return 1 / 32 if may_pulse(self.rates) else 1.0

    @cached_property
    def system(self) -> System:
        leaves = self.wanted.leaves
        directions: list[dict[Expr, Expr]] = [{}] * (len(self.rates) * self.wanted.initial)
        directions += [{leaf: ONE} for leaf in leaves]
        if self.probing:
            directions = [{leaf: as_expr(math.cos(i)) for i, leaf in enumerate(leaves)}]
        return System(self.rates, self.stop, self.given + len(self.switches), directions)

    @cached_property
    def columns(self) -> np.ndarray:
        columns = np.zeros(self.system.inputs, np.int64)
        first = 1 + len(self.rates) * self.wanted.initial
        if not self.probing:
            columns[list(self.wanted.inputs)] = first + np.arange(len(self.wanted.inputs))
        return columns

    def programs(self, attempt: Program) -> dict[str, Program]:
        system, at = self.system, self.system.layout
        switches = Call(function(self.switches), b=at.scratch)
        return {
            "attempt": attempt,
            "refresh": control.refresh(system),
            "stopped": [Call(function(system.stopped()), at.stage, at.scratch)],
            "switches": [assign({control.clock: 0}), switches],
        }

    @cached_property
    def explicit(self) -> Code:
        return _build(self.system.layout, self.programs(explicit.attempt(self.system)))

    @cached_property
    def stiff(self) -> Code | None:
        attempt = stiff.attempt(self.system)
        return None if attempt is None else _build(self.system.layout, self.programs(attempt))

    @cached_property
    def reverse(self) -> tuple[Code, L.Layout]:
        plain = System(self.rates, None, self.system.inputs, [])
        program = explicit.reverse(plain, self.wanted.leaves)
        return _build(plain.layout, {"reverse": program}), plain.layout


@lru_cache(maxsize=256)
def find_model(rates: Node, stop: Node | None, given: int, wanted: Wanted, probing: bool) -> Model:
    return Model(rates.elements, stop.elements[0] if stop else None, given, wanted, probing)
