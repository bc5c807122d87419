"""Predictions and residuals for each measurement.

CWRES is that of Hooker et al., Pharm. Res. 24 (2007) 2187, and NPDE that of Brendel et al.,
Pharm. Res. 23 (2006) 2036.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import LogNormal, Normal

from ..._process import default_device
from ...data.clocks import doses_before, own_occasions
from ...infer.result import Fit
from ...likelihood.applicability import OutOfReach
from ...likelihood.modes import Patches, around, flipped, search
from ...likelihood.parameters import Parameters
from ...likelihood.posterior import around_modes
from ...likelihood.terms import WHILE_SEARCHING, unsupported
from ...model.observations import Observation
from ...model.run import Run, Values
from ...model.study import Study, join
from ...model.subjects import Data
from ...settings import SETTINGS
from ..arguments import check_count
from ..running import Fitted, running
from ..times import reported_times
from .decorrelating import BLOCK, FACTORS, in_turn, whitened

if TYPE_CHECKING:
    from pandas import DataFrame

_AT_ONCE, _TRIES = 2**23, 100
_COLUMNS = ("dv", "pred", "ipred", "iwres", "cwres", "npde")


def residuals(fit: Fit, data: Data, *, n: int = 1000, seed: int | None = 0) -> "DataFrame":
    """A table with a row for each measurement, by subject and then by time and channel.

    Beside the table's own ``id``, ``time`` and any ``occasion``, and ``channel``, ``dv`` and
    ``censored``, it has:

    - ``tad``, the time after the last dose, if there are doses;
    - ``pred``, the prediction for the typical subject with this design and these covariates;
    - ``ipred``, that at the subject's own most probable values;
    - ``iwres``, the distance from ``ipred`` in SDs of the noise;
    - ``cwres``, the population's decorrelated residual, in the model linearised at those values;
    - ``npde``, the Normal score of the decorrelated value among ``n`` simulations.

    Under the true model the last two are standard Normal. A censored value's residuals are those
    of a draw beyond its limit or in its interval, given the subject's data. An event has only its
    martingale residual, as ``iwres``. The noise's shrinkage is ``1 - iwres.std()``.

    Args:
        fit: A fit that has its model.
        data: Any subjects, fitted or held out, or a tuple of the model's arguments.
        n: The number of simulations. It is raised to twice those decorrelated at once.
        seed: Of the simulations.
    """
    import pandas as pd

    check_count("n", n, 100)
    with running(fit, data, seed) as fitted:
        study = fitted.as_fitted()
        seen = study.measured.cpu()
        n = max(n, 2 * min(int(seen.any(0).sum()), 2 * BLOCK + FACTORS))
        try:
            # A mistyped value should stand out, and not pull its subject along.
            joint = replace(fitted.joint(), broad=WHILE_SEARCHING)
            with default_device("cpu"):
                at = Parameters.fitted(joint)
        except OutOfReach as error:
            warnings.warn(f"There is no ipred, iwres or cwres, because {error}.", stacklevel=2)
            at = None
        chunks = torch.arange(len(study)).split(max(1, _AT_ONCE // n // seen[0].numel()))
        parts = [_columns(fitted.on(x), at, study, x, n) for x in chunks]
    channels, order = study.channels
    kept = seen[..., order]
    rows, places, columns = kept.nonzero().T.numpy()
    table = {
        "id": fitted.bound.subjects.ids[rows],
        "time": reported_times(study)[..., order][kept].numpy(),
        "channel": [channels[column] for column in columns],
    }
    if study.data is not None and (occasions := own_occasions(study.data)) is not None:
        table["occasion"] = occasions[rows, places]
    if study.data is not None and study.data.doses is not None:
        table["tad"] = doses_before(study.data)[1].numpy()[rows, places]
    for name in (*_COLUMNS, "censored"):
        table[name] = torch.cat([part[name] for part in parts])[..., order][kept].numpy()
    return pd.DataFrame(table)


def _columns(fitted: Fitted, at: Parameters | None, study: Study, rows: Tensor, n: int) -> Values:
    """Each is ``(rows, T, D)``."""

    def of_sites(read: Callable[[Observation], Tensor]) -> Tensor:
        return join([read(x).expand(x.measured.shape) for x in study.sites])[rows].cpu()

    dv, seen = of_sites(lambda x: x.recorded).double(), study.measured[rows].cpu()
    logs = of_sites(lambda x: torch.tensor(isinstance(x.base, LogNormal))).bool()
    compared = seen & ~of_sites(lambda x: torch.tensor(x.is_event)).bool()
    limits = [x[rows].cpu() for x in study.limits or ()] or [dv - 1, dv + 1]
    side = ((dv <= limits[0]).double() - (dv >= limits[1]).double()) * seen
    simulation, means = fitted.replicate(n)
    simulated = simulation.values.masked_fill(simulation.failed[..., None, None], torch.nan)
    columns, value = dict.fromkeys(_COLUMNS, torch.full_like(dv, torch.nan)), dv
    if at is None:
        columns["pred"] = means.nanmedian(0).values.cpu().double()
        simulated = fitted.study().censored(simulated)  # and the ties are broken at random
    else:
        possible = seen & ~of_sites(unsupported).bool()
        with default_device("cpu"):
            modes = search(at, rows.numpy(), *SETTINGS.search).best(at.joint.classes)
        if side.any():
            value = _beyond_limits(fitted, at, rows, (dv, study.far[rows].cpu()), side, logs)
        with default_device("cpu"):
            moved = torch.where(logs, (value / dv).log(), value - dv).nan_to_num(0, 0, 0)
            columns |= _linearised(at, modes, moved, compared & possible, of_sites(_sd_per_scale))
        for name in ("pred", "ipred"):
            columns[name] = torch.where(logs, dv * columns[name].exp(), dv + columns[name])
        columns = {name: x.masked_fill(~possible, torch.nan) for name, x in columns.items()}
    both = torch.cat([value[None], simulated.cpu().double()])
    both = torch.where(logs & (value > 0), both.log(), both)
    return columns | {"dv": dv, "npde": _normal_scores(both, compared), "censored": side != 0}


def _beyond_limits(
    fitted: Fitted,
    at: Parameters,
    rows: Tensor,
    ends: tuple[Tensor, Tensor],
    side: Tensor,
    logs: Tensor,
) -> Tensor:
    """The values, with each censored one drawn given its subject's data. That completes them."""
    with default_device("cpu"):
        drawn = around_modes(at, rows.numpy(), 32).values
    run = fitted.bound.run(fitted.shared, {name: x[0] for name, x in drawn.items()})
    gap, scale = (join([x.gaps()[i] for x in run.sites])[0].cpu().double() for i in (0, 1))
    dv, far = ends
    room = torch.where(logs, (far / dv).log(), far - dv).abs().nan_to_num(torch.inf, torch.inf)
    low, high = (torch.special.ndtr((x - side * gap) / scale) for x in (-room, 0))
    share = low.lerp(high, torch.rand_like(gap)).clamp(min=1e-300)
    move = side * (side * gap + scale * torch.special.ndtri(share)).clamp(-room, 0 * side)
    value = torch.where(side == 0, dv, torch.where(logs, dv * move.exp(), dv + move))
    if run.stochastic or all(isinstance(x.base, Normal | LogNormal) for x in run.sites):
        return value
    # Other noise is drawn until it falls there. Where it hardly ever does, the Normal stands in.
    repeated = {name: x[:1].expand(_TRIES, *x.shape[1:]) for name, x in drawn.items()}
    tries = fitted.map(Run.outcomes, _TRIES, repeated)["values"].cpu().double()
    within = (side * (tries - dv) <= 0) & ~(side * (tries - far) < 0) & (side != 0)
    return torch.where(within.any(0), tries.gather(0, within.byte().argmax(0, True))[0], value)


def _sd_per_scale(site: Observation) -> Tensor:
    """Of noise such as Student's, whose ``scale`` is not its SD; 1 if it has no SD.

    It is NaN for an event, whose martingale residual is not scaled.
    """
    if site.is_event:
        return torch.full_like(site.measured, torch.nan, dtype=torch.float32)
    noise: Any = site.base
    if hasattr(noise, "loc") and not isinstance(noise, Normal | LogNormal):
        with suppress(NotImplementedError, AttributeError):
            return site.tidy(noise.stddev / noise.scale)[0].nan_to_num(1, 1)
    return torch.ones_like(site.measured, dtype=torch.float32)


def _linearised(
    at: Parameters, modes: Patches, moved: Tensor, compared: Tensor, widening: Tensor
) -> Values:
    """The residuals, and the predictions less the values, which have ``moved`` if censored.

    With the slopes ``J`` of the prediction ``f`` at the mode ``η``, and the noise's variance ``Σ``,
    ``cwres = (J Ω J' + Σ)^(-1/2) (y - f(η) + J η)``. ``widening`` is the noise's SD over its scale.
    """

    def read(points: np.ndarray) -> list[Tensor]:
        columns = at.joint.read(modes.unit, points, at.shared, described=True)
        arrays = (columns[name][..., : moved.shape[2]] for name in ("gap", "scale"))
        return [torch.from_numpy(x).flatten(2) for x in arrays]

    size, seen = modes.mean.shape[1], compared.flatten(1)
    moves, prior = SETTINGS.difference * flipped(modes.root), at.gaussians(modes.unit).merged()
    gap, scales = read(around(modes.mean, moves))
    eta = torch.from_numpy(modes.mean)[:, None] - prior.mean
    differences = gap[:, 1 : 1 + size] - gap[:, 1 + size :]
    slopes = torch.from_numpy(np.linalg.inv(2 * moves)) @ differences
    slopes = slopes.nan_to_num(0, 0, 0) * seen[:, None]
    ipred, sd = gap[:, 0], scales[:, 0] * widening.flatten(1)
    pred = read(modes.mean[:, None] - eta.numpy())[0][:, 0]
    residual = moved.flatten(1) - ipred
    iwres = residual / sd.where(~widening.flatten(1).isnan(), 1.0)
    variance = torch.where(seen, sd.square(), 1.0).nan_to_num(1, 1)
    marginal = torch.where(seen, residual + (eta @ slopes)[:, 0], 0.0)
    cwres = whitened(variance, slopes.mT @ prior.root[:, 0], marginal).masked_fill(~seen, torch.nan)
    columns = {"pred": pred, "ipred": ipred, "iwres": iwres, "cwres": cwres}
    return {name: x.reshape(moved.shape) for name, x in columns.items()}


def _normal_scores(values: Tensor, seen: Tensor) -> Tensor:
    """The rank of ``values[0]`` among all. It is decorrelated with them, so the rank is uniform."""
    flat, seen = values.flatten(2).permute(1, 2, 0), seen.flatten(1)
    if not (used := seen.any(0)).any():
        return torch.full_like(values[0], torch.nan)
    flat = flat[:, used].masked_fill(~seen[:, used, None], 0.0)
    solved = flat.isfinite().all(1, keepdim=True)
    count = solved.sum(2, keepdim=True)
    flat = flat.masked_fill(~solved, 0.0)
    flat = (flat - flat.sum(2, keepdim=True) / count) * solved
    # A little noise breaks the ties of counts and classes, and of values that never vary.
    flat = flat / flat.std(2, keepdim=True).clamp(min=1e-300) + 1e-4 * torch.randn_like(flat)
    white = in_turn(flat)
    below = ((white < white[..., :1]) & solved).sum(2)
    scores = torch.full(seen.shape, torch.nan, dtype=flat.dtype)
    scores[:, used] = torch.special.ndtri((below + 0.5) / count[..., 0]).to(scores)
    return scores.masked_fill(~seen, torch.nan).view(values.shape[1:])
