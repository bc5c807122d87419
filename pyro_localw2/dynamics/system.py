"""A traced ODE, extended by the tangents that its gradient needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..compiler.derivatives import magnitudes, tangents
from ..compiler.expression import COMPARISONS, ONE, ZERO, Expr, in_order, load, rows, where
from ..compiler.layout import CLOCK, GATE, INPUTS, Layout, plan
from ..compiler.program import Block, function

_CLOCK = load("work", CLOCK)


@dataclass(frozen=True, eq=False)
class System:
    """``rates`` and ``stop`` read the state from base ``"a"``.

    Each of ``directions`` gives one tangent: it says how fast which inputs change along it.
    """

    rates: Sequence[Expr]
    stop: Expr | None
    inputs: int
    directions: Sequence[dict[Expr, Expr]]

    @cached_property
    def layout(self) -> Layout:
        return plan(len(self.rates), self.inputs, len(self.directions))

    @property
    def state(self) -> list[Expr]:
        return rows("a", 0, len(self.rates))

    def along_tangents(self, outputs: Sequence[Expr]) -> list[list[Expr]]:
        size, changes = len(self.rates), []
        for column, direction in enumerate(self.directions, 1):
            moves = dict(zip(self.state, rows("a", column * size, size), strict=True))
            changes.append(tangents(outputs, moves | direction))
        return changes

    @cached_property
    def slopes(self) -> list[Expr]:
        """The time derivative of the state and of its tangents."""
        running = load("work", GATE) > 0
        infusion = rows("work", self.layout.infusion, len(self.rates))
        own = [where(running, f, 0) + u for f, u in zip(self.rates, infusion, strict=True)]
        return own + [slope for column in self.along_tangents(own) for slope in column]

    @cached_property
    def slope_block(self) -> Block:
        return function(self.slopes)

    @cached_property
    def noise_block(self) -> Block:
        return function(magnitudes(self.slopes))

    def stopped(self) -> list[Expr]:
        """The stop function, then the state and tangents of a subject that stops right here."""
        if self.stop is None:
            return []
        flow = dict(zip(self.state, self.slopes, strict=False))
        (speed,) = tangents([self.stop], flow | {_CLOCK: ONE})
        moved = list(self.state)
        for column, (change,) in enumerate(self.along_tangents([self.stop]), 1):
            delay = where(abs(speed) > 0, -change / speed, 0)
            tangent = rows("a", column * len(flow), len(flow))
            moved += [s + f * delay for s, f in zip(tangent, flow.values(), strict=True)]
        return [self.stop, *moved]


def input_leaf(index: int) -> Expr:
    return load("work", INPUTS + index)


def depends_on_time(rates: Sequence[Expr]) -> bool:
    return _CLOCK in in_order(rates)


def may_pulse(rates: Sequence[Expr]) -> bool:
    """Could a forcing be flat but for a moment? One that is rational in time could not."""
    rational = ("add", "sub", "mul", "div", "neg", "load", "constant")
    return depends_on_time([node for node in in_order(rates) if node.op not in rational])


def switch_times(rates: Sequence[Expr]) -> list[Expr]:
    """The times at which comparisons such as ``t > lag`` flip, so that no step jumps a pulse."""
    found = []
    for node in in_order(rates):
        if node.op not in COMPARISONS:
            continue
        gap = node.operands[0] - node.operands[1]
        (speed,) = tangents([gap], {_CLOCK: ONE})
        on_state = any(n.op == "load" and n.value[0] == "a" for n in in_order([gap]))
        if speed is not ZERO and not on_state and not depends_on_time([speed]):
            found.append(_CLOCK - gap / speed)
    return list(dict.fromkeys(found))
