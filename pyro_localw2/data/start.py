"""When a study's clock starts.

A model gives its solver ``data.times`` and not the data, so that tensor carries the start along.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import ArrayLike, as_floats, first

_ATTRIBUTE = "study_start"


class Start(NamedTuple):
    times: Tensor
    """float64, ``()`` or ``(N,)``. No measurement is earlier."""
    assumed: bool
    """Whether nothing but a first sample, later than time 0, speaks for some subject's start."""


def with_start(times: Tensor, start: Start) -> Tensor:
    """The same times as a tensor of their own, which knows its start."""
    own = times.view_as(times) if times.requires_grad else times.detach()
    setattr(own, _ATTRIBUTE, tuple(start))
    return own


def start_of(times: Tensor) -> Start | None:
    start = getattr(times, _ATTRIBUTE, None)
    return None if start is None else Start(*start)


def settle_start(
    given: ArrayLike | Start | None, times: Tensor, values: Tensor | None, ids: np.ndarray
) -> Start:
    """A `Start` comes from other times, and gives way to earlier ones. A number must fit."""
    earliest = times.detach()[..., 0].double()
    if given is None:
        return Start(_shared(earliest), bool((earliest > 0).any()))
    if values is not None:  # on a shared grid, a subject may start after the first time
        measured = ~values.isnan().all(-1)
        grid = times.detach().double().to(values.device)
        earliest = torch.where(measured, grid, grid[..., -1:]).amin(-1).to(times.device)
    start = given.times if isinstance(given, Start) else as_floats(given, "start", torch.float64)
    start = start.detach().to(times.device, times.dtype).double()
    if isinstance(given, Start):
        start = start if start.shape in ((), ids.shape) else start.min()
        return Start(_shared(torch.minimum(start, earliest)), given.assumed)
    if start.shape not in ((), ids.shape) or not start.isfinite().all():
        raise ValueError(
            f"start must be one finite time, or one for each of the {len(ids)} subjects, but got "
            f"{start.flatten()[:5].tolist()} of shape {tuple(start.shape)}."
        )
    if at := first((start > earliest).expand(ids.shape)):
        raise ValueError(
            f"start={start.expand(ids.shape)[at]:g} is after the first time of subject "
            f"{ids[at[0]]}, {earliest.expand(ids.shape)[at]:g}. Use an earlier start."
        )
    return Start(_shared(start), False)


def _shared(start: Tensor) -> Tensor:
    return start[0] if start.dim() and (start == start[0]).all() else start
