"""A traced ODE, extended by the tangents that its gradient needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..compiler.derivatives import magnitudes, tangents
from ..compiler.expression import ONE, Expr, in_order, load, rows, where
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
    thresholds: Sequence[Expr] = ()  # comparisons and floors of the state at which the rates jump
    valves: int = -1  # the first of the inputs that say which states are on
    feeds: int = -1  # the first of the inputs that hold the infusions' tangents
    jump: Sequence[Expr] = ()  # the state after an event, if it does not freeze at ``stop``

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
            if self.feeds >= 0:
                fed = rows("work", INPUTS + self.feeds + (column - 1) * size, size)
                moves |= zip(rows("work", self.layout.infusion, size), fed, strict=True)
            changes.append(tangents(outputs, moves | direction))
        return changes

    @cached_property
    def slopes(self) -> list[Expr]:
        """The time derivative of the state and of its tangents."""
        running = load("work", GATE) > 0
        infusion = rows("work", self.layout.infusion, len(self.rates))
        rates = [where(running, f, 0) + u for f, u in zip(self.rates, infusion, strict=True)]
        if self.valves >= 0:
            rates = [where(input_leaf(self.valves + i) > 0, f, 0) for i, f in enumerate(rates)]
        return rates + [slope for column in self.along_tangents(rates) for slope in column]

    @cached_property
    def slope_block(self) -> Block:
        return function(self.slopes)

    @cached_property
    def noise_block(self) -> Block:
        return function(magnitudes(self.slopes))

    @cached_property
    def outlets(self) -> dict[int, int]:
        """For each depot or transit state, the state at the end of its chain.

        Such a state is fed by others of its kind at most, and passes all that it loses to one
        state, which has a loss of its own.
        """
        state, outlets = self.state, dict[int, int]()
        reads = [set(in_order([rate])) for rate in self.rates]
        for i, leaf in enumerate(state):
            readers = [j for j, read in enumerate(reads) if j != i and leaf in read]
            if len(readers) != 1 or state[readers[0]] not in reads[readers[0]]:
                continue
            loss, gain = tangents([self.rates[i], self.rates[readers[0]]], {leaf: ONE})
            sources = (j for j, x in enumerate(state) if j != i and x in reads[i])
            if -loss is gain and all(j in outlets for j in sources):
                outlets = {j: readers[0] if end == i else end for j, end in outlets.items()}
                outlets[i] = readers[0]
        return outlets

    def delays(self, level: Expr) -> list[Expr]:
        """Along each tangent, how much later ``level`` reaches the value that it has now."""
        flow = dict(zip(self.state, self.slopes, strict=False))
        (speed,) = tangents([level], flow | {_CLOCK: ONE})
        return [where(abs(speed) > 0, -x / speed, 0) for (x,) in self.along_tangents([level])]

    def stopped(self) -> list[Expr]:
        """The stop function, then the state and tangents of a subject that stops right here.

        Then those after an event. The last state is then a clock, whose tangent is the event's.
        """
        if self.stop is None:
            return []
        moved, size = list(self.state), len(self.rates)
        for column, delay in enumerate(self.delays(self.stop), 1):
            tangent = rows("a", column * size, size)
            moved += [s + f * delay for s, f in zip(tangent, self.slopes, strict=False)]
        jumped = list(self.jump)
        for column, direction in enumerate(self.directions if self.jump else (), 1):
            moves = dict(zip(self.state, rows("a", column * size, size), strict=True))
            jumped += tangents(self.jump, moves | direction | {_CLOCK: moves[self.state[-1]]})
        return [self.stop, *moved, *jumped]


def gap_of(node: Expr) -> Expr:
    """What flips a comparison by passing 0, or a floor by passing a whole number."""
    return node.operands[0] if node.op == "floor" else node.operands[0] - node.operands[1]


def input_leaf(index: int) -> Expr:
    return load("work", INPUTS + index)


def depends_on_time(rates: Sequence[Expr]) -> bool:
    return _CLOCK in in_order(rates)


def may_pulse(rates: Sequence[Expr]) -> bool:
    """Could a forcing be flat but for a moment? One that is rational in time could not."""
    rational = ("add", "sub", "mul", "div", "neg", "load", "constant")
    return depends_on_time([node for node in in_order(rates) if node.op not in rational])
