"""The observed site of a study: masks, censoring, dropout and failed solves in one place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution, LogNormal, Normal, Poisson, StudentT

from ..data import Trajectories
from ..data.arrays import derived
from ..data.start import check_start_was_kept
from ..dynamics.solution import solutions_so_far
from .outcomes import Hazard, class_probabilities, log_student_cdf

StoppingRule = Tensor | Callable[[Tensor], Tensor]
_SCALAR = torch.Size()


@dataclass(frozen=True, eq=False)
class Record:
    """What was measured in some channels of a study, each ``(N, T, D)``."""

    values: Tensor | None
    mask: Tensor
    lower: Tensor | None
    upper: Tensor | None
    channels: tuple[str, ...]
    limit: Tensor | None
    """The far end of a censored value, and NaN where it has none."""

    @cached_property
    def filled(self) -> Tensor | None:
        """The values, with each gap filled by a value that a likelihood can take."""
        if self.values is None or bool(self.mask.all()):
            return self.values
        least = self.values.masked_fill(~self.mask, torch.inf).amin((0, 1)).nan_to_num(posinf=1.0)
        return torch.where(self.mask, self.values, least)

    @cached_property
    def distinct(self) -> list[float]:
        return [] if self.values is None else self.values[self.mask].unique().tolist()


def observe(
    name: str,
    distribution: Distribution,
    data: Trajectories,
    *,
    channel: str | Sequence[str] | None = None,
    until: StoppingRule | None = None,
) -> Tensor:
    """Observe ``data.values``, inside the subject plate, under any Pyro algorithm.

    Gaps are masked, values at ``data.lower`` or ``data.upper`` are censored, and a subject whose
    solve failed has zero likelihood. Data without values is a design, and the site is sampled.

    Args:
        name: The name of the site.
        distribution: Of the measurements, ``(..., N, T, D)``, or ``(..., N, T)`` for one channel.
        data: The subjects in the plate.
        channel: The name or names of the channels observed here. By default all.
        until: Why subjects stop being observed, so that the loss stops the simulation in the same
            way. Either a function of the measurements, such as ``lambda y: y > 2000``, that is
            true at the last one taken; or a boolean tensor from the simulation, such as
            ``crack > 50``, that is true from the first time at which none can be taken. If a
            table ends with each subject's last value, the visits that it missed are taken to be
            those of the subject followed longest.

    Returns:
        The site's value, ``(..., N, T, D)``.
    """
    if not isinstance(data, Trajectories):
        raise TypeError(
            f"observe({name!r}) needs Trajectories as data, but got {type(data).__name__}. Wrap "
            "the tensors in Trajectories(times, values), or use pyro.sample(..., obs=...)."
        )
    record = _record(name, data, channel)
    if not data.channels:
        record = _unnamed(record, distribution)
    flat = _lacks_channel_axis(name, distribution, record)
    if isinstance(distribution, Hazard):
        record = _of_events(name, record)
        records = record.mask if record.values is not None else ~record.mask
        distribution = distribution.between(records[..., 0] if flat else records, flat - 2)
    _check_classes(name, distribution, record)
    for solution in solutions_so_far():
        check_start_was_kept(data.times, solution.adrift)
    failed = [x.failed for x in solutions_so_far() if x.any_failed]
    site = Measured(distribution, data, record, flat, until, failed)
    return pyro.sample(name, site, obs=record.filled)


class Measured(TorchDistribution):
    """The distribution of whole trajectories as they are recorded; a subject is one event."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self,
        base: Distribution,
        data: Trajectories,
        record: Record,
        flat: bool,
        until: StoppingRule | None,
        failed: list[Tensor],
        batch_shape: torch.Size | None = None,
    ) -> None:
        self.base, self.data, self.record = base, data, record
        self.flat, self.until, self.failed = flat, until, failed
        self.has_rsample = base.has_rsample
        shape = base.batch_shape + base.event_shape
        if batch_shape is None:
            batch_shape = shape[: -2 if flat else -3] + record.mask.shape[:1]
        super().__init__(batch_shape, record.mask.shape[1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Measured":
        parts = self.base, self.data, self.record, self.flat, self.until, self.failed
        return Measured(*parts, torch.Size(batch_shape))

    def expanded_base(self, sample_shape: Sequence[int] = ()) -> Distribution:
        """The user's distribution with one draw for each measurement."""
        shape = (*sample_shape, *self.batch_shape, *self.event_shape)
        shape = shape[: len(shape) - self.flat - len(self.base.event_shape)]
        return self.base if self.base.batch_shape == shape else self.base.expand(shape)

    def rsample(self, sample_shape: Any = _SCALAR) -> Tensor:
        return self._recorded(self.expanded_base(sample_shape).rsample())

    def sample(self, sample_shape: Any = _SCALAR) -> Tensor:
        draw = self.expanded_base(sample_shape).sample()
        return self._recorded(draw if draw.is_floating_point() else draw * 1.0)

    def log_prob(self, value: Tensor) -> Tensor:
        mask = self.record.mask if self.record.values is not None else ~self.record.mask
        total = torch.where(mask, self.log_terms(value, mask), 0.0).sum((-1, -2))
        for failed in self.failed:
            aligned = failed.shape[-1:] == total.shape[-1:]
            total = torch.where(failed if aligned else failed.any(), -torch.inf, total)
        return total.expand(torch.broadcast_shapes(total.shape, self.batch_shape))

    def log_terms(self, value: Tensor, mask: Tensor) -> Tensor:
        """``(..., N, T, D)``: each value's log density, or its log probability if censored."""
        if self.flat:
            value, mask = value[..., 0], mask[..., 0]
        if joint := len(self.base.event_shape):
            events = mask.flatten(-joint)
            if (events.any(-1) != events.all(-1)).any():
                raise ValueError(
                    "A multivariate observation has no likelihood where only some of its "
                    "components were measured. Observe each channel at its own site, with channel=."
                )
        terms = self._censor(log_terms(self.base, value), value)
        return terms.unsqueeze(-1) if self.flat else terms

    def _recorded(self, draw: Tensor) -> Tensor:
        draw = draw.unsqueeze(-1) if self.flat else draw
        lower, upper = self.record.lower, self.record.upper
        return draw if lower is None and upper is None else draw.clamp(lower, upper)

    def _censor(self, terms: Tensor, value: Tensor) -> Tensor:
        for limit, sign in ((self.record.lower, 1.0), (self.record.upper, -1.0)):
            if limit is not None:
                censored = sign * value <= sign * (limit[..., 0] if self.flat else limit)
                tail = log_tail(self.base, value, sign)
                if (far := self.record.limit) is not None:
                    far = far[..., 0] if self.flat else far
                    between = censored & ~far.isnan()
                    beyond = log_tail(self.base, torch.where(between, far, value), sign) - tail
                    tail = tail + (-beyond.masked_fill(~between, -torch.inf).expm1()).log()
                terms = torch.where(censored, tail, terms)
        return terms


def log_terms(base: Distribution, value: Tensor) -> Tensor:
    """The log density, shaped like a draw. The components of an event share theirs equally."""
    terms, event = base.log_prob(value), base.event_shape
    if not event:
        return terms
    shares = (terms / event.numel()).reshape(*terms.shape, *[1] * len(event))
    return shares.expand(*terms.shape, *event)


def log_tail(base: Distribution, limit: Tensor, sign: float) -> Tensor:
    """The log probability of falling below ``limit``, or above it for a negative ``sign``."""
    if isinstance(base, Normal | LogNormal):
        limit = limit.log() if isinstance(base, LogNormal) else limit
        return torch.special.log_ndtr(sign * (limit - base.loc) / base.scale)
    if isinstance(base, StudentT):
        return log_student_cdf(sign * (limit - base.loc) / base.scale, base.df)
    if isinstance(base, Poisson):  # a count at its limit is censored too
        tail = (
            torch.special.gammaincc(limit.floor() + 1, base.rate)
            if sign > 0
            else torch.special.gammainc(limit.ceil().clamp(min=1e-6), base.rate)
        )
        return tail.clamp(min=torch.finfo(tail.dtype).tiny).log()
    try:
        below = base.cdf(limit)
    except NotImplementedError:
        raise ValueError(
            f"Censored values need a distribution with a cdf, which {type(base).__name__} lacks. "
            "Use one such as Normal, LogNormal, StudentT or Poisson."
        ) from None
    return (below if sign > 0 else 1 - below).clamp(min=torch.finfo(below.dtype).tiny).log()


def _record(name: str, data: Trajectories, channel: str | Sequence[str] | None) -> Record:
    names = None if channel is None else (channel,) if isinstance(channel, str) else tuple(channel)

    def select() -> Record:
        columns: slice | list[int] = slice(None)
        if names is not None and data.channels:
            if not set(names) <= set(data.channels):
                raise ValueError(
                    f"observe({name!r}) got channel={channel!r}, but the data's channels are "
                    f"{data.channels}."
                )
            columns = [data.channels.index(label) for label in names]
        fields = (data.values, data.mask, data.lower, data.upper, data.limit)
        values, mask, lower, upper, limit = (None if x is None else x[..., columns] for x in fields)
        assert mask is not None
        if values is not None and (lower is not None or upper is not None):
            values = values.clamp(lower, upper)  # one may have been corrected in place
        return Record(values, mask, lower, upper, names or data.channels, limit)

    sources = data.values, data.lower, data.upper, data.limit
    return derived(data, ("record", names), sources, select)


def _of_events(name: str, record: Record) -> Record:
    """A 0 says by itself that a subject is censored, so a table's flag for that sets no limit."""
    if record.lower is None and record.upper is None:
        return record
    values = record.values
    for limit in (x for x in (record.lower, record.upper) if x is not None):
        if values is not None and (values == limit)[values > 0].any():
            raise ValueError(
                f"observe({name!r}) has a Hazard, but a record of 1 is flagged as censored. Make "
                "the value 1 for an event and 0 for a subject who is censored."
            )
    return replace(record, lower=None, upper=None, limit=None)


def _check_classes(name: str, distribution: Distribution, record: Record) -> None:
    if (probs := class_probabilities(distribution)) is None:
        return
    count = probs.shape[-1]
    if odd := [x for x in record.distinct if x not in range(count)]:
        raise ValueError(
            f"observe({name!r}) has a {type(distribution).__name__} of the classes 0 to "
            f"{count - 1}, but the data hold {odd[0]:g}. Count the classes from 0, give an ordinal "
            "outcome one cutpoint fewer than it has grades, and name its channel with channel=."
        )


def _unnamed(record: Record, distribution: Distribution) -> Record:
    """A design that names no channels has as many as the model simulates."""
    shape = distribution.batch_shape + distribution.event_shape
    if shape[-3:-1] != record.mask.shape[:2]:
        return record
    return replace(record, mask=record.mask.expand(shape[-3:]))


def _lacks_channel_axis(name: str, distribution: Distribution, record: Record) -> bool:
    shape = tuple(distribution.batch_shape + distribution.event_shape)
    subjects, times, channels = record.mask.shape
    if shape[-3:] == (subjects, times, channels):
        return False
    if channels == 1 and shape[-2:] == (subjects, times):
        return True
    if shape[-3:] in ((times, channels), (1, times, channels)):
        return False
    if isinstance(distribution, Hazard) and channels == 1 and shape[-2:] in ((times,), (1, times)):
        return True  # it is the same for every subject
    raise ValueError(
        f"observe({name!r}) got a distribution of shape {shape}, but the data has {subjects} "
        f"subjects, {times} times and {channels} channel(s), so it must end in "
        f"{(subjects, times, channels)}. Select the observed states, as in states[..., :1]; give "
        "a subject's parameter two trailing axes, as in volume[..., None, None]; and under "
        "subsampling pass data[indices]."
    )
