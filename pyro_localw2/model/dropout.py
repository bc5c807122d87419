"""Subjects that stop being observed because of what happened to them."""

from typing import NamedTuple

import torch
from torch import Tensor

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
    name: str, rule: StoppingRule, times: Tensor, observed: Tensor, mask: Tensor, simulated: Tensor
) -> Stops:
    """Stop the simulation as the data was stopped. Masking it would compare survivors with all."""
    final = mask.shape[1] - 1
    position = torch.arange(final + 1, device=mask.device)[:, None]
    last = torch.where(mask, position, 0).amax(1, keepdim=True)
    end = last.amax(2, keepdim=True)
    stopped = mask.any(1, keepdim=True)
    if callable(rule):
        met = _per_time(name, rule(observed), observed[None])[0]
        stopped = stopped & met.gather(1, end)
    _check_planned_times(name, times, end, stopped)
    planned = mask | (stopped & (position > last))
    if callable(rule):
        met = _per_time(name, rule(simulated.detach()), simulated) & planned.any(2, keepdim=True)
        stop = torch.where(met, position, final).amin(2, keepdim=True)
    else:
        met = _per_time(name, rule, simulated)
        stop = torch.where(met, position - 1, final).amin(2, keepdim=True).clamp(min=0)
    return Stops(planned, torch.where(stopped, last, final), stop.expand(-1, *last.shape))


def _per_time(name: str, met: Tensor, like: Tensor) -> Tensor:
    cells = like.shape[:3].numel()
    if not isinstance(met, Tensor) or met.dtype != torch.bool or met.numel() % cells:
        raise ValueError(
            f"observe({name!r}, until=...) must be, or return, booleans of shape (subjects, times) "
            f"or (subjects, times, channels), where (subjects, times) is {tuple(like.shape[1:3])}."
        )
    return met.reshape(*like.shape[:3], -1).any(-1, keepdim=True)


def _check_planned_times(name: str, times: Tensor, end: Tensor, stopped: Tensor) -> None:
    if times.dim() == 1:
        return
    ended = times.gather(1, end[:, 0])[:, 0]
    early = stopped.any(2)[:, 0] & (ended < times.max())
    if early.any() and (ended == times[:, -1])[early].all():
        raise ValueError(
            f"observe({name!r}, until=...) needs the times at which a subject that was stopped "
            "would have been measured, but these subjects' times end with their last value. Add "
            "the planned times to the data, with missing values."
        )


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
        midrank = (
            torch.searchsorted(ordered, key) + torch.searchsorted(ordered, key, right=True)
        ) / 2
        score = (midrank - (size.cumsum(0) - size)[stratum]) / size[stratum] - 0.5
        leaving = stratum.bincount(leaves.double())
        variance = (leaving * (size - leaving) / size / 12).sum()
        if score[leaves].sum().abs() > _SIGNIFICANT * variance.sqrt() + 1e-3:
            return True
    return False
