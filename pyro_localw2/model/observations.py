"""Read an observed site, and simulate it, as ``(subjects, times, channels)`` tensors."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LogNormal

from ..settings import SETTINGS
from ..transport.residuals import hold_after
from .dropout import Stops, apply_rule, informative_dropout, limit_of, meets
from .observe import Measured, log_tail, log_terms
from .outcomes import Hazard, class_moments, class_probabilities, draw_class, information_axes
from .plates import Message, subject_dim

_COUNTS = (
    torch.distributions.Poisson,
    torch.distributions.NegativeBinomial,
    torch.distributions.Binomial,
    dist.GammaPoisson,
    dist.BetaBinomial,
    dist.ZeroInflatedDistribution,
)


class Observation:
    """One observed site in a run that is batched over ``outer``.

    Attributes:
        recorded, measured: The ``(N, T, D)`` values, which mean nothing where none was measured.
        base: The user's distribution, without its masks.
        unrecorded: Whether the value that meets the rule ``until`` is missing from the data.
        alone: Whether there is one subject, with no site of its own, and so no spread to compare.
        ended_by: The sites of the events after which nothing is measured.
    """

    def __init__(self, site: Message, plate: str, outer: tuple[int, ...]) -> None:
        fn, value, self.name = site["fn"], torch.as_tensor(site["value"]), site["name"]
        event = len(fn.event_shape)
        if not site["is_observed"]:  # a design, whose site is drawn
            value = value.reshape(-1, *value.shape[-3:])[0]
        self.value, self.lead = value, outer[: len(outer) - value.dim() + event] if outer else ()
        if fn.shape() not in (value.shape, self.lead + value.shape):
            raise ValueError(
                f"Site {self.name!r} observes values of shape {tuple(value.shape)}, but inside its "
                f"plates its distribution has shape {tuple(fn.shape())}. They must be equal: check "
                "for a missing or extra axis, and declare the times and channels with .to_event()."
            )
        self.axis, self.nested = subject_dim(site, plate) - event, value.dim() - event > 1
        self._site = site
        masks = [] if site["mask"] is None else [_with_event_axes(site["mask"], fn)]
        if self.lead and fn.shape() == value.shape:
            fn = fn.expand(self.lead + fn.batch_shape)
        while isinstance(fn, Independent | dist.MaskedDistribution):
            if isinstance(fn, dist.MaskedDistribution):
                masks.append(_with_event_axes(fn._mask, fn))  # noqa: SLF001
            fn = fn.base_dist
        self.fn, self.base = fn, fn.expanded_base() if isinstance(fn, Measured) else fn
        self.data, self.lower, self.upper, self.until = None, None, None, None
        self.channels: tuple[str, ...] = ()
        self.unrecorded = self.alone = False
        self.ended_by: list[Observation] | None = None
        if isinstance(fn, Measured):
            self.data, self.until, self.channels = fn.data, fn.until, fn.record.channels
            self.lower, self.upper = fn.record.lower, fn.record.upper
            self.recorded, self.measured = value, fn.record.mask
        else:
            self.recorded = self.tidy(value)[0]
            self.measured = torch.ones_like(self.recorded, dtype=torch.bool)
        for mask in masks:
            whole = mask.to(value.device).expand(self.lead + value.shape)
            self.measured = self.measured & self.tidy(whole)[0]

    @property
    def weights(self) -> Tensor:
        """``(N, T, D)``: those that `poutine.scale` gives."""
        scale = torch.as_tensor(self._site["scale"]).to(self.value.device)
        scale = _with_event_axes(scale, self._site["fn"])
        return self.tidy(scale.expand(self.lead + self.value.shape))[0]

    def tidy(self, tensor: Tensor) -> Tensor:
        """A tensor of the shape of a draw, as ``(K, N, T, D)``."""
        tensor = tensor.reshape(-1, *self.value.shape).movedim(self.axis, 1)
        sizes = list(tensor.shape[2:])
        if len(sizes) > 2 or self.nested:  # other plates leave axes of size 1
            sizes = [size for size in sizes if size > 1]
        return tensor.reshape(*tensor.shape[:2], sizes[0] if sizes else 1, -1)

    @cached_property
    def simulated(self) -> Tensor:
        """``(K, N, T, D)``, before any censoring."""
        return self.tidy(_draw(self.base))

    @cached_property
    def stops(self) -> Stops | None:
        rule, ended = self.until, None
        if self.unrecorded and callable(rule):
            rule = rule(self.simulated.detach())
        elif rule is None and self.ended_by is not None:
            rule = torch.cat([event.first_events for event in self.ended_by], -1)
            ended = torch.cat([event.happened for event in self.ended_by], -1).any(-1, True)
        if rule is None:
            return None
        return apply_rule(self.name, rule, self.recorded, self.measured, self.simulated, ended)

    @cached_property
    def mask(self) -> Tensor:
        """What simulations are compared with: all measured, had no rule stopped a subject.

        An event's records are not, since their very times are the outcome. Nor are those of a
        likelihood that says how probable they are, but not how to draw them.
        """
        if self.is_event or self.alone or getattr(self.base, "likelihood_only", False):
            return torch.zeros_like(self.measured)
        return self.measured if self.stops is None else self.stops.planned

    @property
    def is_event(self) -> bool:
        return isinstance(self.base, Hazard)

    @property
    def happened(self) -> Tensor:
        """``(N, T, 1)``: true from the data's first event on."""
        return (self.measured & (self.recorded > 0)).any(2, keepdim=True).cumsum(1) > 0

    @cached_property
    def first_events(self) -> Tensor:
        """``(K, N, T, D)``: true from a simulated first event on."""
        cumulative = self.tidy(cast(Hazard, self.base).cumulative).detach()
        return cumulative > torch.empty_like(cumulative[:, :, :1]).exponential_()

    def ends_subjects(self) -> bool:
        """Whether this is an event after which nothing was ever measured."""
        if not self.is_event or self.data is None or not self.happened.any():
            return False
        times = self.data.times.expand(self.measured.shape[:2])[..., None]
        when = times.masked_fill(~self.happened, torch.inf).amin(1, keepdim=True)
        return not (self.data.mask & (times > when)).any()

    def stops_unrecorded(self) -> bool:
        """Whether subjects leave as they near a limit that no recorded value has passed."""
        if not callable(self.until) or self.data is None or self.measured.shape[2] > 1:
            return False
        met = meets(self.name, self.until(self.recorded), self.recorded[None])[0]
        times = self.data.times[..., None].expand(self.measured.shape)
        passed = (met & self.measured).any()
        return not passed and informative_dropout(times, self.recorded, self.measured)

    def log_stop(self) -> Tensor | float:
        """``(K, N)``: the log probability that the value after each last one met the rule."""
        if not (self.unrecorded and callable(self.until) and self.data is not None):
            return 0.0
        seen, total = self.measured.flip(1).cumsum(1).flip(1) > 0, self.recorded.new_zeros(())
        later = torch.nn.functional.pad(self.data.times.diff() > 0, (1, 0))[..., None]
        for side in (-1.0, 1.0):
            limit = limit_of(self.until, self.recorded, side)
            given = limit.nan_to_num(1.0)[..., 0] if self.fn.flat else limit.nan_to_num(1.0)
            total = total + self.tidy(log_tail(self.base, given, -side)).exp() * ~limit.isnan()
        # The floor is for a subject who left for another reason.
        terms = (total + math.exp(-SETTINGS.wrong_stop)).log()
        return torch.where(~seen & seen.roll(1, 1) & later, terms, 0.0).sum((2, 3))

    @cached_property
    def observed(self) -> Tensor:
        """The values, with a stopped subject's last one held."""
        return hold_after(self.recorded, None if self.stops is None else self.stops.observed)

    def moment(self, name: str) -> Tensor:
        """The ``"mean"`` or ``"variance"``; without finite ones, those of the central draws."""
        base = self.base
        if (probs := class_probabilities(base)) is not None:
            return self.tidy(class_moments(probs)[name == "variance"])
        if getattr(base, "df", torch.tensor(3)).min() > 2 and not isinstance(base, dist.Cauchy):
            with suppress(NotImplementedError):
                return self.tidy(getattr(base, name))
        central = (base.rsample if base.has_rsample else base.sample)((64,)).sort(0).values[8:-8]
        # Normal draws that are trimmed so keep 37% of their variance.
        return self.tidy(central.mean(0) if name == "mean" else central.var(0) / 0.37)

    def log_terms(self) -> Tensor:
        """``(K, N, T, D)``: each value's share of the log-likelihood."""
        if not isinstance(self.fn, Measured):
            return self.tidy(log_terms(self.base, self.value))
        terms = self.fn.log_terms(self.value, self.measured)
        return self.tidy(terms.expand(self.lead + self.value.shape))

    def gaps(self) -> tuple[Tensor, Tensor]:
        """`gap_and_scale` of each value, ``(K, N, T, D)``."""
        gap, scale = gap_and_scale(self.base, self._as_drawn)
        return self.tidy(gap), self.tidy(scale)

    def information_axes(self) -> Tensor | None:
        """``(K, N, T, D, A)``: those of an outcome that has no location and scale."""
        axes = information_axes(self.base, self._as_drawn)
        return None if axes is None else torch.stack([*map(self.tidy, axes.unbind(-1))], -1)

    @property
    def _as_drawn(self) -> Tensor:
        return self.value[..., 0] if isinstance(self.fn, Measured) and self.fn.flat else self.value


def gap_and_scale(fn: Any, value: Tensor) -> tuple[Tensor, Tensor]:
    """How far a distribution's centre is from a value, and its width, where it is most Normal.

    Both are infinitely vague for a distribution that has neither moments nor quantiles.
    """
    if isinstance(fn, LogNormal):
        return fn.loc - value.log(), fn.scale
    if isinstance(fn, Hazard) and fn.exact:
        return fn.increment - value, fn.increment.sqrt()
    if (probs := class_probabilities(fn)) is not None:
        mean, variance = class_moments(probs)
        return mean - value, variance.sqrt()
    if hasattr(fn, "loc") and hasattr(fn, "scale"):
        return fn.loc - value, fn.scale.expand(fn.loc.shape)
    with suppress(NotImplementedError):
        return fn.mean - value, fn.variance.sqrt()
    with suppress(NotImplementedError):
        low, centre, high = (fn.icdf(value.new_tensor(x)) for x in (0.1587, 0.5, 0.8413))
        return centre - value, (high - low) / 2
    gap = torch.zeros(fn.batch_shape + fn.event_shape, device=value.device)
    return gap, torch.full_like(gap, torch.inf)


def unwrapped(fn: Distribution) -> Distribution:
    while isinstance(fn, Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def _with_event_axes(mask: Tensor | bool, fn: Distribution) -> Tensor:
    mask = torch.as_tensor(mask)
    return mask.reshape(mask.shape + (1,) * len(fn.event_shape))


def _draw(fn: Distribution) -> Tensor:
    if fn.has_rsample:
        draw = fn.rsample()
        return draw if draw.is_floating_point() else draw * 1.0  # a simulator's whole numbers
    if (probs := class_probabilities(fn)) is not None:
        return draw_class(probs)
    if not isinstance(fn, _COUNTS):
        return fn.sample() * 1.0
    mean = fn.mean
    if isinstance(fn, torch.distributions.Poisson):
        counts = torch.poisson(mean.detach().nan_to_num().clamp(0, 1e15))
    else:
        counts = fn.sample()
    # An exact count, which moves with the mean and SD as a continuous draw would. The truth is a
    # stationary point of the debiased loss whatever stands in for the gradient.
    sd = fn.variance.clamp(min=1e-3).sqrt()
    smooth = mean + sd * ((counts - mean) / sd).detach()
    return counts + (smooth - smooth.detach())
