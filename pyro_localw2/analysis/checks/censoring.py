"""Record a simulation as the data were recorded, where values are only known to lie in intervals.

Which rows have an interval depends on their values, so a row's own limits say nothing of how
another value would have been recorded. A channel's intervals therefore hold for all its rows.
"""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.study import Study, join


class Intervals(NamedTuple):
    """``(K,)`` each. They are in order and do not overlap. A value in one is ``stored`` as that."""

    low: Tensor
    high: Tensor
    stored: Tensor

    def place(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each value lies in an interval, and in which."""
        index = torch.searchsorted(self.high, values.contiguous()).clamp(max=len(self.high) - 1)
        low, high = self.low[index], self.high[index]
        return ((low < values) & (values <= high)) | (values == self.stored[index]), index


def intervals_of(study: Study) -> dict[int, Intervals]:
    """For each column that has a censored value with two ends."""
    ends = [getattr(getattr(site.fn, "record", None), "limit", None) for site in study.sites]
    if study.limits is None or all(x is None for x in ends):
        return {}
    pairs = zip(study.sites, ends, strict=True)
    far = join([torch.nan * x.recorded if end is None else end for x, end in pairs], torch.nan)
    found = {}
    for column in (~far.isnan()).any(1).any(0).nonzero()[:, 0].tolist():
        fields = study.observed, far.to(study.observed), *study.limits
        value, end, lower, upper = (x[..., column][study.measured[..., column]] for x in fields)
        below, above = value <= lower, value >= upper
        low = torch.where(below, end.nan_to_num(-inf), value)[below | above]
        high = torch.where(above, end.nan_to_num(inf), value)[below | above]
        low, order = low.sort()
        high = high[order].cummax(0).values
        apart = low[1:] >= high[:-1]
        low = low[torch.nn.functional.pad(apart, (1, 0), value=True)]
        high = high[torch.nn.functional.pad(apart, (0, 1), value=True)]
        stored = torch.where(high.isfinite(), high, low.nan_to_num(neginf=0))
        exact = value[~below & ~above]
        if not (exact <= low[0]).any():  # as with a LIMIT of 0 under a limit of quantification
            low[0] = -inf
        found[column] = Intervals(low, high, stored)
    return found


def censored(study: Study, values: Tensor) -> Tensor:
    """``(..., N, T, D)`` values as they would be stored: at a limit, or at an interval's end."""
    if study.limits is None:
        return values
    stored = values.clamp(*study.limits)
    for column, intervals in intervals_of(study).items():
        inside, index = intervals.place(values[..., column])
        stored[..., column] = torch.where(inside, intervals.stored[index], values[..., column])
    return stored
