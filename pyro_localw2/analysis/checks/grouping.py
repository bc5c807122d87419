"""Which measurements a predictive check pools: by stratum, by dosing period and by time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...data import Trajectories
from ...data.clocks import doses_before, own_occasions
from ...data.stated import as_written
from ...model.study import Study

_FEWEST = 10
"""Measurements in a dosing period that is to have bins of its own."""
_MOST_LEVELS = 6


def strata(study: Study, by: Any) -> np.ndarray:
    """``(N, T)`` labels, from the names of covariates or from one label for each subject."""
    data, shape = study.data, study.mask.shape[:2]
    names = [] if by is None else [by] if isinstance(by, str) else list(by)
    if len(names) == len(study) and not (data and all(x in data.covariates for x in names)):
        return np.broadcast_to(np.asarray(by).astype(str)[:, None], shape)
    labels = np.full(shape, "all" * (not names), dtype=object)
    for index, name in enumerate(names):
        labels = labels + ", " * bool(index) + _levels(data, name).astype(object)
    return labels


def by_occasion(study: Study, by: Any, labels: np.ndarray) -> np.ndarray:
    """The strata, with each occasion apart."""
    occasions = _levels(study.data, "occasion").astype(object)
    if by is None:
        return occasions
    named = all(x in y for x, y in zip(occasions.flat, labels.flat, strict=True))
    return labels if named else labels.astype(object) + ", " + occasions


def _levels(data: Trajectories | None, name: Any) -> np.ndarray:
    known = [] if data is None else [*data.covariates, *data.varying]
    if data is not None and data.occasions is not None and name in ("occasion", data.occasion):
        labels = np.asarray(own_occasions(data))
        return np.char.mod("occasion %g" if labels.dtype.kind in "iuf" else "occasion %s", labels)
    if data is None or name not in known:
        raise ValueError(
            f"by names {name!r}, but the covariates are {known}. Name some of those, or give one "
            "label for each subject."
        )
    covariate = data.varying[name].at(data.times) if name in data.varying else data.covariates[name]
    values = covariate.cpu().numpy() if name in data.varying else covariate.cpu().numpy()[:, None]
    if name in data.levels:
        return np.array([f"{name} {label}" for label in data.levels[name]])[values]
    if len(np.unique(values)) <= _MOST_LEVELS:
        return np.char.add(f"{name} ", np.char.mod("%g", values))
    middle = np.median(values)
    return np.where(values <= middle, f"{name} ≤ {middle:g}", f"{name} > {middle:g}")


def periods(study: Study, column: int, most: int) -> np.ndarray:
    """``(N, T)``: the dose that each time follows, if few are followed, or else its occasion."""
    data, seen = study.data, study.mask[..., column]
    period = torch.zeros_like(seen, dtype=torch.long)
    if data is not None and data.occasions is not None:
        period = period + data.occasions.at(data.times).long()
    if data is not None and data.doses is not None:
        doses = doses_before(data)[0].clamp(min=1).to(seen.device)
        counts = doses[seen].unique(return_counts=True)[1]
        if len(counts) <= most and counts.min() >= min(_FEWEST, len(data)):
            period = period * (1 + doses.max()) + doses
    return period.cpu().numpy()


def bins_of(times: np.ndarray, period: np.ndarray, bins: int | Sequence[float]) -> np.ndarray:
    """The bin of each time. Equal times share one, and two periods never do."""
    span = np.ptp(times)
    times = _rounded(times, span)
    if np.ndim(bins):
        given = bins if isinstance(bins, torch.Tensor) else torch.tensor(np.asarray(bins))
        edges = _rounded(as_written(given).numpy(), span)
        if len(edges) < 2 or not (np.diff(edges) > 0).all():
            raise ValueError(f"bins={bins!r} must be a number, or at least two increasing edges.")
        if times.min() < edges[0] or times.max() > edges[-1]:
            raise ValueError(
                f"The edges of bins run from {edges[0]:g} to {edges[-1]:g}, but the times from "
                f"{times.min():g} to {times.max():g}. Widen them, so that no value is left out."
            )
        return np.digitize(times, edges[1:-1])
    member, most = np.zeros(len(times), dtype=int), int(np.asarray(bins))
    for index, within in enumerate(period == number for number in np.unique(period)):
        distinct, place, counts = np.unique(times[within], return_inverse=True, return_counts=True)
        room = most if within.all() else max(1, min(most, within.sum() // _FEWEST))
        if len(distinct) > room:
            place = ((counts.cumsum() - counts / 2) * room // within.sum()).astype(int)[place]
        member[within] = index * most + place
    return member


def _rounded(times: np.ndarray, span: float) -> np.ndarray:
    """To six digits, so that times which differ by their arithmetic alone are equal."""
    size = np.minimum(np.abs(times), span or np.inf).clip(1e-30, 1e30)
    unit = 10.0 ** (np.floor(np.log10(size * 1.01)) - 5)
    return np.round(times / unit) * unit
