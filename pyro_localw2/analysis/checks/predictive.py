"""The visual predictive check: percentiles of the data beside those of simulated studies."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...data.clocks import doses_before, own_occasions, restarts
from ...infer.result import Fit
from ...model.dropout import informative_dropout
from ...model.outcomes import class_probabilities
from ...model.study import Intervals, Study, before_stop
from ...model.subjects import Data
from ...population.intervals import check_level
from ..arguments import check_count
from ..running import Fitted, running
from ..times import reported_times
from .grouping import bins_of, by_occasion, periods, strata
from .survival import survival_curves
from .typical import typical_predictions

if TYPE_CHECKING:
    from pandas import DataFrame

_AT_ONCE = 2**22
_MOST_INTERVALS = 8
_PLACE, _BAND = ["channel", "stratum", "period", "time"], ["observed", "low", "median", "high"]


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """What `predictive_check` returns.

    Attributes:
        table: One row for each ``channel``, ``stratum``, bin of ``time`` and ``percentile``, with
            the data's ``observed`` value, and the ``low``, ``median`` and ``high`` of the simulated
            studies'. Bins of one ``period`` follow the same dose or lie in the same occasion.
        points: One row for each measurement: its ``channel``, ``stratum``, ``subject``, ``time``
            and ``value``, corrected if asked, and whether it lies ``inside`` its own interval. Ties
            are broken at random. There is an ``occasion`` too, if the data have any.
        level: Of all those intervals.
        corrected: Whether the values are prediction-corrected.
        shares: As ``table``, for the share of values in each ``category``: beyond a limit, in a
            class of a binary or ordinal outcome, or still free of an event.
        after_dose: Whether times count from the last dose.
    """

    table: "DataFrame"
    points: "DataFrame"
    level: float
    corrected: bool
    shares: "DataFrame"
    after_dose: bool

    @property
    def coverage(self) -> float:
        """The share of measurements inside their predictive interval, ideally ``level``."""
        return float(self.points["inside"].mean())

    def __repr__(self) -> str:
        if self.points.empty:
            return f"PredictiveCheck({len(self.shares)} shares)"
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
    bins: int | Sequence[float] = 10,
    level: float = 0.9,
    seed: int | None = None,
    by: Any = None,
    after_dose: bool = False,
) -> PredictiveCheck:
    """Simulate the study ``n`` times, with its gaps, censoring and dropout, and compare.

    Args:
        fit: A fit that has its model.
        data: Any subjects, fitted or held out, or a tuple of the model's arguments.
        n: The number of simulated studies.
        corrected: Scale each value by its bin's typical prediction over its own, which takes out
            differences of dose and covariates. A channel with negative predictions is shifted.
        bins: The edges of the bins of time, or their greatest number. They then hold about equal
            numbers of measurements, and start afresh with each occasion or well-sampled dose.
        level: Sets the outer percentiles, 5 and 95 for 0.9, and the width of each band.
        seed: Makes the result repeatable.
        by: Strata: names of covariates, ``"occasion"``, or one label for each subject. A covariate
            with more than six values is split at its median. A clock that restarts gives each
            occasion a stratum.
        after_dose: Count time from the last dose.
    """
    import pandas as pd

    check_count("n", n, 20)
    if not np.ndim(bins):
        check_count("bins", bins, 1)
    check_level(level)
    levels, tables, shares, points = [(1 - level) / 2, 0.5, (1 + level) / 2], [], [], []
    with running(fit, data, seed) as fitted:
        study = fitted.as_fitted()
        labels, clock, table = strata(study, by), reported_times(study), study.data
        if after_dose and (table is None or table.doses is None):
            raise ValueError("after_dose=True needs doses, and these data have none.")
        if after_dose and table is not None:
            clock = doses_before(table)[1][..., None].expand_as(clock)
        values_of, unsolved = _replicates(fitted, study, n)
        typical = typical_predictions(fitted) if corrected else None
        chances = torch.rand(study.mask.shape).cpu().numpy()
        sites = [site for site in study.sites for _ in range(site.mask.shape[2])]
        for channel, column in zip(*study.channels, strict=True):
            if sites[column].is_event and sites[column].measured.any():
                for label, times, free in survival_curves(fitted, sites[column], labels[:, 0], n):
                    rows = zip(times, free.T, strict=True)
                    shares += [
                        (channel, label, 0, t, "no event", *_band(x, levels)) for t, x in rows
                    ]
    if study.last is None and informative_dropout(study.times, study.observed, study.mask):
        warnings.warn(
            "A subject's last value predicts that it stops being observed, and the model does not "
            "say why. So the data's later percentiles are of those who stayed, and the bands of "
            "everyone. State the rule, as in observe(..., until=), or model leaving as a Hazard.",
            stacklevel=2,
        )
    if unsolved:
        warnings.warn(
            f"{unsolved} of {n * len(study)} simulated subjects could not be solved and "
            "are left out, so the bands may be too narrow. Narrow the priors or check the model.",
            stacklevel=2,
        )
    occasions, intervals = None if table is None else own_occasions(table), study.intervals
    if occasions is not None and restarts(table) and not after_dose:
        labels = by_occasion(study, by, labels)
    for channel, column in zip(*study.channels, strict=True):
        mask = study.mask[..., column].cpu().numpy()
        if not mask.any():
            continue
        times, values, stratum = _array(clock[..., column])[mask], values_of[column], labels[mask]
        limits = [_array(x[..., column])[mask] for x in study.limits or ()]
        probs = class_probabilities(sites[column].base)
        categories = dict(_categories(values, limits, 0 if probs is None else probs.shape[-1]))
        if column in intervals:
            categories = dict(_intervals(values, intervals[column]))
        period = periods(study, column, bins if isinstance(bins, int) else 0)[mask]
        if after_dose or np.ndim(bins):
            period = np.zeros_like(period)
        ties = (values == values[0]).sum(0) * chances[..., column][mask]
        rank = (values < values[0]).sum(0) + ties
        inside = abs(rank / np.isfinite(values).sum(0).clip(1) - 0.5) <= level / 2
        member = np.zeros(len(times), int)
        for within in (stratum == label for label in np.unique(stratum)):
            member[within] = member.max() + 1 + bins_of(times[within], period[within], bins)
        if typical is not None and probs is None:
            values = _corrected(values, _array(typical[..., column])[mask], member)
        for within in (member == index for index in np.unique(member)):
            place = channel, stratum[within][0], period[within][0], np.median(times[within])
            counted = np.isfinite(values[:, within]).sum(1)
            for name, flags in categories.items():
                share = flags[:, within].sum(1) / np.where(counted, counted, np.nan)
                shares.append((*place, name, *_band(share, levels)))
            if probs is None:
                percentiles = zip(levels, _quantiles(values[:, within], levels, 1), strict=True)
                tables += [(*place, round(100 * p, 6), *_band(x, levels)) for p, x in percentiles]
        if probs is None:
            subjects = fitted.bound.subjects.ids[mask.nonzero()[0]]
            fields = np.full(len(times), channel), stratum, subjects, times, values[0], inside
            points.append(fields if occasions is None else (*fields, occasions[mask]))
    names = ["channel", "stratum", "subject", "time", "value", "inside"]
    names += [] if occasions is None else ["occasion"]
    columns = dict(zip(names, map(np.concatenate, zip(*points, strict=True)), strict=False))
    frame = pd.DataFrame(columns, columns=names).astype({"value": float})
    return PredictiveCheck(
        pd.DataFrame(tables, columns=[*_PLACE, "percentile", *_BAND]),
        frame.dropna(subset="value").reset_index(drop=True),
        level,
        corrected,
        pd.DataFrame(shares, columns=[*_PLACE, "category", *_BAND]),
        after_dose,
    )


def _categories(
    values: np.ndarray, limits: list[np.ndarray], classes: int
) -> Iterator[tuple[str, np.ndarray]]:
    for grade in [1] if classes == 2 else range(classes):
        yield f"class {grade}", values == grade
    for name, sign, limit in zip(("below", "above"), (1, -1), limits, strict=False):
        if np.isfinite(limit).any():
            yield f"{name} the limit", sign * values <= sign * limit


def _intervals(values: np.ndarray, intervals: Intervals) -> Iterator[tuple[str, np.ndarray]]:
    for low, high, stored in zip(*(x[:_MOST_INTERVALS].tolist() for x in intervals), strict=True):
        side = "below the limit" if low == -np.inf else "above the limit" * (high == np.inf)
        yield side or f"between {low:g} and {high:g}", values == stored


def _replicates(fitted: Fitted, study: Study, n: int) -> tuple[list[np.ndarray], int]:
    """For each column, the data's values and then those of each replicate; and the failures."""
    observed = torch.where(study.measured, study.censored(study.observed), torch.nan)[None]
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


def _corrected(values: np.ndarray, typical: np.ndarray, member: np.ndarray) -> np.ndarray:
    centre = np.empty_like(typical)
    for index in np.unique(member):
        centre[member == index] = np.nanmedian(typical[member == index])
    if np.nanmin(typical) < -1e-6 * np.nanmax(np.abs(typical)):
        return np.add(values, centre - typical, out=values)
    usable = np.minimum(typical, centre) > 1e-6 * np.maximum(typical, centre)
    factors = np.divide(centre, typical, out=np.ones_like(centre), where=usable)
    return np.multiply(values, factors, out=values)


def _band(statistics: np.ndarray, levels: list[float]) -> list[float]:
    """The data's statistic, which is the first, and the quantiles of the simulated studies'."""
    return [statistics[0], *_quantiles(statistics[1:], levels, 0)]
