"""The visual predictive check: percentiles of the data beside those of simulated studies."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..infer.result import Fit
from ..model.study import Study, before_stop
from ..model.subjects import Data
from ..population.intervals import check_level
from .arguments import check_count
from .running import Fitted, running

if TYPE_CHECKING:
    from pandas import DataFrame

_AT_ONCE = 2**22
_FOR_TYPICAL = 41


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """What `predictive_check` returns.

    Attributes:
        table: One row for each ``channel``, bin of ``time`` and ``percentile``, with the data's
            ``observed`` value, and the ``low``, ``median`` and ``high`` of the simulated studies'.
        points: One row for each measurement: its ``channel``, ``subject``, ``time`` and ``value``,
            corrected if asked, and whether it lies ``inside`` its own predictive interval.
        level: Of all those intervals.
        corrected: Whether the values are prediction-corrected.
    """

    table: "DataFrame"
    points: "DataFrame"
    level: float
    corrected: bool

    @property
    def coverage(self) -> float:
        """The share of measurements inside their predictive interval, ideally ``level``."""
        return float(self.points["inside"].mean())

    def __repr__(self) -> str:
        return (
            f"PredictiveCheck({self.coverage:.0%} of {len(self.points)} measurements inside their "
            f"{self.level:.0%} predictive intervals)"
        )


def predictive_check(
    fit: Fit,
    data: Data,
    n: int = 200,
    *,
    corrected: bool = False,
    bins: int = 10,
    level: float = 0.9,
    seed: int | None = None,
) -> PredictiveCheck:
    """Simulate the study ``n`` times, with its gaps, censoring and dropout, and compare.

    Args:
        fit: A fit that has its model.
        data: Any subjects, fitted or held out, or a tuple of the model's arguments.
        n: The number of simulated studies.
        corrected: Scale each value by its bin's typical prediction over its own, which takes out
            differences of dose and covariates. A channel with negative predictions is shifted.
        bins: The most bins of time. They hold about equal numbers of measurements.
        level: Sets the outer percentiles, 5 and 95 for 0.9, and the width of each band.
        seed: Makes the result repeatable.
    """
    import pandas as pd

    check_count("n", n, 20)
    check_count("bins", bins, 1)
    check_level(level)
    with running(fit, data, seed) as fitted:
        study = fitted.study(getattr(fitted.fit.loss, "times", None))
        values_of, unsolved = _replicates(fitted, study, n)
        simulation, means = fitted.replicate(_FOR_TYPICAL if corrected else 1)
    if unsolved:
        warnings.warn(
            f"{unsolved} of {n * len(study)} simulated subjects could not be solved and "
            "are left out, so the bands may be too narrow. Narrow the priors or check the model.",
            stacklevel=2,
        )
    typical = means.masked_fill(simulation.failed[..., None, None], torch.nan).nanmedian(0).values
    levels, tables, points = [(1 - level) / 2, 0.5, (1 + level) / 2], [], []
    for channel, column in zip(*study.channels, strict=True):
        mask = study.mask[..., column]
        if not mask.any():
            continue
        times = _array(study.times.expand(study.mask.shape)[..., column][mask])
        values = values_of[column]
        parts = np.array_split(values[1:], 1 + values.size // _AT_ONCE, axis=1)
        low, high = np.concatenate([_quantiles(part, levels[::2], 0) for part in parts], 1)
        inside, member = (low <= values[0]) & (values[0] <= high), _bins(times, bins)
        if corrected:
            values = _corrected(values, _array(typical[..., column][mask]), member)
        subject = fitted.bound.subjects.ids[mask.nonzero()[:, 0].cpu().numpy()]
        fields = {
            "subject": subject,
            "time": times,
            "value": values[0].astype(float),
            "inside": inside,
        }
        points.append(pd.DataFrame({"channel": channel, **fields}).dropna(subset="value"))
        tables += [{"channel": channel, **row} for row in _bands(times, values, member, levels)]
    frame = pd.concat(points, ignore_index=True)
    return PredictiveCheck(pd.DataFrame(tables), frame, level, corrected)


def _replicates(fitted: Fitted, study: Study, n: int) -> tuple[list[np.ndarray], int]:
    """For each column, the data's values and then those of each replicate; and the failures."""
    observed = torch.where(study.measured, study.observed, torch.nan)[None]
    masks, unsolved, done = study.mask.unbind(-1), 0, 1
    rows = [
        observed[..., i][:, mask].cpu().numpy().repeat(n + 1, 0) for i, mask in enumerate(masks)
    ]
    while done <= n:
        count = min(n + 1 - done, max(1, _AT_ONCE // study.mask.numel()))
        simulation = fitted.replicate(count)[0]
        seen = before_stop(study.mask, simulation.last) & ~simulation.failed[..., None, None]
        simulated = torch.where(seen, simulation.censored(study), torch.nan)
        for column, mask in enumerate(masks):
            rows[column][done : done + count] = simulated[..., column][:, mask].cpu().numpy()
        unsolved, done = unsolved + simulation.failures, done + count
    return rows, unsolved


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().double().numpy()


def _quantiles(values: np.ndarray, levels: list[float], axis: int) -> np.ndarray:
    """Leaving out NaN. With these plotting positions an interval covers what it says."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a bin that nobody reached is NaN
        function = np.nanquantile if np.isnan(values).any() else np.quantile
        return function(values, levels, axis=axis, method="weibull")


def _bins(times: np.ndarray, most: int) -> np.ndarray:
    """The bin of each time. Equal times share one."""
    distinct, member, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(distinct) <= most:
        return member
    return ((counts.cumsum() - counts / 2) * most // len(times)).astype(int)[member]


def _corrected(values: np.ndarray, typical: np.ndarray, member: np.ndarray) -> np.ndarray:
    centre = np.empty_like(typical)
    for index in np.unique(member):
        centre[member == index] = np.nanmedian(typical[member == index])
    negligible = 1e-6 * np.nanmax(np.abs(typical))
    if np.nanmin(typical) < -negligible:
        return np.add(values, centre - typical, out=values)
    usable = np.minimum(typical, centre) > negligible
    factors = np.divide(centre, typical, out=np.ones_like(centre), where=usable)
    return np.multiply(values, factors, out=values)


def _bands(
    times: np.ndarray, values: np.ndarray, member: np.ndarray, levels: list[float]
) -> list[dict[str, Any]]:
    rows = []
    for index in np.unique(member):
        chosen = member == index
        for level, each in zip(levels, _quantiles(values[:, chosen], levels, 1), strict=True):
            band = dict(
                zip(("low", "median", "high"), _quantiles(each[1:], levels, 0), strict=True)
            )
            place = {"time": np.median(times[chosen]), "percentile": round(100 * level, 6)}
            rows.append({**place, "observed": each[0], **band})
    return rows
