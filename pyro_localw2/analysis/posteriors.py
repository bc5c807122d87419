"""Each subject's own parameters, given its measurements and the fitted population."""

import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from pyro.poutine import Trace
from torch import Tensor

from ..infer.columns import columns
from ..infer.result import Fit
from ..infer.study import Study
from ..infer.subjects import Data
from .arguments import check_count, listed
from .reading import channels_of, failures, moment, observations
from .running import Runner, Values, own_values, running
from .sampling import Sampled, posterior

if TYPE_CHECKING:
    from pandas import DataFrame

_MEAN = " mean"
_TOO_FEW = 10


@dataclass(frozen=True, eq=False, repr=False)
class Individuals:
    """What `individuals` returns.

    Attributes:
        ids: ``(N,)`` labels of the subjects.
        draws: Each per-subject site, ``(draws, N, ...)``, equally weighted.
        predictions: ``(N, T, D)`` posterior means of the measurements, without noise.
        channels: The names along the last axis of ``predictions``.
        log_likelihood: ``(N,)`` log densities of the subjects' data under the population.
        shrinkage: For each site, ``1 - SD(posterior means) / SD(population)``, of the logarithm
            where it is positive. Near 1, a subject's data say nothing of its own value.
        effective: ``(N,)`` effective sample sizes; where ``tempered``, the distinct particles.
        tempered: ``(N,)``, true where importance sampling gave way to sequential Monte Carlo.
    """

    ids: np.ndarray
    draws: dict[str, Tensor]
    predictions: Tensor
    channels: tuple[str, ...]
    log_likelihood: Tensor
    shrinkage: dict[str, float]
    effective: Tensor
    tempered: Tensor
    _fit: Fit = field(repr=False)
    _study: Study = field(repr=False)

    def summary(self) -> "DataFrame":
        """One row for each subject: each site's median, 5% and 95%, and the log-likelihood."""
        import pandas as pd

        table: dict[str, np.ndarray] = {}
        shown = {name: x for name, x in self.draws.items() if name in self._fit._roles}
        for label, draws in columns(shown, 2).items():
            names = label, f"{label} 5%", f"{label} 95%"
            table |= dict(zip(names, np.quantile(draws, [0.5, 0.05, 0.95], axis=0), strict=True))
        table["log_likelihood"] = self.log_likelihood.cpu().numpy()
        return pd.DataFrame(table, index=pd.Index(self.ids, name="subject"))

    def predict(self, design: Data) -> Tensor:
        """``(draws, N, T, D)`` predictions for the same subjects at other times or doses.

        They have no measurement noise, and are NaN where a draw could not be solved.
        """
        with running(self._fit, design, None, design=True) as runner:
            if runner.subjects.count != len(self.ids):
                raise ValueError(
                    f"The design has {runner.subjects.count} subjects, but these are "
                    f"{len(self.ids)}. Start from the study, as in data.replace(times=..., "
                    "values=None)."
                )
            _, order = channels_of(Study(observations(runner.probe(), runner.plate)))
            return _predicted(runner, runner.everyone, self.draws)[_MEAN][..., order]

    def __repr__(self) -> str:
        shrinkage = ", ".join(f"{name} {value:.0%}" for name, value in self.shrinkage.items())
        return (
            f"Individuals({len(self.ids)} subjects, log-likelihood "
            f"{float(self.log_likelihood.sum()):.1f}, shrinkage: {shrinkage})"
        )


def individuals(fit: Fit, data: Data, *, draws: int = 256, seed: int | None = None) -> Individuals:
    """Each subject's posterior, with the fitted population as its prior.

    Draws from the population are weighted by the model's likelihood. Where too few keep any
    weight, tempered sequential Monte Carlo takes over, under a Gaussian mixture fitted to the
    population. Shared values stay at their estimates. The subjects need not be the fitted ones.

    Args:
        fit: A fit that has its model.
        data: The subjects, or a tuple of the model's arguments.
        draws: How many draws to return for each subject. The cost grows in proportion.
        seed: Makes the result repeatable.
    """
    check_count("draws", draws, 32)
    with running(fit, data, seed) as runner:
        found = checked_posterior(runner, draws)
        study = Study(observations(runner.probe(), runner.plate))
        channels, order = channels_of(study)
        values = {name: value.transpose(0, 1) for name, value in found.values.items()}
        means, parts = [], []
        for rows in runner.everyone.split(max(1, 8 * runner.rows_per_run // draws)):
            parts.append(_predicted(runner, rows, {k: x[:, rows] for k, x in values.items()}))
            means.append(parts[-1].pop(_MEAN).nanmean(0)[..., order])
        values = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
        return Individuals(
            ids=runner.subjects.ids,
            draws=values,
            predictions=torch.cat(means),
            channels=channels,
            log_likelihood=found.log_likelihood,
            shrinkage=_shrinkage(runner, values, found.effective),
            effective=found.effective,
            tempered=found.tempered,
            _fit=fit,
            _study=study,
        )


def checked_posterior(runner: Runner, draws: int) -> Sampled:
    """The posteriors, with a warning that names the subjects for which they cannot be trusted."""
    found, ids = posterior(runner, draws), runner.subjects.ids
    impossible = found.log_likelihood.isinf().cpu().numpy()
    if impossible.all():
        raise ValueError(
            "No draw from the population gives any subject's data a positive likelihood. A model "
            "without noise, such as a Delta, has none: observe through a Normal with a small scale."
        )
    if impossible.any():
        warnings.warn(
            f"No draw from the population can produce the data of subject(s) "
            f"{listed(ids[impossible])}, so their draws are only the population's. Look for a "
            "value outside the noise's support, or for a design that the solver fails on.",
            stacklevel=3,
        )
    poor = (found.effective.cpu().numpy() < _TOO_FEW) & ~impossible
    random = found.tempered.any() and any(x.stochastic for x in vars(runner.probe())["solutions"])
    if poor.any() or random:
        which = ids[poor | (found.tempered.cpu().numpy() & bool(random))]
        cause = "the dynamics are random" if random else f"they rest on under {_TOO_FEW} draws"
        warnings.warn(
            f"The posteriors of subject(s) {listed(which)} are rough, and their log-likelihoods "
            f"may be too low: {cause}. Raise draws={draws} to see if they change.",
            stacklevel=3,
        )
    return found


def _predicted(runner: Runner, rows: Tensor, draws: Values) -> Values:
    """The sites and the mean measurements, ``(draws, len(rows), ...)``, at these draws."""

    def read(trace: Trace, plate: str) -> Values:
        mean = moment(trace, plate, "mean")
        failed = failures(trace, plate)[:, None, None]
        return own_values(trace, plate) | {_MEAN: mean.masked_fill(failed, torch.nan)}

    count = len(next(iter(draws.values()))) if draws else 1
    found = runner.map(read, rows.repeat(count), {k: x.flatten(0, 1) for k, x in draws.items()})
    return {name: value.unflatten(0, (count, len(rows))) for name, value in found.items()}


def _shrinkage(runner: Runner, draws: Values, effective: Tensor) -> dict[str, float]:
    rows = runner.everyone[:1024]
    count = max(64, 8192 // len(rows))
    prior = runner.map(own_values, rows.repeat(count))
    prior = {k: x.unflatten(0, (count, -1)) for k, x in prior.items() if k in runner.fit._roles}
    after, shrinkage = columns({name: draws[name][:, rows] for name in prior}, 2), {}
    for label, before in columns(prior, 2).items():
        own = after[label]
        if min(before.min(), own.min()) > 0:
            before, own = np.log(before), np.log(own)
        # Each subject is measured from its own prior, which covariates may have moved. The
        # sampling noise of both means would pass for information, and is taken out.
        spread = before.var(0, ddof=1).mean()
        noise = own.var(0) / effective[rows].clamp(1, len(own)).cpu().numpy()
        moved = (own.mean(0) - before.mean(0)).var() - noise.mean() - spread / count
        usable = spread > 0 and len(rows) > 1
        shrinkage[label] = float(1 - np.sqrt(max(moved, 0) / spread)) if usable else np.nan
    return shrinkage
