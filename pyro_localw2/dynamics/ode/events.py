"""Gather doses, changing covariates and onsets into one table of events for each subject."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ...data import Doses, Stepwise
from ..problem import Problem, round_like, start_times, time_like, to_numpy

ByCompartment = Tensor | float | Mapping[int, Tensor | float] | None
Modifiers = dict[int | None, Tensor]  # the key None stands for every compartment


@dataclass(frozen=True)
class Plan:
    """``inputs`` are the problem's tensor args, then the lags, onsets and so on of the table."""

    table: np.ndarray  # (1 or N, E, EVENT_COLUMNS)
    inputs: list[Tensor]
    start: np.ndarray
    gates: int  # how many START events the dynamics wait for
    restarts: bool  # is there a reset or a steady state?


def by_compartment(value: ByCompartment, name: str) -> Modifiers:
    given: Mapping[Any, Any] = value if isinstance(value, Mapping) else {None: value}
    return {key: x for key, raw in given.items() if (x := time_like(raw, name)) is not None}


def rows(shape: tuple[int, ...], columns: Mapping[int, Any]) -> np.ndarray:
    table = np.zeros((*shape, L.EVENT_COLUMNS))
    table[..., L.SHIFT] = table[..., L.SCALE] = -1
    for column, values in columns.items():
        table[..., column] = values
    return table


def waiting_for(kind: int, inputs: range) -> np.ndarray:
    """Events at the times that some inputs hold."""
    return rows((1, len(inputs)), {L.KIND: kind, L.SHIFT: np.array(inputs)})


def join(*tables: np.ndarray) -> np.ndarray:
    height = max(map(len, tables))
    return np.concatenate([np.broadcast_to(t, (height, *t.shape[1:])) for t in tables], 1)


def _check_doses(events: Any, size: int) -> None:
    def refuse(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            row, e = np.argwhere(bad)[0]
            whose = f" of subject {row}" if len(bad) > 1 else ""
            target = events.compartment[row, e]
            raise ValueError(f"The dose{whose} at time {events.times[row, e]:g} {problem % target}")

    refuse(
        (events.compartment >= size) & (events.amounts > 0),
        f"goes to compartment %d, but there are {size} state(s). Compartments count from 0, and "
        "a file's CMT 1 is compartment 0.",
    )
    refuse(
        events.steady_state & (events.rate > 0)
        & (events.amounts > events.rate * events.interval * (1 + 1e-9)),
        "is a steady-state infusion into compartment %d that lasts longer than its interval, "
        "which is not supported. Write the earlier doses out with additional=.",
    )  # fmt: skip


def _expand(events: Any, shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Six candidate rows for each dose. Those that it does not need are at time infinity."""
    shape, steady, infused = events.times.shape, events.steady_state, events.rate > 0
    base = {L.AT: events.times, L.DOSE: np.arange(shape[1])}
    first = {L.OBSERVED_FIRST: events.observed_first}
    cycle = {L.PERIOD: events.interval}
    target = np.minimum(events.compartment, len(shift) - 1)
    dose = base | {L.TARGET: target, L.SHIFT: shift[target], L.SCALE: scale[target]}
    begin = dose | {
        L.KIND: np.where(infused, L.INFUSE, L.BOLUS),
        L.AMOUNT: np.where(infused, events.rate, events.amounts),
    }
    duration = events.amounts / np.where(infused, events.rate, 1)
    end = dose | {L.KIND: L.INFUSE, L.AMOUNT: -events.rate, L.DURATION: duration}
    restart = {L.KIND: np.where(steady, L.REWIND, L.RESET)}
    candidates = [
        (steady | events.reset, base | first | cycle | restart),
        (steady, begin | cycle),
        (steady & infused, end | cycle),
        (steady, base | cycle | {L.KIND: L.CYCLE, L.TARGET: 2 + infused}),
        (events.amounts > 0, begin | first),
        (infused, end),
    ]
    tables = [
        rows(shape, columns | {L.AT: np.where(needed, events.times, np.inf)})
        for needed, columns in candidates
        if needed.any()
    ]
    return (
        np.stack(tables, 2).reshape(shape[0], -1, L.EVENT_COLUMNS) if tables else rows((1, 0), {})
    )


@lru_cache(maxsize=8)
def _dose_table(
    doses: Doses, single: bool, shift: tuple[int, ...], scale: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The table, each subject's first dose time, and whether the state is ever replaced."""
    events: Any = type(doses.events)(*map(to_numpy, doses.events))  # type: ignore[arg-type]
    if single:  # then a dose at 0.1 coincides with an observation at 0.1
        events = events._replace(times=events.times.astype(np.float32).astype(np.float64))
    _check_doses(events, len(shift))
    table = _expand(events, np.array(shift), np.array(scale))
    unused = np.isinf(table[..., L.AT])
    order = np.argsort(unused, axis=1, kind="stable")[:, : (~unused).sum(1).max()]
    table = np.take_along_axis(table, order[..., None], 1)
    first = events.times[:, 0] if doses.subjects is not None else events.times[0, 0]
    return table, first, bool((events.steady_state | events.reset).any())


def _place(modifiers: Modifiers, name: str, size: int, inputs: list[Tensor]) -> tuple[int, ...]:
    """Append the modifiers to the inputs, and give the index of each compartment's, or -1."""
    places = {}
    for key, tensor in modifiers.items():
        if key is not None and key not in range(size):
            raise ValueError(
                f"{name} names compartment {key!r}, but there are {size} state(s). Use the index "
                "of a state, from 0."
            )
        places[key] = len(inputs)
        inputs.append(tensor)
    return tuple(places.get(i, places.get(None, -1)) for i in range(size))


def _unroll_covariates(problem: Problem) -> tuple[Problem, list[np.ndarray]]:
    """Replace each Stepwise by its first value, and give the events that change it."""
    args: list[Any] = []
    tables = []
    for arg in problem.args:
        if isinstance(arg, Stepwise):
            if arg.values.requires_grad or arg.times.requires_grad:
                raise ValueError(
                    "A Stepwise is fixed data, but this one requires a gradient. Pass the sampled "
                    "quantity as an arg of its own, and combine the two in the function."
                )
            times, values = (np.atleast_2d(to_numpy(x))[:, 1:] for x in (arg.times, arg.values))
            target = sum(isinstance(earlier, Tensor) for earlier in args)
            columns = {L.AT: round_like(times, problem.times), L.AMOUNT: values}
            tables.append(rows(times.shape, columns | {L.KIND: L.SET, L.TARGET: target}))
            arg = arg.values[..., 0].to(problem.device)
        args.append(arg)
    return (replace(problem, args=tuple(args)) if tables else problem), tables


_NO_EVENTS = rows((1, 0), {})


def schedule(
    problem: Problem,
    t0: Tensor | None,
    onset: Tensor | None,
    doses: Doses | None,
    lag: Modifiers,
    bioavailability: Modifiers,
) -> tuple[Problem, Plan]:
    problem, tables = _unroll_covariates(problem)
    inputs, first_dose, restarts = problem.tensors, None, False
    if doses is not None:
        shift = _place(lag, "lag", problem.size, inputs)
        scale = _place(bioavailability, "bioavailability", problem.size, inputs)
        single = problem.times.dtype == torch.float32
        table, first_dose, restarts = _dose_table(doses, single, shift, scale)
        tables.append(table)
    elif lag or bioavailability:
        raise ValueError("lag and bioavailability act on doses, but doses=None. Pass doses=.")

    start = start_times(problem, t0, first_dose)
    gates = [] if onset is None else [onset]
    if t0 is not None and t0.requires_grad:
        gates.append(t0)
        start = np.minimum(start, to_numpy(t0))
    elif t0 is None and onset is not None:
        start = np.fmin(start, to_numpy(onset))
    if gates:
        tables.insert(0, waiting_for(L.START, range(len(inputs), len(inputs) + len(gates))))
    table = join(*tables) if len(tables) > 1 else tables[0] if tables else _NO_EVENTS
    return problem, Plan(table, inputs + gates, np.asarray(start), len(gates), restarts)
