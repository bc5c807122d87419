"""Solve an ODE that cannot be traced, with torchdiffeq.

torchdiffeq has one clock for the whole batch. Each subject's times and events are therefore merged
into a list of knots, and the stretch between two knots is rescaled to run from 0 to 1 for all.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ..eager import Batched, Function
from ..problem import Problem, check_result
from .events import Plan, resolution
from .jumps import notice_jumps
from .settings import Settings


class _Failure(Exception):
    """Some subjects cannot be solved. The others start again without them."""

    def __init__(self, subjects: Tensor, status: int) -> None:
        self.subjects, self.status = subjects, status


@dataclass(frozen=True)
class _Batch:
    initial: Tensor  # (B, S)
    times: Tensor  # (B, T)
    start: Tensor  # (B,)
    table: Tensor  # (B, E, EVENT_COLUMNS)
    inputs: list[Tensor]

    def __getitem__(self, rows: Tensor) -> "_Batch":
        initial, times, start = self.initial[rows], self.times[rows], self.start[rows]
        return _Batch(initial, times, start, self.table[rows], [x[rows] for x in self.inputs])

    def lookup(self, column: int, default: float) -> Tensor:
        """For each event, the input that a column of the table points at."""
        choices = [x.double() for x in self.inputs] + [torch.full_like(self.start, default)]
        return torch.stack(choices, 1).gather(1, self.table[..., column].long() % len(choices))


def _integrate(
    slope: Callable[[Tensor, Tensor], Tensor], state: Tensor, grid: Tensor, settings: Settings
) -> Tensor:
    """torchdiffeq under a max norm, so that easy subjects cannot hide a hard one's error."""
    from torchdiffeq import odeint

    worst = torch.zeros(len(state), device=state.device)

    def norm(ratios: Tensor) -> Tensor:
        nonlocal worst
        worst = ratios.detach().abs().amax(-1).nan_to_num(torch.inf, torch.inf)
        return worst.max().clamp(max=1e30)

    # Scale-aware, as on the compiled path: a state that starts at 0 borrows from the others.
    size = state.detach().abs()
    size = torch.where(size > 0, size, size.amax(-1, keepdim=True))
    reach = (slope(grid[0], state).detach() * (grid[-1] - grid[0]).detach()).abs()
    size = torch.where(size > 0, size, reach.amax(-1, keepdim=True))
    rtol = max(settings.rtol, 4 * torch.finfo(state.dtype).eps)
    atol = settings.atol + 1e-3 * rtol * torch.where(size > 0, size, 1e-6).nan_to_num(1.0)
    # A step here costs a thousand compiled ones, and torchdiffeq counts afresh after each output.
    options = {"norm": norm, "max_num_steps": max(settings.max_steps // 25, 100)}
    options |= {"first_step": float(grid[-1].detach() - grid[0].detach()) / 8}
    if np.isfinite(settings.max_step):
        options["max_step"] = settings.max_step
    try:
        path = odeint(slope, state, grid, rtol=rtol, atol=atol, options=options)
    except AssertionError as error:
        if not any(word in str(error) for word in ("underflow", "non-finite", "max_num_steps")):
            raise
        status = L.STEP_LIMIT if "max_num_steps" in str(error) else L.DIVERGED
        raise _Failure(worst == worst.max(), status) from None
    if not path.isfinite().all():
        raise _Failure(~path.isfinite().all(-1).all(0), L.DIVERGED)
    return path


def _on_shared_grid(rates: Batched, batch: _Batch, settings: Settings) -> Tensor:
    start = batch.start[0]
    times = torch.cat([start[None], batch.times[0].clamp(min=start)])
    grid, where = times.unique(return_inverse=True)
    if len(grid) == 1:
        return batch.initial[:, None].expand(-1, batch.times.shape[1], -1)

    def slope(elapsed: Tensor, state: Tensor) -> Tensor:
        time = (start + elapsed.double()).to(state.dtype).expand(len(state))
        return rates(time, state, batch.inputs).reshape(state.shape)

    # Elapsed time, because torchdiffeq casts time to the state's dtype.
    return _integrate(slope, batch.initial, grid - start, settings)[where[1:]].transpose(0, 1)


def _doses(batch: _Batch) -> tuple[Tensor, Tensor]:
    """For each event, its delay, and the amount or the change of rate that it brings."""
    table, scale = batch.table, batch.lookup(L.SCALE, 1.0)
    kind, timed = table[..., L.KIND], table[..., L.TIMED] > 0
    infused = (kind == L.INFUSE) | (kind == L.CEASE)
    pace = torch.where(table[..., L.PACE] < 0, table[..., L.STATED], batch.lookup(L.PACE, 1.0))
    pace, amount = torch.where(infused, pace, 1), table[..., L.AMOUNT] * scale
    rate, length = torch.where(timed, amount / pace, pace), torch.where(timed, pace, amount / pace)
    delay = batch.lookup(L.SHIFT, 0.0) + torch.where(kind == L.CEASE, length, 0)
    bad = (table[..., L.AT] + delay < batch.start[:, None]) | (scale < 0) | (pace <= 0)
    if (early := ((infused | (kind == L.BOLUS)) & bad).any(1)).any():
        raise _Failure(early, L.EARLY_DOSE)
    return delay, torch.where(infused, torch.where(kind == L.CEASE, -rate, rate), amount)


def _knots(batch: _Batch, delay: Tensor, near: float) -> tuple[Tensor, Tensor]:
    """Each subject's events and outputs in order: their times, and which they are."""
    table, times = batch.table, batch.times
    due = table[..., L.AT] + delay
    # A time that is a sum meets an output's only up to rounding, which must not decide their order.
    summed = (table[..., L.KIND] == L.BOLUS) & ((table[..., L.ROLE] == L.REPEAT) | (delay > 0))
    middles = ((times[:, 1:] + times[:, :-1]) / 2).detach().contiguous()
    nearest = times.detach().gather(1, torch.searchsorted(middles, due.detach().contiguous()))
    size = torch.maximum(nearest.abs(), batch.start[:, None].abs())
    meets = summed & ((nearest - due).abs() <= near * size)
    due = torch.where(meets, nearest + (due - due.detach()), due)
    knots = torch.cat([due, times], 1)
    rank = torch.cat([2 * table[..., L.OBSERVED_FIRST] * (delay == 0), torch.ones_like(times)], 1)
    order = rank.argsort(dim=1, stable=True)
    order = order.gather(1, knots.gather(1, order).argsort(dim=1, stable=True))
    knots = knots.gather(1, order)
    knots = torch.where(knots < batch.start[:, None], batch.start[:, None], knots)
    return torch.where(knots > times[:, -1:], times[:, -1:], knots), order


class _Walk:
    """The state of every subject, on its way from knot to knot."""

    def __init__(self, rates: Batched, batch: _Batch, args: int, gates: int) -> None:
        self.rates, self.batch, self.args = rates, batch, batch.inputs[:args]
        self.time, self.state = batch.start, batch.initial
        self.infusion = torch.zeros_like(batch.initial)
        self.waiting = torch.full_like(batch.start, gates)
        self.epoch = self.origin = torch.zeros_like(batch.start)
        self.off = torch.zeros_like(batch.initial, dtype=torch.bool)

    def advance(self, end: Tensor, settings: Settings) -> None:
        begin, span = self.time, end - self.time

        def slope(fraction: Tensor, state: Tensor) -> Tensor:
            time = (begin - self.origin + fraction * span).to(state.dtype)
            rates = self.rates(time, state, self.args).reshape(state.shape)
            rates = torch.where(self.waiting[:, None] > 0, 0, rates)
            return span[:, None].to(state.dtype) * torch.where(self.off, 0, rates + self.infusion)

        if span.any():
            cap = settings._replace(max_step=settings.max_step / float(span.detach().max()))
            self.state = _integrate(slope, self.state, span.new_tensor([0, 1]), cap)[-1]
        elif span.requires_grad:  # no time passes, but it would if the event moved
            self.state = self.state + slope(span.new_zeros(()), self.state)
        self.time = end

    def apply(self, event: Tensor, change: Tensor, happens: Tensor) -> None:
        kind = torch.where(happens, event[:, L.KIND], L.NOTHING)
        self.epoch = torch.where(kind == L.RESET, event[:, L.DOSE], self.epoch)
        self.waiting = self.waiting - (kind == L.START).double()
        states = torch.arange(self.state.shape[1], device=event.device)
        live = (event[:, L.DOSE] >= self.epoch)[:, None] & (event[:, L.TARGET, None] == states)
        kinds = kind[:, None]
        acting = torch.where(live, kinds, L.NOTHING)
        bolus = torch.where(acting == L.BOLUS, change[:, None], 0).to(self.state.dtype)
        infused = (acting == L.INFUSE) | (acting == L.CEASE)
        rate = torch.where(infused, change[:, None], 0).to(bolus.dtype)
        opened = (kinds == L.RESET) | (acting == L.ON) | (acting == L.BOLUS) | (acting == L.INFUSE)
        self.off = (self.off & ~opened) | (acting == L.OFF)
        self.origin = torch.where(kind == L.RESET, event[:, L.AMOUNT], self.origin)
        self.state = torch.where(kinds == L.RESET, self.batch.initial, self.state + bolus)
        self.state = torch.where(self.off, 0, self.state)
        self.infusion = torch.where(kinds == L.RESET, 0, self.infusion + rate)
        self.args = [
            torch.where((kind == L.SET) & (event[:, L.TARGET] == i), event[:, L.AMOUNT].to(x), x)
            for i, x in enumerate(self.args)
        ]


def _knot_by_knot(
    rates: Batched, batch: _Batch, gates: int, near: float, settings: Settings
) -> Tensor:
    delay, change = _doses(batch)
    knots, order = _knots(batch, delay, near)
    walk = _Walk(rates, batch, sum(isinstance(x, Tensor) for x in rates.args), gates)
    events = batch.table.shape[1]
    rows, states = torch.arange(len(knots), device=knots.device), []
    outputs = order.argsort(1)[:, events:]
    for k in range(int(outputs.max()) + 1):
        walk.advance(knots[:, k], settings)
        if (order[:, k] < events).any():
            which = order[:, k].clamp(max=events - 1)
            walk.apply(batch.table[rows, which], change[rows, which], order[:, k] < events)
        states.append(walk.state)
    return torch.stack(states, 1)[rows[:, None], outputs]


def _flatten(problem: Problem, plan: Plan) -> _Batch:
    def spread(array: np.ndarray, *event: int) -> Tensor:
        rows = torch.tensor(array, dtype=torch.float64, device=problem.device)
        return problem.flat(rows, *event)

    table = plan.table[0] if len(plan.table) == 1 else plan.table
    extras = [problem.flat(x.to(problem.device)) for x in plan.inputs[len(problem.tensors) :]]
    return _Batch(
        problem.flat(problem.initial.to(problem.dtype), problem.size),
        problem.flat(problem.times.double(), problem.times.shape[-1]),
        spread(plan.start),
        spread(table, *table.shape[-2:]),
        problem.flat_args() + extras,
    )


def solve(
    rhs: Function, problem: Problem, plan: Plan, settings: Settings
) -> tuple[Tensor, np.ndarray]:
    """The values ``(B, T, S)`` and each subject's status."""
    rates, batch = Batched(rhs, problem.args), _flatten(problem, plan)
    with torch.no_grad():
        args = [x[:1] for x in batch.inputs[: len(problem.tensors)]]
        sample = rates(batch.start[:1].to(problem.dtype), batch.initial[:1], args)
    check_result("rhs", sample.shape[1:], problem.size)
    plain = not (plan.table.size or problem.times.requires_grad)
    plain &= problem.times.dim() == 1 and plan.start.size == 1

    broken = ~batch.initial.isfinite().all(1)
    for x in batch.inputs:
        broken |= x.isnan()
    status = torch.where(broken, L.NOT_FINITE, L.SOLVED)
    values = problem.resting()
    # A failed subject's NaNs would reach every shared gradient, so it must leave the graph.
    while len(rows := (status == L.SOLVED).nonzero()[:, 0]):
        try:
            if plain:
                paths = _on_shared_grid(rates, batch[rows], settings)
            else:
                paths = _knot_by_knot(rates, batch[rows], plan.gates, resolution(problem), settings)
        except _Failure as failure:
            status[rows[failure.subjects]] = failure.status
        else:
            values = values.index_put((rows,), paths)
            break
    firsts = iter(x[0] for x in batch.inputs)
    args = [next(firsts) if isinstance(x, Tensor) else x for x in problem.args]
    state = batch.initial[0].detach().requires_grad_(values.requires_grad)
    notice_jumps(rhs, batch.start[0].to(problem.dtype), state, args, settings.max_step)
    return values, status.cpu().numpy()
