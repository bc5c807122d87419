"""Gather doses, changing covariates and onsets into one table of events for each subject."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ...data import Doses, Stepwise
from ...data.doses import MODELLED_DURATION, MODELLED_RATE, unroll
from ..occasions import ByOccasion, each_of
from ..problem import Problem, round_like, start_times, time_like, to_numpy

ByCompartment = Tensor | float | Mapping[int, Tensor | float] | None
Modifiers = dict[int | None, Tensor | ByOccasion]  # the key None stands for every compartment


class Extras(NamedTuple):
    """What a schedule asks of the generated code. Most ask for nothing."""

    origin: int = -1  # the input that holds the zero of a restarted clock
    valves: int = -1  # the first of the inputs that say which states are on
    paced: bool = False  # does an infusion's rate depend on an input?
    steady: bool = False
    events: int = 0  # how many the state can trigger
    delays: int = 0  # how many; they are the first inputs, and the delayed states are the next


PLAIN = Extras()


@dataclass(frozen=True)
class Plan:
    """``inputs`` are the problem's tensor args, then the lags, onsets and so on of the table."""

    table: np.ndarray  # (1 or N, E, EVENT_COLUMNS)
    inputs: list[Tensor]
    start: np.ndarray
    gates: int  # how many START events the dynamics wait for
    restarts: bool  # is a state ever replaced?
    extras: Extras


def by_compartment(value: ByCompartment, name: str) -> Modifiers:
    given: Mapping[Any, Any] = value if isinstance(value, Mapping) else {None: value}
    values = {k: x if isinstance(x, ByOccasion) else time_like(x, name) for k, x in given.items()}
    return {key: x for key, x in values.items() if x is not None}


def resolution(problem: Problem) -> float:
    """Times this close, relative to their size, differ by rounding alone."""
    return 2.0**-22 if problem.times.dtype == torch.float32 else 2.0**-50


def rows(shape: tuple[int, ...], columns: Mapping[int, Any]) -> np.ndarray:
    table = np.zeros((*shape, L.EVENT_COLUMNS))
    table[..., L.SHIFT : L.PACE + 1] = -1
    for column, values in columns.items():
        table[..., column] = values
    return table


def waiting_for(kind: int, inputs: range) -> np.ndarray:
    """Events at the times that some inputs hold."""
    return rows((1, len(inputs)), {L.KIND: kind, L.SHIFT: np.array(inputs)})


def join(*tables: np.ndarray) -> np.ndarray:
    height = max(map(len, tables))
    return np.concatenate([np.broadcast_to(t, (height, *t.shape[1:])) for t in tables], 1)


class _Places(NamedTuple):
    """For each state, the index of the input that modifies its doses, or -1."""

    lag: tuple[int, ...]
    bioavailability: tuple[int, ...]
    rate: tuple[int, ...]
    duration: tuple[int, ...]


def _check_doses(events: Any, places: _Places) -> None:
    def refuse(bad: np.ndarray, problem: str) -> None:
        if bad.any():
            row, e = np.argwhere(bad)[0]
            whose = f" of subject {row}" if len(bad) > 1 else ""
            target = events.compartment[row, e]
            raise ValueError(f"The dose{whose} at time {events.times[row, e]:g} {problem % target}")

    size = len(places.lag)
    acts = (events.amounts > 0) | events.steady_state | (events.switch != 0)
    refuse(
        (events.compartment >= size) & acts,
        f"goes to compartment %d, but there are {size} state(s). Compartments count from 0, and "
        "a file's CMT 1 is compartment 0.",
    )
    # A model that gives both serves any table. One alone, beside nothing but boluses, is a slip.
    given = [name for name in ("rate", "duration") if max(getattr(places, name)) >= 0]
    for code, name in ((MODELLED_RATE, "rate"), (MODELLED_DURATION, "duration")):
        lacking = np.array(getattr(places, name)).take(events.compartment, mode="clip") < 0
        refuse(
            (events.rate == code) & lacking,
            f"has RATE {code}, which leaves its {name} to the model. Pass {name}= to solve_ode, "
            "as one value or as a dict with the key %d.",
        )
        if given == [name] and acts.any() and not events.rate.any():
            warnings.warn(
                f"{name}= acts on doses whose RATE is {code}, and here there is none. Give such "
                f"doses RATE {code} in the table, or rate={code} in Doses.",
                stacklevel=5,
            )


def _expand(events: Any, places: _Places) -> np.ndarray:
    """The rows that each dose needs. A short schedule is padded with rows at time infinity."""
    shape, steady, dosed = events.times.shape, events.steady_state, events.amounts > 0
    shift, scale, rate, duration = (np.take(x, events.compartment, mode="clip") for x in places)
    infused, timed = events.rate != 0, (events.duration > 0) | (events.rate == MODELLED_DURATION)
    first = {L.OBSERVED_FIRST: events.observed_first}
    # A table's first repeat is a dose of its own, with observed_first.
    repeat = events.repeated | (events.observed_first & ~events.reset)
    # A constant infusion has no period, so any will do.
    period = {L.PERIOD: np.where(steady & ~dosed, 1.0, events.interval)}
    begin = period | {
        L.KIND: np.where(infused, L.INFUSE, L.BOLUS),
        L.TARGET: events.compartment,
        L.AMOUNT: events.amounts,
        L.SHIFT: np.where(dosed, shift, -1),
        L.SCALE: np.where(dosed, scale, -1),
        L.PACE: np.where(events.rate < 0, np.where(timed, duration, rate), -1),
        L.STATED: np.where(timed, events.duration, events.rate),
        L.TIMED: timed,
        L.ROLE: np.where(steady, L.ECHOED, np.where(repeat, L.REPEAT, L.ONCE)),
    }
    end, cycled = begin | {L.KIND: L.CEASE}, {L.ROLE: L.CYCLED}
    cycle = period | {L.TARGET: 1 + (infused & dosed), L.AMOUNT: events.superposed}
    switch = {L.KIND: np.where(events.switch < 0, L.OFF, L.ON), L.TARGET: events.compartment}
    candidates = [
        (events.reset, first | {L.KIND: L.RESET, L.AMOUNT: events.origin}),
        (events.switch != 0, first | switch),
        (steady, first | cycle | {L.KIND: L.REWIND}),
        (steady, begin | cycled),
        (steady & infused & dosed, end | cycled),
        (steady, cycle | {L.KIND: L.CYCLE}),
        (dosed, begin | first),
        (infused & dosed, end),
    ]
    candidates = [(needed, x) for needed, x in candidates if needed.any()]
    # Each column is filled where it is contiguous, and only the rows in use are gathered.
    columns = np.zeros((L.EVENT_COLUMNS, *shape, len(candidates)))
    columns[L.SHIFT : L.PACE + 1], columns[L.DOSE] = -1, np.arange(shape[1])[:, None]
    for i, (needed, values) in enumerate(candidates):
        for column, value in (values | {L.AT: np.where(needed, events.times, np.inf)}).items():
            columns[column, ..., i] = value
    table = np.moveaxis(
        columns.reshape(L.EVENT_COLUMNS, shape[0], shape[1] * len(candidates)), 0, 2
    )
    if (unused := np.isinf(table[..., L.AT])).any():
        order = np.argsort(unused, axis=1, kind="stable")[:, : (~unused).sum(1).max()]
        table = table[np.arange(len(table))[:, None], order]
    return np.ascontiguousarray(table)


class _Schedule(NamedTuple):
    table: np.ndarray
    first: np.ndarray  # each subject's first time
    resets: bool
    steady: bool
    shifted: bool  # does a reset restart the clock?
    switched: bool  # is a state switched off or on?
    paced: bool


@lru_cache(maxsize=8)
def _dose_table(doses: Doses, single: bool, until: float, places: _Places) -> _Schedule:
    unrolled = unroll(doses, until)
    events: Any = type(unrolled)(*map(to_numpy, unrolled))  # type: ignore[arg-type]
    if single:  # then a dose at 0.1 coincides with an observation at 0.1
        times, origin = (x.astype(np.float32).astype(float) for x in (events.times, events.origin))
        events = events._replace(times=times, origin=origin)
    _check_doses(events, places)
    return _Schedule(
        _expand(events, places),
        events.times[:, 0] if doses.subjects is not None else events.times[0, 0],
        *(bool(x.any()) for x in (events.reset, events.steady_state, events.origin, events.switch)),
        paced=bool((events.rate < 0).any() or (events.duration.any() and max(places[1]) >= 0)),
    )  # type: ignore[misc]


def _horizon(problem: Problem, doses: Doses, lags: Modifiers) -> float:
    """No repeat after this time can reach an output."""
    if not (problem.times.numel() and doses.additional.any()):
        return np.inf
    early = [np.nan_to_num(to_numpy(x)).min(initial=0) for y in lags.values() for x in each_of(y)]
    return float(to_numpy(problem.times).max()) - float(min(early, default=0))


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
        inputs += each_of(tensor)
    return tuple(places.get(i, places.get(None, -1)) for i in range(size))


def _on_occasions(table: np.ndarray, modifiers: Iterable[Modifiers], first: int) -> np.ndarray:
    """Point each dose at its own occasion's inputs. Those of the modifiers begin at ``first``."""
    plain = table
    for value in (x for given in modifiers for x in given.values()):
        if isinstance(value, ByOccasion):
            times = torch.tensor(np.nan_to_num(plain[..., L.AT], posinf=0)).squeeze(0)
            move = np.zeros_like(plain)
            move[..., L.SHIFT : L.PACE + 1] = plain[..., L.SHIFT : L.PACE + 1] == first
            table = table + move * to_numpy(value.occasions.at(times))[..., None]
        first += len(each_of(value))
    return table


def _unroll_covariates(problem: Problem) -> tuple[Problem, list[np.ndarray], list[np.ndarray]]:
    """Replace each Stepwise by its first value, and give the events that change it.

    They come before the doses of the same time, or after those if a value holds up to its time.
    """
    args: list[Any] = []
    before: list[np.ndarray] = []
    after: list[np.ndarray] = []
    for arg in problem.args:
        if isinstance(arg, Stepwise):
            if arg.values.requires_grad or arg.times.requires_grad:
                raise ValueError(
                    "A Stepwise is fixed data, but this one requires a gradient. Pass the sampled "
                    "quantity as an arg of its own, and combine the two in the function."
                )
            times, values = (np.atleast_2d(to_numpy(x)) for x in (arg.times, arg.values))
            times, tables = (times[:, :-1], after) if arg.hold == "next" else (times[:, 1:], before)
            target = sum(isinstance(earlier, Tensor) for earlier in args)
            columns = {L.AT: round_like(times, problem.times), L.AMOUNT: values[:, 1:]}
            tables.append(rows(times.shape, columns | {L.KIND: L.SET, L.TARGET: target}))
            arg = arg.values[..., 0].to(problem.device)
        args.append(arg)
    return (replace(problem, args=tuple(args)) if before or after else problem), before, after


_NO_EVENTS = rows((1, 0), {})
_ZERO, _ONE = torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu")


def schedule(
    problem: Problem,
    t0: Tensor | None,
    onset: Tensor | None,
    doses: Doses | None,
    modifiers: Mapping[str, Modifiers],
) -> tuple[Problem, Plan]:
    """``modifiers`` are the lag, bioavailability, rate and duration, by name."""
    problem, tables, after = _unroll_covariates(problem)
    inputs, first_dose, restarts, extras = problem.tensors, None, False, PLAIN
    if doses is not None:
        places = _Places(**{x: _place(modifiers[x], x, problem.size, inputs) for x in modifiers})
        single = problem.times.dtype == torch.float32
        dosing = _dose_table(doses, single, _horizon(problem, doses, modifiers["lag"]), places)
        tables.append(_on_occasions(dosing.table, modifiers.values(), len(problem.tensors)))
        first_dose, restarts = dosing.first, dosing.resets or dosing.steady or dosing.switched
        origin = len(inputs) if dosing.shifted else -1
        inputs += [_ZERO] * dosing.shifted
        valves = len(inputs) if dosing.switched else -1
        inputs += [_ONE] * (problem.size * dosing.switched)
        extras = Extras(origin, valves, dosing.paced, dosing.steady)
    elif given := [name for name in modifiers if modifiers[name]]:
        raise ValueError(f"{given[0]} acts on doses, but doses=None. Pass doses=.")

    tables += after
    start = start_times(problem, t0, first_dose, waits=onset is not None)
    gates = [] if onset is None else [onset]
    if t0 is not None and t0.requires_grad:
        gates.append(t0)
        start = np.minimum(start, to_numpy(t0))
    elif t0 is None and onset is not None:
        start = np.fmin(start, to_numpy(onset))
    if gates:
        tables.insert(0, waiting_for(L.START, range(len(inputs), len(inputs) + len(gates))))
    table = join(*tables) if len(tables) > 1 else tables[0] if tables else _NO_EVENTS
    return problem, Plan(table, inputs + gates, np.asarray(start), len(gates), restarts, extras)
