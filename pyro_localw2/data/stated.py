"""What a table said of its times, before they were rounded and laid end to end for a solver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Stated(NamedTuple):
    """All tensors are float64, on the CPU."""

    laid: Tensor
    """``(1 or N, T)``: the times of the `Trajectories`, as they were read."""
    times: Tensor
    """The table's own for each of those, and NaN where it has no row."""
    last: Tensor | None
    """``(N,)``: when each subject's last row is, of any kind, on the solver's clock."""
    restarts: bool
    """Whether some occasion was moved past the one before."""
    occasions: tuple[Any, ...]
    """The labels of the column of occasions, in the order of their codes."""

    def of_subjects(self, take: Callable[[Tensor], Tensor]) -> "Stated":
        laid, times = (x if len(x) == 1 else take(x) for x in (self.laid, self.times))
        last = None if self.last is None else take(self.last)
        return self._replace(laid=laid, times=times, last=last)

    def look_up(self, times: Tensor) -> Tensor:
        """The table's own for ``(N, T)`` times, and NaN for any that it does not have."""
        laid, stated = (x.expand(len(times), -1) for x in (self.laid, self.times))
        place = torch.searchsorted(laid.contiguous(), times.contiguous())
        place = place.clamp(max=laid.shape[1] - 1)
        return stated.gather(1, place).masked_fill(laid.gather(1, place) != times, torch.nan)


def as_written(times: Tensor) -> Tensor:
    """In float64 on the CPU, where float32's 0.1 becomes 0.1 again and not 0.10000000149."""
    if times.dtype != torch.float32:
        return torch.tensor(times.double().numpy(force=True))
    distinct, place = np.unique(times.numpy(force=True), return_inverse=True)
    return torch.from_numpy(distinct.astype(str).astype(float)[place.ravel()]).view(times.shape)


def difference(later: Tensor, earlier: Tensor) -> Tensor:
    """Of float64 times, without the rounding that keeps 24.1 - 24 from being 0.1."""
    size = torch.maximum(later.abs(), earlier.abs()).clamp(min=1e-6)
    scale = 10.0 ** (13 - size.log10().ceil()).clamp(min=0)
    return torch.where(earlier == 0, later, ((later - earlier) * scale).round() / scale)
