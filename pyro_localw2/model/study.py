"""The data side of a loss: all observed sites joined, with each subject's design."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import Trajectories
from ..data.clocks import own_occasions, own_times, restarts
from .observations import Observation


def design_of(data: Trajectories) -> list[Tensor]:
    """Initial states, covariates and total doses, each with a row for each subject."""
    groups = [] if data.initial is None else [data.initial]
    for name, values in data.covariates.items():
        groups.append(torch.nn.functional.one_hot(values) if name in data.levels else values)
    groups += [x.values.mean(-1) for x in data.varying.values() if x.values.dim() == 2]
    if data.doses is not None and data.doses.subjects is not None:
        groups.append((data.doses.amounts * (1 + data.doses.additional)).sum(1))
    return groups


def standardised(groups: list[Tensor]) -> Tensor | None:
    """The columns that vary, side by side, in units of their SDs. None if there are none."""
    columns = []
    for group in groups:
        group = group.detach().cpu().double().reshape(len(group), -1)
        sd = group.std(0, correction=0)
        varies = (sd > 1e-6 * sd.max()) & (sd > 1e-7 * group.abs().amax(0))
        columns.append(((group - group.mean(0)) / sd)[:, varies])
    design = torch.cat(columns, 1) if columns else torch.empty(0, 0)
    return design.float() if design.shape[1] else None


def join(tensors: Sequence[Tensor], fill: float = 0.0) -> Tensor:
    """Put sites side by side as channels, so that a subject's path spans all of them."""
    if len(tensors) == 1:
        return tensors[0]
    times = max(tensor.shape[-2] for tensor in tensors)
    pad = torch.nn.functional.pad
    return torch.cat([pad(x, (0, 0, 0, times - x.shape[-2]), value=fill) for x in tensors], -1)


def before_stop(mask: Tensor, last: Tensor | None) -> Tensor:
    if last is None:
        return torch.ones_like(mask)
    return torch.arange(mask.shape[-2], device=mask.device)[:, None] <= last


def last_indices(sites: Sequence[Observation], simulated: bool) -> Tensor | None:
    if all(site.stops is None for site in sites):
        return None
    parts = []
    for site in sites:
        if site.stops is None:
            like = (site.simulated if simulated else site.mask)[..., :1, :]
            parts.append(torch.full_like(like, site.mask.shape[1] - 1, dtype=torch.long))
        else:
            parts.append(site.stops.simulated if simulated else site.stops.observed)
    return torch.cat(parts, -1)


class Intervals(NamedTuple):
    """``(K,)`` each. They are in order and do not overlap. A value in one is ``stored`` as that."""

    low: Tensor
    high: Tensor
    stored: Tensor

    def place(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each value lies in an interval, and in which."""
        index = torch.searchsorted(self.high, values.contiguous()).clamp(max=len(self.high) - 1)
        low, high = self.low[index], self.high[index]
        return ((low < values) & (values <= high)) | (values == self.stored[index]), index

    @staticmethod
    def of(value: Tensor, far: Tensor, lower: Tensor, upper: Tensor) -> "Intervals":
        """From the measurements of one channel, their far ends and their limits."""
        below, above, pad = value <= lower, value >= upper, torch.nn.functional.pad
        low, order = torch.where(below, far.nan_to_num(-torch.inf), value)[below | above].sort()
        high = torch.where(above, far.nan_to_num(torch.inf), value)[below | above]
        high = high[order].cummax(0).values
        apart = low[1:] >= high[:-1]
        low, high = low[pad(apart, (1, 0), value=True)], high[pad(apart, (0, 1), value=True)]
        stored = torch.where(high.isfinite(), high, low.nan_to_num(neginf=0))
        if not (value[~below & ~above] <= low[0]).any():  # as with a LIMIT of 0 under an LLOQ
            low[0] = -torch.inf
        return Intervals(low, high, stored)


@dataclass(frozen=True, eq=False)
class Study:
    """The observed sites of one model run, and the times and context that the user gave."""

    sites: Sequence[Observation]
    given_times: Tensor | None = None
    given_context: Tensor | None = None
    total: int = 0
    """The number of subjects in the whole study, of which these may be a minibatch."""
    indices: Tensor | None = field(default=None, repr=False)
    arguments: Sequence[Tensor] = field(default=(), repr=False)
    """The model's inputs that are part of the design."""

    def __len__(self) -> int:
        return len(self.sites[0].observed)

    @cached_property
    def mask(self) -> Tensor:
        return join([site.mask for site in self.sites], False)

    @cached_property
    def measured(self) -> Tensor:
        """With a stopping rule ``mask`` is only the plan, and this is what was measured."""
        return join([site.measured for site in self.sites], False)

    @cached_property
    def observed(self) -> Tensor:
        """``(N, T, D)``, with zeros under the mask."""
        dtype = self.sites[0].simulated.dtype
        values = join([site.observed.detach().to(dtype) for site in self.sites])
        values = torch.where(self.mask, values, 0.0)
        if not values.isfinite().all():
            index = (~values.isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"{self.locate(*index)} is {values[tuple(index)].item()}. Mask it, with "
                "poutine.mask or distribution.mask, or use observe(), which takes NaN as a gap."
            )
        return values

    @cached_property
    def data(self) -> Trajectories | None:
        return next((site.data for site in self.sites if site.data is not None), None)

    @cached_property
    def times(self) -> Tensor:
        """``(1 or N, T, 1 or D)`` in float64. Times that nobody gave count 0, 1, 2, ..."""
        by_site = [self._times_of(site) for site in self.sites]
        if all(x.shape == by_site[0].shape and torch.equal(x, by_site[0]) for x in by_site):
            return by_site[0]
        rows = max(len(x) for x in by_site)
        by_site = [
            x.expand(rows, *s.mask.shape[1:]) for x, s in zip(by_site, self.sites, strict=True)
        ]
        return join(by_site, -torch.inf).cummax(1).values

    @property
    def has_times(self) -> bool:
        return self.given_times is not None or self.data is not None

    @cached_property
    def context(self) -> Tensor | None:
        """What a radius is measured in: the given context, the initial states, or the design."""
        if self.given_context is not None:
            return self._rows(self.given_context, "context").reshape(len(self), -1).cpu().double()
        if self.data is not None and self.data.initial is not None:
            return self.data.initial.detach().cpu().double()
        return self.design

    @cached_property
    def design(self) -> Tensor | None:
        """All that is known to differ between subjects, standardised; None if nothing does."""
        groups = [] if self.data is None else design_of(self.data)
        groups += [self._rows(x, "An argument") for x in self.arguments]
        if self.given_context is not None:
            groups = [self._rows(self.given_context, "context")]
        if len(self.times) > 1 or not self.mask.all():
            counts = self.mask.sum(1).double()
            elapsed = (self.times - self.times.min()) * self.mask
            groups += [counts, elapsed.sum((1, 2)) / counts.sum(1).clamp(min=1)]
        return standardised(groups)

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor] | None:
        """The censoring limits below and above, infinite where there is none."""
        if all(site.lower is None and site.upper is None for site in self.sites):
            return None

        def side(name: str, none: float) -> Tensor:
            given = [(getattr(site, name), site.observed) for site in self.sites]
            limits = [torch.full_like(x, none) if limit is None else limit for limit, x in given]
            return join(limits, none).to(self.observed)

        return side("lower", -torch.inf), side("upper", torch.inf)

    @cached_property
    def far(self) -> Tensor:
        """``(N, T, D)``: the other end of a censored value, and NaN where it has none."""
        ends = (getattr(getattr(x.fn, "record", None), "limit", None) for x in self.sites)
        pairs = zip(self.sites, ends, strict=True)
        far = join([torch.nan * x.recorded if end is None else end for x, end in pairs], torch.nan)
        return far.to(self.observed).masked_fill(~self.measured, torch.nan)

    @cached_property
    def intervals(self) -> dict[int, Intervals]:
        """For each column that has a censored value with two ends.

        Which rows have an interval depends on their values, so a row's own limits do not say how
        another value would have been recorded. A column's intervals hold for all its rows.
        """
        if self.limits is None:
            return {}
        fields, seen = (self.observed, self.far, *self.limits), self.measured
        columns = self.far.isfinite().any(1).any(0).nonzero()[:, 0].tolist()
        return {i: Intervals.of(*(x[..., i][seen[..., i]] for x in fields)) for i in columns}

    def censored(self, values: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """These rows' ``(..., n, T, D)`` values as stored: at a limit, or an interval's end."""
        if self.limits is None:
            return values
        stored = values.clamp(*(x[rows] for x in self.limits))
        for column, intervals in self.intervals.items():
            inside, index = intervals.place(values[..., column])
            stored[..., column] = torch.where(inside, intervals.stored[index], values[..., column])
        return stored

    @cached_property
    def last(self) -> Tensor | None:
        """``(N, 1, D)``: where a stopping rule ended each subject; None without a rule."""
        return last_indices(self.sites, simulated=False)

    @cached_property
    def channels(self) -> tuple[tuple[str, ...], list[int]]:
        """The name of each output channel, and its column here, in the data's order."""
        names: list[str] = []
        for site in self.sites:
            count = site.simulated.shape[-1]
            unnamed = [site.name] if count == 1 else [f"{site.name}[{i}]" for i in range(count)]
            generic = site.channels in ((), ("y",), tuple(f"y{i}" for i in range(count)))
            names += unnamed if generic else list(site.channels)
        known = () if self.data is None else self.data.channels
        if sorted(known) == sorted(names):
            return known, [names.index(name) for name in known]
        return tuple(names), list(range(len(names)))

    def subject(self, row: int) -> str:
        if self.data is not None:
            return str(self.data.ids[row])
        if self.indices is None:
            return f"{row} of a minibatch" if len(self) < self.total else str(row)
        return str(int(self.indices[row]))

    def locate(self, row: int, time: int, column: int) -> str:
        """A value's place, in the user's own terms."""
        site, channel = [(s, c) for s in self.sites for c in range(s.mask.shape[-1])][column]
        moment = self.times.expand(self.mask.shape)[row, time, column].item()
        when = f"time {moment:g}" if self.has_times else f"index {time}"
        if site.data is not None and restarts(subject := site.data[row]):
            when = f"time {own_times(subject)[0, time]:g}"
            when += "" if (x := own_occasions(subject)) is None else f" of occasion {x[0, time]}"
        which = site.channels[channel] if site.channels else channel
        where = f", channel {which!r}" if site.mask.shape[-1] > 1 else ""
        return f"The value of site {site.name!r} for subject {self.subject(row)} at {when}{where}"

    def digest(self) -> str:
        """A checksum of the values, their censoring and weights, and the times of events.

        The order of subjects and channels does not count, nor any digit past single precision.
        """
        values = join([site.recorded for site in self.sites]).to(self.observed)
        lower, upper = self.limits or (values - torch.inf, values + torch.inf)
        timed = join([x.measured & x.is_event for x in self.sites], False)
        times = self.times.expand(values.shape).to(values)
        weights = join([site.weights for site in self.sites]).to(values)
        sides = (values >= upper) * 1.0 - (values <= lower) * 1.0
        fields = values, sides, self.far, times * timed, weights
        table = (torch.stack(fields, -1).detach().float().nan_to_num(torch.inf) + 0).cpu().numpy()
        seen, subjects = self.measured.cpu().numpy(), []
        for rows, present in zip(table.swapaxes(1, 2), seen.swapaxes(1, 2), strict=True):
            channels = [x[y].tobytes() for x, y in zip(rows, present, strict=True) if y.any()]
            subjects += [b"|".join(sorted(channels))] if channels else []
        return f"{zlib.crc32(b'||'.join(sorted(subjects))):08x}"

    def same_as(self, other: "Study") -> bool:
        if len(self.sites) != len(other.sites) or self.total != other.total:
            return False
        if all(
            a.data is not None
            and a.data is b.data
            and a.observed is b.observed
            and a.mask is b.mask
            for a, b in zip(self.sites, other.sites, strict=True)
        ):
            return True
        pairs = [(getattr(self, x), getattr(other, x)) for x in ("observed", "mask", "times")]
        return all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)

    def _times_of(self, site: Observation) -> Tensor:
        count = site.mask.shape[1]
        times = self.given_times if site.data is None else site.data.times
        if times is None:
            times = torch.arange(count)
        if site.data is None and (times.dim() > 2 or times.shape[-1:] != (count,)):
            raise ValueError(
                f"times has shape {tuple(times.shape)}, but site {site.name!r} has {count} times. "
                f"Pass ({count},) or (subjects, {count})."
            )
        if site.data is None and not (times.diff() >= 0).all():
            raise ValueError("times must be finite and never decrease. Sort the values by time.")
        if times.dim() == 2:
            times = times if site.data is not None else self._rows(times, "times")
            times = times[:1] if (times == times[:1]).all() else times
        return times.detach().to(site.mask.device, torch.float64).reshape(-1, count, 1)

    def _rows(self, tensor: Tensor, name: str) -> Tensor:
        if self.indices is not None and len(tensor) == self.total:
            tensor = tensor[self.indices.to(tensor.device)]
        if len(tensor) != len(self) or not tensor.isfinite().all():
            raise ValueError(
                f"{name} must be finite and have one row for each of the {self.total} subjects, "
                f"but has shape {tuple(tensor.shape)}."
            )
        return tensor
