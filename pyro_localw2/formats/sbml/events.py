"""A solve that halts wherever a trigger may turn, or an event is due.

Each comparison of something that moves has a *gap*, and a *side*: the gap's sign. Between two halts
the sides hold still, and the solver stops where a gap closes. A halt has two phases, the instant
itself and just after it: ``time >= 1`` fires before the output at 1, and ``time > 1`` after it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ...compiler.derivatives import magnitudes, tangents
from ...compiler.expression import (
    COMPARISONS,
    ONE,
    ZERO,
    Expr,
    apply,
    equal,
    in_order,
    load,
    minimum,
    where,
)
from ...compiler.operations import ELEMENTWISE
from ...dynamics.solution import Solution, collecting, publish
from ..formulas import TIME, Formulas, RightHandSide, Values, expand, leaves, stacked
from .history import History

_AFTER, _SPAN, _ELAPSED = (load("halt", x) for x in ("after", "span", "elapsed"))
_MOST_HALTS, _MOST_AT_ONCE = 50_000, 5000
_sign = ELEMENTWISE["sign"]
_TRIAL = 2000
"""A solve is given up here if its pace would take it past the most halts."""


class Event(NamedTuple):
    label: str
    trigger: Expr
    delay: Expr
    priority: Expr | None
    stores: list[Expr]
    values: list[Expr]
    updates: dict[Expr, Expr]
    """Each store that changes, in terms of the state and of what is `assigned` to the stores."""
    early: bool
    """Whether the values are those at the time of the trigger."""
    persistent: bool
    initial: Expr
    """Whether the trigger held before the start."""


def assigned(store: Expr) -> Expr:
    return load("assigned", store.value[1])


class Plan:
    """The events' formulas. ``known`` puts in the constants, and ``rates`` have them already."""

    def __init__(
        self,
        events: Sequence[Event],
        rates: Mapping[Expr, Expr],
        windows: Mapping[Expr, Expr],
        known: Callable[[Sequence[Expr]], Formulas],
    ) -> None:
        self.events, self.states, self.slopes = events, list(rates), Formulas(rates.values())
        self.firing = [known([x.delay, *x.values]) for x in events]
        self.priorities = [x.priority and known([x.priority]) for x in events]
        self.held = known([x.initial for x in events])
        self.updates = [known(list(x.updates.values())) for x in events]
        triggers = known([x.trigger for x in events]).outputs
        # A gap that bends in time could close and open within a step, so its turns are halts too.
        gaps = [x.operands[0] - x.operands[1] for x in in_order(triggers) if x.op in COMPARISONS]
        turns = [x < 0 for x in tangents(gaps, {TIME: ONE}) if TIME in leaves([x])]
        triggers = expand(triggers + turns, windows)
        flow = {x: rate for x, rate in rates.items() if rate is not ZERO} | {TIME: ONE}
        now, held = dict[Expr, Expr](), dict[Expr, Expr]()  # at a halt, and on the way to the next
        self.memory: dict[Expr, Expr] = {}
        """What a halt hands on: each side and floor, and the slack of a gap that is closed."""
        levels, curved, moving = list[Expr](), list[Expr](), set(flow)
        for node in (x for x in in_order(triggers) if x.operands):
            parts = [held.get(x, x) for x in node.operands]
            now[node] = apply(node.op, *(now.get(x, x) for x in node.operands))
            held[node], floor = apply(node.op, *parts), node.op == "floor"
            if moving.isdisjoint(parts) or (node.op in COMPARISONS and parts[0] is parts[1]):
                continue
            if not (floor or node.op in COMPARISONS):
                moving.add(held[node])
                continue
            side, slack, whole = (load(x, str(len(levels))) for x in ("side", "slack", "floor"))
            first = now[node].operands[0]
            other = apply("floor", first + 0.5) if floor else now[node].operands[1]
            gap, distance = first - other, parts[0] - (whole if floor else parts[1])
            (speed,), (size,) = tangents([gap], flow), magnitudes([gap])
            speed = where(equal(speed, speed), speed, 0)
            rounding = 1e-13 * (size + abs(speed * TIME))
            rounding += minimum(1e-12 * _SPAN * abs(speed), 1e-6 * size + 1e-300)
            closed = abs(gap) <= rounding
            passing = where((slack > 0) * (abs(speed) * _ELAPSED <= 10 * rounding), side, 0)
            sign = where(closed, where(_AFTER, _sign(speed), passing), _sign(gap))
            self.memory |= {side: sign, slack: where(closed, 2 * rounding + 1e-100, 0)}
            if floor:
                now[node] = self.memory[whole] = other - (sign < 0)
                held[node] = whole
                level = minimum(distance + slack * (side >= 0), 1 - distance + slack * (side < 0))
            else:
                now[node], held[node] = apply(node.op, sign, 0), apply(node.op, side, 0)
                level = where(equal(side, 0), -abs(distance), side * distance) + slack
            levels.append(level)
            if TIME in leaves(tangents([distance], {TIME: ONE})):
                curved.append(distance)
        truths = [now.get(x, x) for x in triggers[: len(events)]]
        self.judge = Formulas([*truths, *self.memory.values()])
        # One more state times the halt. Another makes the steps follow a gap that bends in time.
        extended = [*rates.values(), ONE, sum(curved, ZERO)]
        stop = reduce(lambda a, b: where(b < a, b, a), levels, ONE * 1e300)
        self.inputs = [x for x in leaves([*extended, stop]) if x is not TIME and x not in rates]
        states = [*self.states, load("halt", "clock"), load("halt", "pace")]
        self.rhs = RightHandSide(extended, states, self.inputs)
        self.stop = RightHandSide([stop], states, self.inputs) if levels else None


@dataclass(eq=False)
class _Pending:
    index: int
    active: Tensor
    time: Tensor
    late: bool
    values: list[Tensor]


Advance = Callable[[Plan, Tensor, Tensor, Tensor, Values], Tensor]
"""From a state, its time, later times and the inputs, to the states at those times."""


@cache
def _lots() -> Tensor:
    """SBML draws lots among events of one priority. These are the same in every solve."""
    return torch.from_numpy(np.random.default_rng(0).random(100_003))


class Course:
    """The states of all subjects, each of which meets its events in its own order."""

    def __init__(
        self, plan: Plan, history: History, state: Tensor, values: Values, advance: Advance
    ) -> None:
        self.plan, self.history, self.advance = plan, history, advance
        self.state, self.values, self.queue = state, dict(values), list[_Pending]()

    def through(self, times: Tensor, resolution: float) -> Tensor:
        """``(..., T, S)``. A time within ``resolution`` of an event's, relatively, is its time."""
        shapes = [x.shape for x in self.values.values()]
        batch = torch.broadcast_shapes(times.shape[:-1], self.state.shape[:-1], *shapes)
        self.state, times = self.state.expand(*batch, -1), times.expand(*batch, -1)
        self.now, last = times.new_zeros(batch), times[..., -1]
        self.values |= dict.fromkeys([*self.plan.memory, _ELAPSED], self.now) | {_SPAN: last}
        self.holds = stacked([*self.plan.held(self.values), self.now])[..., :-1] != 0
        self.count, self.status = self.now.long(), np.zeros(batch, int)
        self.margin, self.going = 1e-11 * last, self.now == 0
        margins = self.margin[..., None] + resolution * times
        path, left = self.state[..., None, :], torch.ones_like(times, dtype=torch.bool)
        for halts in range(_MOST_HALTS):
            self.values |= self.history.window(self._here(), last)
            self._settle(False)
            if (here := left & (times <= self.now[..., None] + margins)).any():
                state = (self.state - self._drift())[..., None, :]
                path, left = torch.where(here[..., None], state, path), left & ~here
            self.going = self.going & left[..., -1]
            hopeless = halts == _TRIAL and (self.now < last * halts / _MOST_HALTS)[self.going].all()
            if hopeless or not self.going.any():
                break
            self._settle(True)
            passed = self._move(times, last + 2 * margins[..., -1])
            here = left & (times < self.now[..., None] - margins)
            path, left = torch.where(here[..., None], passed, path), left & ~here
        status = np.where(self.going.numpy(force=True), L.STEP_LIMIT, self.status)
        return publish(Solution(path.expand(*times.shape, -1), status.ravel()))

    def _here(self) -> dict[Expr, Tensor]:
        states = zip(self.plan.states, self.state.unbind(-1), strict=True)
        return {**self.values, **dict(states), TIME: self.now}

    def _drift(self) -> Tensor:
        """Zero, with the gradient that the state has from a shift of the present time."""
        if not self.now.requires_grad:
            return self.state.new_zeros(())
        with torch.no_grad():
            slopes = stacked(self.plan.slopes(self._here())).nan_to_num(0, 0, 0)
        return slopes * (self.now - self.now.detach())[..., None]

    def _move(self, times: Tensor, end: Tensor) -> Tensor:
        """Go on to the next halt, and give the states at those times that lie on the way."""
        self.values |= self.history.window(self._here(), self.values[_SPAN])
        for limit in [self.history.end, *(x.time.where(x.active, end) for x in self.queue)]:
            end = torch.minimum(end, limit)
        start, extra = self.now.detach(), self.state.new_zeros(*self.now.shape, 2)
        state = torch.cat([self.state - self._drift(), extra], -1)

        def solve(times: Tensor, end: Tensor) -> Tensor:
            grid = torch.cat([times.clamp(start[..., None], end[..., None]), end[..., None]], -1)
            with collecting() as solutions:
                path = self.advance(self.plan, state, start, grid, self.values)
            self.status = np.maximum(self.status, solutions[0].status.reshape(self.status.shape))
            self.going = self.going & ~solutions[0].failed
            return path

        end = torch.where(self.going, end, start)
        end = self.history.record(self._here(), end, solve)
        path = solve(times, end.detach())
        self.state, elapsed = path[..., -1, :-2], path[..., -1, -2]
        self.values[_ELAPSED] = elapsed.detach()
        stopped = start + elapsed < end - 1e-14 * end
        self.now = torch.where(stopped, start + elapsed.detach(), end)
        self.state = self.state + self._drift()
        self.now = self.now + (elapsed - elapsed.detach())
        return path[..., :-1, :-2]

    def _settle(self, after: bool) -> None:
        """Carry out all that is due, one at a time, since each may trigger or cancel others."""
        plan, count = self.plan, len(self.plan.events)
        for _ in range(_MOST_AT_ONCE if count else 0):
            here = self._here()
            with torch.no_grad():
                judged = plan.judge(here | {_AFTER: self.now.new_tensor(after)})
            holds = stacked([*judged[:count], self.now])[..., :-1] != 0
            rising, self.holds = holds & ~self.holds & self.going[..., None], holds
            for index in rising.reshape(-1, count).any(0).nonzero().flatten().tolist():
                delay, *values = self.history.evaluate(plan.firing[index], here)
                if not (delay >= 0)[rising[..., index] if delay.dim() else ()].all():
                    label = plan.events[index].label
                    raise ValueError(f"{label} has a delay that is negative or no number.")
                due = self.now + delay
                self.queue.append(_Pending(index, rising[..., index], due, after, values))
            for entry in (x for x in self.queue if not plan.events[x.index].persistent):
                entry.active = entry.active & holds[..., entry.index]
            self.queue = [x for x in self.queue if x.active.any()]
            if not self._execute(here, after):
                self.values |= zip(plan.memory, judged[count:], strict=True) if after else ()
                return
        if count:
            raise ValueError(f"The events trigger each other over {_MOST_AT_ONCE:,} times at once.")

    def _execute(self, here: dict[Expr, Tensor], after: bool) -> bool:
        """Each subject's event of the highest priority, among those due. Was there any?"""
        plan, reach = self.plan, (self.now + self.margin).where(self.going, -1)
        due = {x: x.active & (x.time <= reach) for x in self.queue if after or not x.late}
        if not (due := {x: flags for x, flags in due.items() if flags.any()}):
            return False
        ranks, lots = [], []
        for place, (entry, flags) in enumerate(due.items()):
            rank, lot = self.now.new_tensor(-1e300), self.now.new_tensor(-place)
            if priority := plan.priorities[entry.index]:
                draw = (self.count * len(plan.events) + entry.index) % len(_lots())
                (rank,), lot = self.history.evaluate(priority, here), _lots().to(lot)[draw]
            ranks.append(rank.nan_to_num(-1e300).where(flags, -math.inf))
            lots.append(lot)
        best = stacked(ranks) == stacked(ranks).amax(-1, keepdim=True)
        chosen = torch.where(best, stacked(lots), -math.inf).argmax(-1)
        for place, (entry, flags) in enumerate(due.items()):
            if not (acting := flags & (chosen == place)).any():
                continue
            event, values = plan.events[entry.index], entry.values
            if not event.early:
                values = self.history.evaluate(plan.firing[entry.index], here)[1:]
            given = here | dict(zip(map(assigned, event.stores), values, strict=True))
            updated = self.history.evaluate(plan.updates[entry.index], given)
            new = dict(zip(event.updates, updated, strict=True))
            state = stacked([new.get(x, here[x]) for x in plan.states])
            self.state = torch.where(acting[..., None], state, self.state)
            entry.active, self.count = entry.active & ~acting, self.count + acting
            self.history.mark(self.now, acting)
        return True
