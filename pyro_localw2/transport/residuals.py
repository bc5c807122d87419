"""Put trajectories of unlike subjects on one scale and one time grid."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..settings import SETTINGS

LINEAR, BOUND = SETTINGS.linear_residual, SETTINGS.largest_residual
_MEAN_ABS_NORMAL = 0.7979


class _Compress(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
        compiled = values.is_cpu and values.dtype == centre.dtype and values.itemsize >= 4
        residual, ctx.slope = (_with_kernel if compiled else _with_torch)(values, centre, scale)
        return residual

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.slope, None, None


def _with_kernel(values: Tensor, centre: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    from .kernels.compression import compress

    rows = np.ascontiguousarray(values.numpy(force=True)).reshape(-1, centre.numel())
    residual, slope = np.empty_like(rows), np.empty_like(rows)
    compress(rows, centre.numpy().ravel(), scale.numpy().ravel(), LINEAR, residual, slope)
    shape = values.shape
    return torch.from_numpy(residual.reshape(shape)), torch.from_numpy(slope.reshape(shape))


def _with_torch(values: Tensor, centre: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    residual = (values - centre).div_(scale)
    core = residual.clamp(-LINEAR, LINEAR)
    growth = residual.sub_(core).abs_().add_(1).clamp_(max=1e30)
    return growth.log().copysign_(core).add_(core), growth.reciprocal_().div_(scale)


class Residuals:
    """``z = (value - centre) / scale``, and ``±(L + log(1 + |z| - L))`` beyond ``L = LINEAR``.

    Centre and scale come from earlier simulations alone, so the map is independent of the draws
    that it is applied to. The compression is monotone: it tames a huge draw and erases no tail.
    With ``pooled``, all subjects share them, and the subjects may change between calls.
    """

    def __init__(self, pilots: Tensor, observed: Tensor, mask: Tensor, pooled: bool) -> None:
        self.pooled = pooled
        self.updates = 0
        sample = pilots.flatten(0, 1)[:4096, None] if pooled else pilots
        self.centre = sample.median(0).values
        deviation = (sample - self.centre).abs()
        typical = deviation.median(0).values / 0.6745
        self.scale = torch.where(typical > 0, typical, deviation.mean(0))
        # Counts that are mostly zero have next to no spread, but cannot differ by less than 1.
        whole = (pilots == pilots.round()).flatten(0, 2).all(0) & (pilots.abs().amax((0, 1, 2)) > 0)
        self.resolution = 0.5 * (whole & (pilots.abs().amin((0, 1, 2)) < 1e6)).to(pilots)
        self._floor(observed, mask)

    def __call__(self, values: Tensor) -> Tensor:
        return _Compress.apply(values, self.centre, self.scale)

    def update(self, simulated: Tensor, observed: Tensor, mask: Tensor) -> None:
        """Move towards the centre and spread of ``(K, N, T, D)`` recent simulations."""
        self.updates += 1
        residual = self(simulated)
        over = (0, 1) if self.pooled else 0
        shift = residual.mean(over).reshape(self.centre.shape)
        # Deviations from a mean of the same few draws are a little too small.
        draws = len(simulated) * (simulated.shape[1] if self.pooled else 1)
        spread = (draws / max(draws - 1, 1)) ** 0.5 * (residual - shift).abs_().mean(over)
        stretch = (spread.reshape(shift.shape) / _MEAN_ABS_NORMAL).clamp(min=0.05).log()
        # What all subjects share is free of noise and is followed at once.
        gain = max(0.2, 1 / (1 + 0.15 * self.updates)) * min(1.0, len(simulated) / 8)
        self.centre = self.centre + self.scale * shift.mean(0).lerp(shift, gain)
        self.scale = self.scale * stretch.mean(0).lerp(stretch, gain).exp()
        self._floor(observed, mask)

    def _floor(self, observed: Tensor, mask: Tensor) -> None:
        """Where the simulation hardly varies, rounding and misfit must not pass for signal."""
        precision = max(1e-7, 100 * torch.finfo(observed.dtype).eps)
        misfit = ((observed - self.centre).abs() * mask).flatten(0, 1)
        usual = self.scale.median(1, keepdim=True).values
        floor = torch.maximum(1e-3 * usual, precision * self.centre.abs())
        floor = floor.maximum(self.resolution).maximum(1e-3 * misfit.median(0).values)
        scale = self.scale.maximum(floor)
        least = 1e-6 * scale.mean((0, 1))
        self.scale = scale.maximum(torch.where(least > 1e-30, least, 1.0))


@dataclass(frozen=True)
class Regrid:
    """Linear interpolation of each subject's measured residuals onto common knots.

    Before a subject's first measurement and after its last, the nearest one is held.
    """

    sources: Tensor
    """``(N, 2 * knots, D)``: the measurement before each knot, then the one after each."""
    shares: Tensor
    """``(N, 2, knots, D)``: their weights, which are 0 in a channel with no measurement."""

    @staticmethod
    def plan(times: Tensor, mask: Tensor, dtype: torch.dtype) -> "Regrid | None":
        """For ``(1 or N, T, 1 or D)`` times. None for snapshots, or a full grid."""
        if mask.shape[1] == 1 or (times.shape[0] == 1 and bool(mask.all())):
            return None
        count = mask.shape[1]
        position = torch.arange(count, device=mask.device)[:, None]
        previous = torch.where(mask, position, -1).cummax(1).values
        following = torch.where(mask, position, count).flip(1).cummin(1).values.flip(1)
        if times.shape[0] == 1:
            clock = knots = position.to(torch.float64).expand(mask.shape)
            left, right = previous, following
        else:
            clock = times.expand(mask.shape)
            knots = _knots(clock, mask)
            after = torch.searchsorted(clock.mT.contiguous(), knots.mT.contiguous()).mT
            left = torch.where(after > 0, previous.gather(1, (after - 1).clamp(min=0)), -1)
            right = following.gather(1, after.clamp(max=count - 1)).where(after < count, count)
        left, right = torch.where(left < 0, right, left), torch.where(right == count, left, right)
        left, right = left.clamp(0, count - 1), right.clamp(0, count - 1)
        start, end = clock.gather(1, left), clock.gather(1, right)
        weight = torch.where(end > start, (knots - start) / (end - start), 0.0)
        shares = torch.stack([1 - weight, weight], 1) * mask.any(1, keepdim=True)[:, None]
        return Regrid(torch.cat([left, right], 1), shares.to(dtype))

    @cached_property
    def positions(self) -> Tensor:
        """The sources, where times and channels are one axis."""
        channels = self.sources.shape[2]
        return self.sources * channels + torch.arange(channels, device=self.sources.device)

    def __call__(self, residual: Tensor) -> Tensor:
        batch = residual.shape[:-3]
        both = residual.gather(-2, self.sources.expand(*batch, -1, -1, -1))
        return (both.view(*batch, *self.shares.shape) * self.shares).sum(-3)


def _knots(clock: Tensor, mask: Tensor) -> Tensor:
    """Quantiles of each channel's measured times, a few more than a subject usually has."""
    count = int((1.25 * mask.sum(1).amax(1).median()).clamp(12, 64))
    levels = (torch.arange(count, device=clock.device) + 0.5) / count
    ordered = clock.masked_fill(~mask, torch.inf).flatten(0, 1).sort(0).values
    knots = ordered.gather(0, (levels[:, None] * mask.sum((0, 1))).long()).nan_to_num(posinf=0)
    return knots.expand(len(clock), -1, -1)


def hold_after(values: Tensor, last: Tensor | None) -> Tensor:
    """Carry each ``(..., N, T, D)`` value at index ``last``, ``(..., N, 1, D)``, to the end."""
    if last is None:
        return values
    position = torch.arange(values.shape[-2], device=values.device)[:, None]
    return values.gather(-2, position.minimum(last).expand(values.shape))
