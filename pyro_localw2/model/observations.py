"""Read an observed site, and simulate it, as ``(subjects, times, channels)`` tensors."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LogNormal

from ..transport.residuals import hold_after
from .dropout import Stops, apply_rule
from .observe import Measured, log_terms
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
        masks = [] if site["mask"] is None else [_with_event_axes(site["mask"], fn)]
        fn = (
            fn.expand(self.lead + fn.batch_shape) if self.lead and fn.shape() == value.shape else fn
        )
        while isinstance(fn, Independent | dist.MaskedDistribution):
            if isinstance(fn, dist.MaskedDistribution):
                masks.append(_with_event_axes(fn._mask, fn))  # noqa: SLF001
            fn = fn.base_dist
        self.fn, self.base = fn, fn.expanded_base() if isinstance(fn, Measured) else fn
        self.data, self.lower, self.upper, self.until = None, None, None, None
        self.channels: tuple[str, ...] = ()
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
        return self.tidy(_draw(self.name, self.base))

    @cached_property
    def stops(self) -> Stops | None:
        if self.until is None or self.data is None:
            return None
        given = self.data.times, self.recorded, self.measured, self.simulated
        return apply_rule(self.name, self.until, *given)

    @property
    def mask(self) -> Tensor:
        """What would have been measured, had no rule stopped a subject."""
        return self.measured if self.stops is None else self.stops.planned

    @cached_property
    def observed(self) -> Tensor:
        """The values, with a stopped subject's last one held."""
        return hold_after(self.recorded, None if self.stops is None else self.stops.observed)

    def moment(self, name: str) -> Tensor:
        """The ``"mean"`` or ``"variance"``; without finite ones, those of the central draws."""
        base = self.base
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
        flat = isinstance(self.fn, Measured) and self.fn.flat
        gap, scale = gap_and_scale(self.base, self.value[..., 0] if flat else self.value)
        return self.tidy(gap), self.tidy(scale)


def gap_and_scale(fn: Any, value: Tensor) -> tuple[Tensor, Tensor]:
    """How far a distribution's centre is from a value, and its width, where it is most Normal.

    Both are infinitely vague for a distribution that has neither moments nor quantiles.
    """
    if isinstance(fn, LogNormal):
        return fn.loc - value.log(), fn.scale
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


def _draw(name: str, fn: Distribution) -> Tensor:
    if fn.has_rsample:
        return fn.rsample()
    if not isinstance(fn, _COUNTS):
        raise ValueError(
            f"Site {name!r} observes a {type(fn).__name__}, which has no rsample, so no gradient "
            "would reach the parameters. Use a distribution that has one, or a count: Poisson, "
            "NegativeBinomial, GammaPoisson or Binomial."
        )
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
