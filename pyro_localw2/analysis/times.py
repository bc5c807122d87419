"""The times that every result shows."""

import torch
from torch import Tensor

from ..data import Trajectories
from ..data.clocks import own_times
from ..data.stated import as_written
from ..model.study import Study, join


def reported_times(study: Study) -> Tensor:
    """``(N, T, D)`` in float64 on the CPU, as the user or the table gave them."""
    known = [own_times(x.data)[..., None].expand(x.mask.shape) for x in study.sites if x.data]
    if len(known) == len(study.sites):
        return join(known)
    single = study.times.float()
    times = single if torch.equal(single.double(), study.times) else study.times
    return as_written(times).expand(study.mask.shape)


def at_times(data: Trajectories, times: Tensor) -> Trajectories:
    """The design at other times, without the measurements and their limits."""
    return data.replace(times=times, values=None, lower=None, upper=None)
