"""Subjects that stop being observed because of what happened to them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import Trajectories
from ..data.arrays import derived
from .observe import StoppingRule

_SIGNIFICANT = 4.0


class Stops(NamedTuple):
    """The index of each subject's last measurement, in the data and in the simulations."""

    planned: Tensor
    """``(N, T, D)``: the mask, had no subject been stopped."""
    observed: Tensor
    """``(N, 1, D)``."""
    simulated: Tensor
    """``(K, N, 1, D)``."""


def apply_rule(
    name: str,
    rule: StoppingRule,
    observed: Tensor,
    mask: Tensor,
    simulated: Tensor,
    ended: Tensor | None = None,
) -> Stops:
    """Stop the simulation as the data was stopped. Masking it would compare survivors with all.

    ``ended``, ``(N, T, 1)``, is true from when the data were stopped, if an event has shown that.
    """
    final = mask.shape[1] - 1
    position = torch.arange(final + 1, device=mask.device)[:, None]
    last = torch.where(mask, position, 0).amax(1, keepdim=True)
    stopped = mask.any(1, keepdim=True)
    if callable(rule):
        met = meets(name, rule(observed), observed[None])[0]
        stopped = stopped & met.gather(1, last.amax(2, keepdim=True))
    later = stopped & (position > last)
    if ended is not None:
        stopped, later = stopped & ended[:, -1:], later & ended & ended.roll(1, 1)
    planned = mask | later
    if callable(rule):
        met = meets(name, rule(simulated.detach()), simulated) & planned.any(2, keepdim=True)
        stop = torch.where(met, position, final).amin(2, keepdim=True)
    else:
        met = meets(name, rule, simulated)
        stop = torch.where(met, position - 1, final).amin(2, keepdim=True).clamp(min=0)
    return Stops(planned, torch.where(stopped, last, final), stop.expand(-1, *last.shape))


def meets(name: str, met: Tensor, like: Tensor) -> Tensor:
    """``(K, N, T, 1)``: whether a rule holds in any channel."""
    cells = like.shape[:3].numel()
    if not isinstance(met, Tensor) or met.dtype != torch.bool or met.numel() % cells:
        raise ValueError(
            f"observe({name!r}, until=...) must be, or return, booleans of shape (subjects, times) "
            f"or (subjects, times, channels), where (subjects, times) is {tuple(like.shape[1:3])}."
        )
    return met.reshape(*like.shape[:3], -1).any(-1, keepdim=True)


def limit_of(rule: Callable[[Tensor], Tensor], inside: Tensor, side: float) -> Tensor:
    """Where a rule begins to hold on one side of values that pass it; NaN where it never does."""
    near = inside.double().asinh()
    far = torch.full_like(near, 80 * side)
    reached = rule(far.sinh().to(inside)).reshape(inside.shape)
    for _ in range(40):
        middle = (near + far) / 2
        met = rule(middle.sinh().to(inside)).reshape(inside.shape)
        near, far = torch.where(met, near, middle), torch.where(met, middle, far)
    return far.sinh().to(inside).masked_fill(~reached, torch.nan)


def with_planned_times(data: Trajectories) -> Trajectories:
    """If the table has none, a short row goes on at the times of the subject followed longest."""
    if data.times.dim() == 1 or data.values is None:
        return data
    return derived(data, "planned", (data.times, data.values), lambda: _planned(data)) or data


def _planned(data: Trajectories) -> Trajectories | None:
    times, position = data.times, torch.arange(data.times.shape[1], device=data.times.device)
    last = (position * data.mask.any(2)).amax(1, keepdim=True)
    end = times.gather(1, last)
    if (end < times[:, -1:])[data.mask.flatten(1).any(1)].any():
        return None
    visits = times[(last * (end == end.max())).argmax()].unique()
    if len(visits) < 2:
        return None
    # A visit that is nearly the subject's last is that one.
    following = torch.searchsorted(visits[1:] - visits.diff() / 2, end.contiguous()) + 1
    future = visits[(following + position - last - 1).clamp(0, len(visits) - 1)]
    filled = torch.where((position > last) & (following < len(visits)), future, times)
    return data.replace(times=filled, start=data.start, limit=data.limit)


def informative_dropout(times: Tensor, observed: Tensor, mask: Tensor) -> bool:
    """Whether, among the subjects seen at a time, those never seen again rank high or low.

    It is a rank-sum test, stratified by time, at four standard errors.
    """
    if mask.all():
        return False
    for channel in range(mask.shape[-1]):
        seen = mask[..., channel].cpu()
        clock = times.expand(mask.shape)[..., channel].cpu()
        leaves = (clock == clock.masked_fill(~seen, -torch.inf).amax(1, keepdim=True))[seen]
        _, stratum, size = clock[seen].unique(return_inverse=True, return_counts=True)
        values = observed[..., channel].cpu()[seen]
        _, level = values.unique(return_inverse=True)
        key = stratum * len(values) + level
        ordered = key.sort().values
        first, beyond = (torch.searchsorted(ordered, key, right=x) for x in (False, True))
        midrank = (first + beyond) / 2
        score = (midrank - (size.cumsum(0) - size)[stratum]) / size[stratum] - 0.5
        leaving = stratum.bincount(leaves.double())
        variance = (leaving * (size - leaving) / size / 12).sum()
        if score[leaves].sum().abs() > _SIGNIFICANT * variance.sqrt() + 1e-3:
            return True
    return False
