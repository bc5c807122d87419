"""The posterior of the shared values and the population, with the subjects integrated out."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...infer.known import Row
from ...infer.levels.models import refuse_upper_level
from ...infer.refining.errors import Doubt
from ...infer.refining.hyperparameters import Hyperparameters
from ...infer.refining.newton import positive
from ...infer.refining.reporting import table
from ...infer.refining.rows import Rows
from ...infer.refining.spelling import Spelling
from ...infer.refining.stage import quietly
from ...infer.result import Fit
from ...likelihood.integral import Integral, settled
from ...likelihood.joint import Joint
from ...likelihood.marginal import Marginal
from ...likelihood.parameters import Parameters
from ...model.columns import columns
from ...model.decentring import eta_of
from ...model.subjects import Data
from ...model.survey import survey, with_hyperparameters
from ...population.intervals import check_level
from ...population.learned import Learned
from ...population.shapes import Form
from ...settings import SETTINGS
from ..arguments import check_count
from ..posteriors import for_arviz
from ..refitting import seeds
from ..running import Fitted
from .importance import importance_sample
from .summit import joint_with, on_its_study, respelled, summit

if TYPE_CHECKING:
    from pandas import DataFrame

_FITS, _POINTS, _HEAVY = 64, 256, 0.7
"""Draws that become fits; even draws behind a row of each; and the most that Pareto's k may be."""


@dataclass(frozen=True, eq=False, repr=False)
class SharedPosterior:
    """What `posterior` returns. `simulate`, `probability` and `attainment` take it as a fit.

    Attributes:
        draws: Equally weighted, along the first axis: each shared value by its name, and each
            other row of `Fit.estimates` by its key.
        effective: The effective number of the weighted draws that they were taken from.
        pareto_k: The shape of those weights' tail. Above 0.7, the draws are not reliable.
        converged: Whether both of those are good.
        fits: A `Fit` at each of the first 64 draws.
        notices: What was warned of.
    """

    draws: dict[Row, Tensor]
    effective: float
    pareto_k: float
    converged: bool
    fits: list[Fit]
    notices: list[str] = field(default_factory=list)

    def summary(self, level: float = 0.9) -> "DataFrame":
        """By site and statistic: the ``mean``, ``sd``, ``median``, ``low`` and ``high``."""
        import pandas as pd

        check_level(level)
        shared = columns({k: x for k, x in self.draws.items() if isinstance(k, str)}, most=None)
        each = {(label, "value"): x for label, x in shared.items()}
        each |= {k: x.numpy() for k, x in self.draws.items() if not isinstance(k, str)}
        levels = [0.5, (1 - level) / 2, (1 + level) / 2]
        return pd.DataFrame(
            [(x.mean(), x.std(), *np.quantile(x, levels)) for x in each.values()],
            pd.MultiIndex.from_tuples(list(each), names=["site", "statistic"]),
            ["mean", "sd", "median", "low", "high"],
        )

    def sample(
        self, n: int, *, covariates: Any = None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """New subjects, as `Fit.sample` gives them, with the doubt about their population."""
        check_count("n", n, 1)
        each = zip(self.fits, np.array_split(np.arange(n), _FITS), seeds(seed, _FITS), strict=False)
        parts = [
            x.sample(len(rows), covariates=_some(covariates, rows), seed=own)
            for x, rows, own in each
            if len(rows)
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def to_arviz(self) -> Any:
        """The draws as one chain, with ``("cl", "sd")`` named ``cl_sd``.

        They are resampled, so ArviZ's diagnostics say nothing of them: see ``effective``.
        """
        named = {k if isinstance(k, str) else "_".join(k): x[None] for k, x in self.draws.items()}
        return for_arviz({"posterior": named})

    def __repr__(self) -> str:
        count = len(next(iter(self.draws.values())))
        head = f"{count} draws, {self.effective:.0f} effective, Pareto k {self.pareto_k:.2f}"
        body = self.summary().to_string(float_format="{:.4g}".format)
        return "\n".join([f"Posterior: {head}", body, *self.notices])


def _some(covariates: Any, rows: np.ndarray) -> Any:
    """Those of these draws, which take the given values or subjects in turn."""
    if isinstance(covariates, dict):
        return {name: np.resize(x, rows[-1] + 1)[rows] for name, x in covariates.items()}
    return covariates and covariates[torch.from_numpy(rows % len(covariates))]


def posterior(
    fit: Fit, data: Data, *, draws: int = 1000, seed: int | None = None
) -> SharedPosterior:
    """The posterior of the shared values and the population, with the subjects integrated out.

    Shared sites have the model's priors. A subject's site that shared values place and spread, as
    ``Normal(mu, tau)`` and ``mu + tau * z`` are, follows the model as it is written. Any other has
    the fit's shape, with the hyperpriors of `baselines.hierarchical`.

    Args:
        fit: A fit that has its model and a likelihood. It gives the basin, and the rows that are
            fixed or have an earlier study as their prior.
        data: The subjects that were fitted, or a tuple of the model's arguments.
        draws: How many to return. Draws are weighed until as many are effective.
        seed: Makes the result repeatable.
    """
    check_count("draws", draws, _FITS)
    with on_its_study(fit, data, seed, "posterior") as fitted:
        fit, own_seed = fitted.fit, seeds(None, 1)[0]
        refuse_upper_level(fit.model, "posterior")
        learned, joint = _as_written(fitted)
        with quietly():
            top, refinement = summit(joint)
            if not len(top.marginal.at.vector):
                raise ValueError(
                    "The model has no shared value, and no population to be unsure of."
                )
            torch.manual_seed(own_seed)
            axes = np.linalg.inv(np.linalg.cholesky(positive(top.top.information))).T
            density = _Density(top.marginal)
            weighted = importance_sample(lambda z: density(axes @ z), len(axes), draws)
            chosen, order = np.unique(weighted.resampled(draws), return_inverse=True)
            points = [top.marginal.at.moved(axes @ z) for z in weighted.points[chosen]]
            rows = Rows.of(learned, joint, Hyperparameters(None, np.zeros((0, 0))))
            doubt = Doubt.of(top.marginal, top.top.information, top.marginal.at)
            by_row = {k: x[order] for k, x in _rows_at(points, rows, doubt).items()}
            each = [rows.learned_at(points[index], 2 * _POINTS) for index in order[:_FITS]]
    notices, tail = refinement.notices, weighted.pareto_k
    if not (
        converged := weighted.effective > draws / 4
        and (tail < _HEAVY or weighted.effective > len(weighted.weights) / 2)
    ):
        notices.say(
            "weights",
            f"The posterior's draws are not reliable: {weighted.effective:.0f} are effective, and "
            f"Pareto's k is {tail:.2f}. It is far from a Gaussian, as where a row is hardly "
            "identified. Give that row a prior or fix it, or use NUTS.",
        )
    blank = replace(fit, likelihood=None, estimated=[], guide=None, notices=[], marks={})
    fits = [replace(blank, learned=x, unrefined="it is a draw from a posterior") for x in each]
    return SharedPosterior(by_row, weighted.effective, tail, converged, fits, notices.release(2))


def _as_written(fitted: Fitted) -> tuple[Learned, Joint]:
    """With the sites that shared values stand for left to the model."""
    bound, learned = fitted.bound, fitted.fit.learned
    known = replace(fitted.fit.known, priors=True)
    joint = joint_with(fitted, learned, known, bayesian=True)
    with quietly():
        at = Parameters.fitted(joint)
        pins = Spelling.of(at).pins
    sites = [site for each in learned.populations for site in each.varying]
    pinned = np.split(pins.centre & pins.spread, np.cumsum([len(x.loc) for x in sites]))
    standard = {site.name for site, own in zip(sites, pinned, strict=False) if own.all()}
    names = [x for x in bound.plain.nodes if {x, eta_of(x)} & standard and x[:4] != "eta("]
    hanging = with_hyperparameters(
        survey(bound.model, bound.subjects.args, bound.kwargs, bound.plate)
    )
    if not (names := names + [name for name in hanging if name in learned.owned]):
        return learned, joint
    names += [
        k for k, role in learned.roles.items() if role == "population" and k not in learned.owned
    ]
    learned = respelled(fitted, names, (), Form(bool(at.family.form and at.family.form.correlated)))
    return learned, joint_with(fitted, learned, known, bayesian=True)


class _Density:
    """The log posterior a step away from its mode, to where each subject's nodes are carried."""

    def __init__(self, top: Marginal) -> None:
        at, finest = replace(top.at, barrier=0.0), top.parts[-1]
        for level in range(min(1, finest.level), finest.level + 1):
            self.base = Integral.of(at, top.patches, level, finest.thin)
            if (
                abs(self.base.counts @ self.base.terms - top.log_likelihood)
                < SETTINGS.likelihood_error / 2
            ):
                break
        self.least = SETTINGS.efficient * min(1.0, float(np.median(self.base.efficiency)))

    @np.errstate(all="ignore")
    def __call__(self, step: np.ndarray) -> float:
        at = self.base.at.moved(step)
        integral = self.base.moved(at, step, scored=False)
        if np.quantile(integral.efficiency, 0.1) < self.least:
            integral = Integral.of(integral.at, settled(integral, 3), integral.level, integral.thin)
        assert at.pull is not None
        value = integral.counts @ integral.terms - at.penalty()[0] - at.pull(at, gradient=False)[0]
        return float(value) if np.isfinite(value) else -np.inf


def _rows_at(points: list[Parameters], rows: Rows, doubt: Doubt) -> dict[Row, Tensor]:
    """The shared values, and each other row that the model leaves free."""
    shared = [rows.shared_at(at) for at in points]
    names = [name for name in shared[0] if rows.learned.roles.get(name) == "shared"]
    by_row: dict[Row, Tensor] = {k: torch.stack([x[k] for x in shared]).cpu() for k in names}
    free = table(rows, doubt, float(doubt.at.joint.weights.sum()), {})
    if (rows := rows.only(x[:2] for x in free if x.statistic != "value")).keys:
        offset = rows.exactly(doubt.at) - rows(doubt.at, _POINTS)
        values = rows.on_scale(np.array([rows(at, _POINTS) + offset for at in points]).T, back=True)
        by_row |= dict(zip(rows.keys, torch.from_numpy(values), strict=True))
    return by_row
