"""Dosing schedules, as a user writes them and as a solver reads them."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import (
    ArrayLike,
    Index,
    Target,
    as_floats,
    as_rows,
    derived,
    first,
    revision,
    unchecked,
)

MAX_ADDITIONAL = 100_000
MODELLED_RATE, MODELLED_DURATION = -1, -2
_FLAGS = ("steady_state", "reset", "observed_first", "superposed")
_COUNTS = ("compartment", "additional", "switch")


class Events(NamedTuple):
    """A schedule with its repeats unrolled and its inert events dropped, sorted by time.

    The fields mean what they do in `Doses`. All but ``count`` are contiguous and ``(R, E)``, where
    ``R`` is 1 for a schedule shared by all subjects and ``N`` otherwise, and ``E >= 1``. Row ``r``
    has ``count[r]`` events; the rest is padding, with time ``+inf`` and zeros elsewhere.
    Simultaneous events keep the order in which they were written.

    Times are exact float64. To tell whether a dose coincides with an observation, round them to
    the dtype of the observation times first: 0.1 in float32 is not 0.1 in float64.
    """

    times: Tensor
    amounts: Tensor  # 0 only for a reset, a switch or a constant infusion
    compartment: Tensor
    rate: Tensor  # also of an infusion that is stated by its duration
    interval: Tensor  # 0 unless ``steady_state`` is set
    steady_state: Tensor
    reset: Tensor
    observed_first: Tensor
    count: Tensor  # type: ignore[assignment]
    duration: Tensor
    superposed: Tensor
    switch: Tensor
    origin: Tensor
    repeated: Tensor  # whether this is one of a dose's ``additional`` repeats


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Doses:
    """A schedule of boluses, infusions and resets.

    The arguments broadcast together to ``(K,)``, for a schedule shared by all subjects, or to
    ``(N, K)``, for one each. Pad a short row with amounts of 0, which do nothing.

    Args:
        times: When each dose is given, in any order.
        amounts: How much is added to the state.
        compartment: The index of that state, from 0. A file's CMT 1 is 0.
        rate: Amount per unit of time for an infusion; 0 for a bolus. -1 leaves the rate to the
            solver's ``rate=``, and -2 the duration to its ``duration=``.
        additional: How many times the dose is repeated after the first.
        interval: The time between repeats, and the period of a steady state.
        steady_state: Whether this dose has already been given every ``interval`` forever. With a
            rate, no amount and no interval, an infusion has run forever and ends here.
        reset: Whether the state returns to its initial value just before the dose.
        observed_first: Whether an observation at the very time of the dose, or of one of its
            repeats, is taken before it (a trough). By default it is taken after.
        duration: Of an infusion, in place of its rate. Bioavailability then scales the rate.
        superposed: Whether a steady state is added to the state (SS 2), and does not replace it.
        switch: -1 empties the compartment and holds it at 0, until a 1, a dose into it or a reset.
        origin: For a reset, the time from which the right-hand side's ``t`` counts afterwards.

    >>> doses = Doses(times=0.0, amounts=100.0, additional=2, interval=12.0)
    >>> doses.events.times.tolist()
    [[0.0, 12.0, 24.0]]
    >>> Doses(times=[0, 12], amounts=[[100.0], [200.0], [400.0]])
    Doses(3 subjects, 2 events)
    """

    times: Tensor
    amounts: Tensor
    compartment: Tensor
    rate: Tensor
    additional: Tensor
    interval: Tensor
    steady_state: Tensor
    reset: Tensor
    observed_first: Tensor
    duration: Tensor
    superposed: Tensor
    switch: Tensor
    origin: Tensor

    def __init__(
        self,
        times: ArrayLike,
        amounts: ArrayLike,
        *,
        compartment: ArrayLike = 0,
        rate: ArrayLike = 0.0,
        additional: ArrayLike = 0,
        interval: ArrayLike = 0.0,
        steady_state: ArrayLike = False,
        reset: ArrayLike = False,
        observed_first: ArrayLike = False,
        duration: ArrayLike = 0.0,
        superposed: ArrayLike = False,
        switch: ArrayLike = 0,
        origin: ArrayLike = 0.0,
    ) -> None:
        given = _broadcast(
            times=times,
            amounts=amounts,
            compartment=compartment,
            rate=rate,
            additional=additional,
            interval=interval,
            steady_state=steady_state,
            reset=reset,
            observed_first=observed_first,
            duration=duration,
            superposed=superposed,
            switch=switch,
            origin=origin,
        )
        _check(given)
        if (timed := given["duration"] > 0).any():
            given["rate"] = torch.where(timed, given["amounts"] / given["duration"], given["rate"])
        self.__dict__.update(given)
        self.__dict__.update({name: given[name].long() for name in _COUNTS})
        self.__dict__.update({name: given[name].bool() for name in _FLAGS})

    @property
    def subjects(self) -> int | None:
        """``N``, or None for a schedule shared by all."""
        return len(self.times) if self.times.dim() == 2 else None

    @property
    def events(self) -> Events:
        """The schedule with its repeats unrolled and sorted by time, as a solver reads it.

        It has the fields of `Doses` but ``additional``, each ``(1 or N, events)``. Row ``r`` holds
        ``count[r]`` events, and then padding at an infinite time.
        """
        return derived(self, "events", self._fields().values(), lambda: unroll(self))

    def __hash__(self) -> int:
        # A cache that is keyed by a schedule must miss once that is corrected in place.
        return hash((id(self), revision(self._fields().values())))

    def __getitem__(self, index: Index) -> "Doses":
        if self.subjects is None:
            return self
        rows = as_rows(index)
        return unchecked(Doses, **{name: field[rows] for name, field in self._fields().items()})

    # Without this, Python would iterate over a shared schedule forever through __getitem__.
    __iter__ = None

    def to(self, target: Target) -> "Doses":
        """The schedule on another device. A dtype changes nothing: it stays in float64."""
        if isinstance(target, torch.dtype):
            return self
        return unchecked(Doses, **{name: x.to(target) for name, x in self._fields().items()})

    def __repr__(self) -> str:
        who = "shared" if self.subjects is None else f"{self.subjects} subjects"
        return f"Doses({who}, {self.times.shape[-1]} events)"

    def _fields(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _broadcast(**given: ArrayLike) -> dict[str, Tensor]:
    tensors = {name: as_floats(x, name, torch.float64).double() for name, x in given.items()}
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            raise ValueError(
                f"Doses got {name} that require a gradient, but a schedule is fixed data. Give "
                "the solver a sampled lag or bioavailability instead."
            )
    try:
        shape = np.broadcast_shapes((1,), *(tensor.shape for tensor in tensors.values()))
    except ValueError:
        shape = None
    if shape is None or len(shape) > 2:
        shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in tensors.items() if x.dim())
        raise ValueError(
            f"The arguments of Doses must broadcast to (events,) or (subjects, events), but got "
            f"{shapes}. One value per subject has shape (subjects, 1)."
        )
    device = next((x.device for x in tensors.values() if x.device.type != "cpu"), "cpu")
    return {name: tensor.to(device).expand(shape) for name, tensor in tensors.items()}


def _check(given: dict[str, Tensor]) -> None:
    def refuse(name: str, bad: Tensor, fix: str) -> None:
        if at := first(bad):
            whose = f" of subject {at[0]}" if len(at) == 2 else ""
            raise ValueError(f"Dose {at[-1]}{whose} has {name}={given[name][at].item():g}. {fix}")

    for name, field in given.items():
        refuse(name, ~field.isfinite(), "It must be finite: pad a short row with amounts of 0.")
        if name not in ("times", "origin", "rate", "switch"):
            refuse(name, field < 0, "It cannot be negative.")
    rate, amounts, duration = given["rate"], given["amounts"], given["duration"]
    refuse(
        "rate",
        (rate < 0) & (rate != MODELLED_RATE) & (rate != MODELLED_DURATION),
        "It cannot be negative, but for -1 and -2, which leave the rate or duration to the model.",
    )
    refuse(
        "duration",
        (duration * rate * amounts != 0) & ~torch.isclose(rate * duration, amounts, atol=0),
        "That disagrees with its rate. Give one of the two.",
    )
    refuse("switch", given["switch"].abs() > 1, "It must be -1 (off), 0 or 1 (on).")
    refuse("origin", (given["origin"] != 0) & (given["reset"] == 0), "Only a reset has one.")
    refuse("superposed", given["superposed"] > given["steady_state"], "It needs steady_state.")
    for name in _COUNTS:
        refuse(name, given[name] % 1 != 0, "It must be a whole number.")
        refuse(name, given[name] > MAX_ADDITIONAL, f"It can be at most {MAX_ADDITIONAL:,}.")
    for name in _FLAGS:
        refuse(name, (given[name] != 0) & (given[name] != 1), "It must be True or False.")
    periodic = (given["additional"] > 0) | (given["steady_state"] > 0)
    refuse(
        "interval",
        periodic & (given["amounts"] > 0) & (given["interval"] == 0),
        "A repeated or steady-state dose needs the time between doses as interval.",
    )


def dosing_span(doses: Doses) -> tuple[Tensor, Tensor]:
    """``(1 or N,)`` times of the first event and the last, with no unrolling. Infinite if none."""
    first = unroll(doses, -np.inf).times[:, 0]
    last = doses.times + doses.additional * doses.interval * (doses.amounts > 0)
    acts = (doses.amounts > 0) | doses.reset | doses.steady_state | (doses.switch != 0)
    last = torch.nn.functional.pad(last.masked_fill(~acts, -np.inf), (1, 0), value=-np.inf)
    return first, torch.atleast_2d(last).amax(1)


def unroll(doses: Doses, until: float = np.inf) -> Events:
    """The events, without the repeats that come well after ``until``."""
    rows, width = torch.atleast_2d(doses.times).shape
    flat = {field.name: getattr(doses, field.name).reshape(-1) for field in fields(doses)}
    dosed, timed = flat["amounts"] > 0, flat["duration"] > 0
    flat["rate"] = torch.where(timed, flat["amounts"] / flat["duration"], flat["rate"])
    flowing = (flat["rate"] > 0) | (flat["rate"] == MODELLED_RATE)
    acts = dosed | (flat["steady_state"] & flowing & (flat["interval"] == 0))
    due = ((until - flat["times"]) / flat["interval"]).nan_to_num(0).clamp(0, MAX_ADDITIONAL)
    repeats = torch.minimum(flat["additional"], due.long() + 1) * dosed
    copies = repeats + (acts | flat["reset"] | (flat["switch"] != 0))
    source = torch.repeat_interleave(copies)
    position = torch.arange(len(source), device=source.device)
    repeat = position - (copies.cumsum(0) - copies)[source]

    events = {name: x.index_select(0, source) for name, x in flat.items() if name != "additional"}
    events["times"] = events["times"] + repeat * events["interval"]
    events["reset"] &= repeat == 0
    events["steady_state"] &= (repeat == 0) & acts[source]
    events["repeated"] = repeat > 0
    events["switch"] *= repeat == 0
    events["duration"] *= dosed[source]
    events["interval"] *= events["steady_state"]
    events["rate"] *= acts[source]

    row = source // max(width, 1)
    if ((events["times"].diff() < 0) & (row.diff() == 0)).any():
        order = events["times"].argsort(stable=True)
        order = order[row[order].argsort(stable=True)]
        events = {name: field[order] for name, field in events.items()}
    count = torch.bincount(row, minlength=rows)
    column = position - (count.cumsum(0) - count)[row]
    shape = (rows, int(count.max()) if len(source) else 1)
    if len(source) == rows * shape[1]:
        return Events(**{name: field.reshape(shape) for name, field in events.items()}, count=count)
    place = row * shape[1] + column
    padded = {
        name: field.new_full(shape, torch.inf if name == "times" else 0).put_(place, field)
        for name, field in events.items()
    }
    return Events(**padded, count=count)
