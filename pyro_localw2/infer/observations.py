"""Read an observed site, and simulate it, as ``(subjects, times, channels)`` tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LogNormal, Normal

from ..data import Trajectories
from ..transport.residuals import hold_after
from .dropout import Stops, apply_rule
from .observe import Measured
from .plates import Message, frame_of

_COUNTS = (
    torch.distributions.Poisson,
    torch.distributions.NegativeBinomial,
    torch.distributions.Binomial,
    dist.GammaPoisson,
    dist.BetaBinomial,
    dist.ZeroInflatedDistribution,
)


@dataclass(frozen=True)
class Observation:
    """One observed site. Whatever lies under the mask is meaningless."""

    name: str
    observed: Tensor
    mask: Tensor
    simulated: Tensor
    """``(K, N, T, D)``, before any censoring."""
    base: Distribution
    tidy: Callable[[Tensor], Tensor]
    """Lays a tensor of the shape of a draw out as ``simulated`` is."""
    data: Trajectories | None = None
    channels: tuple[str, ...] = ()
    lower: Tensor | None = None
    upper: Tensor | None = None
    stops: Stops | None = None


def read_observation(site: Message, plate: str, outer: tuple[int, ...]) -> Observation:
    """The data of a site and a draw from it, in a run that is batched over ``outer``."""
    fn, value, name = site["fn"], site["value"], site["name"]
    frame = frame_of(site, plate)
    assert frame is not None and frame.dim is not None
    value = torch.as_tensor(value)
    lead = outer[: len(outer) - (value.dim() - len(fn.event_shape))] if outer else ()
    if fn.shape() not in (value.shape, lead + value.shape):
        raise ValueError(
            f"Site {name!r} observes values of shape {tuple(value.shape)}, but inside its plates "
            f"its distribution has shape {tuple(fn.shape())}. They must be equal: check for a "
            "missing or extra axis, and declare the times and channels with .to_event()."
        )
    axis = frame.dim - len(fn.event_shape)
    nested = value.dim() - len(fn.event_shape) > 1  # other plates leave axes of size 1

    def tidy(tensor: Tensor) -> Tensor:
        tensor = tensor.reshape(-1, *value.shape).movedim(axis, 1)
        sizes = list(tensor.shape[2:])
        if len(sizes) > 2 or nested:
            sizes = [size for size in sizes if size > 1]
        return tensor.reshape(len(tensor), frame.size, sizes[0] if sizes else 1, -1)

    masks = [] if site["mask"] is None else [_with_event_axes(site["mask"], fn)]
    fn = fn.expand(lead + fn.batch_shape) if lead and fn.shape() == value.shape else fn
    while isinstance(fn, Independent | dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append(_with_event_axes(fn._mask, fn))
        fn = fn.base_dist
    if isinstance(fn, Measured):
        record, mask = fn.record, fn.record.mask
        for extra in masks:
            mask = mask & tidy(extra.expand(lead + value.shape).to(mask.device))[0]
        draw = tidy(_draw(name, fn.expanded_base()))
        stops = None
        if fn.until is not None:
            stops = apply_rule(name, fn.until, fn.data.times, value, mask, draw)
            value, mask = hold_after(value, stops.observed), stops.planned
        limits = record.lower, record.upper
        return Observation(
            name, value, mask, draw, fn.base, tidy, fn.data, record.channels, *limits, stops
        )
    mask = torch.ones(lead + value.shape, dtype=torch.bool, device=value.device)
    for extra in masks:
        mask = mask & extra.to(mask.device)
    draw = tidy(_draw(name, fn))
    return Observation(name, tidy(value)[0], tidy(mask)[0], draw, fn, tidy)


def gaussian_moments(site: Observation) -> tuple[Tensor, Tensor] | None:
    """The ``(K, N, T, D)`` location and scale of a Normal or LogNormal site."""
    base = site.base
    if not isinstance(base, Normal | LogNormal) or base.loc.numel() != site.simulated.numel():
        return None
    return site.tidy(base.loc), site.tidy(base.scale)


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
