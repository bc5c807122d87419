"""Each subject's own parameters, given its measurements and the fitted population."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._process import default_device
from ..infer.notices import listed
from ..infer.result import Fit
from ..likelihood.applicability import OutOfReach
from ..likelihood.parameters import Parameters
from ..likelihood.posterior import PROPOSALS, Sampled, around_modes, from_population, joined
from ..model.columns import columns
from ..model.run import Run, Values
from ..model.study import Study
from ..model.subjects import Data, matching_rows
from .arguments import check_count
from .running import Fitted, running, subjects_of

if TYPE_CHECKING:
    from pandas import DataFrame

_MEAN = " mean"
_TOO_FEW = 10
_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False, repr=False)
class Individuals:
    """What `individuals` returns.

    Attributes:
        ids: ``(N,)`` labels of the subjects.
        draws: Each per-subject site, ``(draws, N, ...)``, equally weighted.
        modes: Each site's most probable value, ``(N, ...)``. It is the mode on the unconstrained
            scale, as NONMEM's ETA is, in the site's units; with no likelihood, the median.
        predictions: ``(N, T, D)`` posterior means of the measurements, without noise.
        channels: The names along the last axis of ``predictions``.
        log_likelihood: ``(N,)`` log densities of the subjects' data under the population.
        shrinkage: For each site, ``1 - SD(posterior means) / SD(population)``, of the logarithm
            where it is positive. Near 1, a subject's data say nothing of its own value.
        effective: ``(N,)`` effective sample sizes.
        tempered: ``(N,)``, true where the data are too sharp for draws from the population alone.
    """

    ids: np.ndarray
    draws: dict[str, Tensor]
    modes: dict[str, Tensor]
    predictions: Tensor
    channels: tuple[str, ...]
    log_likelihood: Tensor
    shrinkage: dict[str, float]
    effective: Tensor
    tempered: Tensor
    fit: Fit = field(repr=False)
    study: Study = field(repr=False)

    def summary(self) -> "DataFrame":
        """One row for each subject: each site's median, 5% and 95%, and the log-likelihood."""
        import pandas as pd

        table: dict[str, np.ndarray] = {}
        shown = {name: x for name, x in self.draws.items() if name in self.fit.learned.roles}
        for label, draws in columns(shown, 2).items():
            names = label, f"{label} 5%", f"{label} 95%"
            table |= dict(zip(names, np.quantile(draws, [0.5, 0.05, 0.95], axis=0), strict=True))
        table["log_likelihood"] = self.log_likelihood.cpu().numpy()
        return pd.DataFrame(table, index=pd.Index(self.ids, name="subject"))

    def predict(self, design: Data) -> Tensor:
        """``(draws, N, T, D)`` predictions for the same subjects at other times or doses.

        They have no measurement noise, and are NaN where a draw could not be solved.
        """
        given = subjects_of(self.fit, design)
        if given.table is not None and given.count == len(self.ids):
            design = given.take(matching_rows(given.ids, self.ids))
        with running(self.fit, design, None, design=True) as fitted:
            if len(fitted.bound) != len(self.ids):
                raise ValueError(
                    f"The design has {len(fitted.bound)} subjects, but these are "
                    f"{len(self.ids)}. Start from the study, as in data.replace(times=..., "
                    "values=None)."
                )
            return _predicted(fitted, self.draws)[_MEAN][..., fitted.study().channels[1]]

    def to_arviz(self) -> Any:
        """The draws as the ``posterior`` of one chain, along a dimension ``subject``.

        They are resampled, so ArviZ's diagnostics say nothing of them: see ``effective``, which is
        in ``constant_data`` with ``log_likelihood`` and ``predictions``.
        """
        fixed = {
            name: getattr(self, name) for name in ("effective", "log_likelihood", "predictions")
        }
        dims = {name: ["subject"] for name in (*self.draws, *fixed)}
        return for_arviz(
            {
                "posterior": {name: x[None] for name, x in self.draws.items()},
                "constant_data": fixed,
            },
            coords={"subject": self.ids, "channel": list(self.channels)},
            dims=dims | {"predictions": ["subject", "measurement", "channel"]},
        )

    def __repr__(self) -> str:
        shrinkage = ", ".join(f"{name} {value:.0%}" for name, value in self.shrinkage.items())
        return (
            f"Individuals({len(self.ids)} subjects, log-likelihood "
            f"{float(self.log_likelihood.sum()):.1f}, shrinkage: {shrinkage})"
        )


def for_arviz(groups: dict[str, Values], **labels: Any) -> Any:
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ. Run: pip install arviz") from error
    arrays: Any = {g: {k: x.cpu().numpy() for k, x in group.items()} for g, group in groups.items()}
    keywords = arviz.__version__.startswith("0.")
    return arviz.from_dict(**arrays, **labels) if keywords else arviz.from_dict(arrays, **labels)


def individuals(
    fit: Fit, data: Data, *, draws: int = 256, seed: int | None = None, sampler: Any = None
) -> Individuals:
    """Each subject's posterior, with the fitted population as its prior.

    A search finds its solutions, of which flip-flop absorption or an aliased frequency has several.
    Draws around them are weighted by the model's likelihood. A network has no density, so
    a Gaussian mixture stands in for it. With random dynamics the likelihood is a filter's.
    Shared values stay at their estimates. The subjects need not be the fitted ones.

    Args:
        fit: A fit that has its model.
        data: The subjects, or a tuple of the model's arguments.
        draws: How many draws to return for each subject. The cost grows in proportion.
        seed: Makes the result repeatable.
        sampler: A class of ``lw.samplers``, or its name as in ``"leap_point"``, whose chains go on
            from the weighted draws. It is slower, and helps where ``effective`` is low.
    """
    check_count("draws", draws, 32)
    with running(fit, data, seed) as fitted:
        posteriors, study = checked_posterior(fitted, draws, sampler, True), fitted.study()
        means, parts = [], []
        for rows in torch.arange(len(study)).split(max(1, _AT_ONCE // draws // fitted.bound.size)):
            drawn = {name: x[:, rows] for name, x in posteriors.values.items()}
            parts.append(_predicted(fitted.on(rows), drawn))
            means.append(parts[-1].pop(_MEAN).nanmean(0)[..., study.channels[1]])
        values = {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}
        return Individuals(
            ids=fitted.bound.subjects.ids,
            draws=values,
            modes={k: x[0] for k, x in _predicted(fitted, posteriors.modes).items() if k != _MEAN},
            predictions=torch.cat(means),
            channels=study.channels[0],
            log_likelihood=posteriors.log_likelihood,
            shrinkage=_shrinkage(fitted, values, posteriors.effective),
            effective=posteriors.effective,
            tempered=posteriors.from_population < 1 / (8 * PROPOSALS),
            fit=fitted.fit,
            study=study,
        )


def checked_posterior(
    fitted: Fitted, draws: int, sampler: Any = None, modes: bool = False
) -> Sampled:
    """The posteriors, with a warning that names the subjects for which they cannot be trusted."""
    joint = None
    with suppress(OutOfReach):
        joint = fitted.joint()
    chunks = torch.arange(len(fitted.bound)).split(max(1, _AT_ONCE // 32 // draws))
    if joint is not None:
        with default_device("cpu"):
            at = Parameters.fitted(joint, 16)
            parts = [around_modes(at, rows.numpy(), draws, sampler, modes) for rows in chunks]
    elif sampler is None:
        parts = [from_population(x.bound, x.shared, x.own, draws) for x in map(fitted.on, chunks)]
    else:
        raise ValueError(
            f"sampler={sampler!r} needs each subject's likelihood, which this model does not give. "
            "Leave it out."
        )
    posteriors, ids = joined(parts), fitted.bound.subjects.ids
    impossible = posteriors.log_likelihood.isinf().cpu().numpy()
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
    if (poor := (posteriors.effective.cpu().numpy() < _TOO_FEW) & ~impossible).any():
        cause = "the dynamics are random, and " * (joint is None and fitted.bound.plain.stochastic)
        hint = ", or use individuals(sampler='leap_point')" * (joint is not None and not sampler)
        warnings.warn(
            f"The posteriors of subject(s) {listed(ids[poor])} are rough, and their "
            f"log-likelihoods may be too low: {cause}they rest on under {_TOO_FEW} draws. Raise "
            f"draws={draws} to see if they change{hint}.",
            stacklevel=3,
        )
    return posteriors


def _predicted(fitted: Fitted, draws: Values) -> Values:
    """The sites and the mean measurements, ``(draws, N, ...)``, at these draws."""

    def read(run: Run) -> Values:
        mean = run.moment("mean").masked_fill(run.failed()[..., None, None], torch.nan)
        return fitted.bound.own_values(run) | {_MEAN: mean}

    # A design may have occasions that the data had not, whose effects are drawn afresh.
    latent = [site["name"] for site in fitted.bound.plain.latent(per_subject=True)]
    given = {name: draws[name] for name in latent if name in draws}
    return fitted.map(read, len(next(iter(draws.values()), [0])), given)


def _shrinkage(fitted: Fitted, draws: Values, effective: Tensor) -> dict[str, float]:
    rows = torch.arange(min(len(fitted.bound), 1024))
    count = max(64, 8192 // len(rows))
    prior = fitted.on(rows).map(fitted.bound.own_values, count)
    prior = {name: x for name, x in prior.items() if name in fitted.fit.learned.roles}
    after, shrinkage = columns({name: draws[name][:, rows] for name in prior}, 2), {}
    for label, population in columns(prior, 2).items():
        posterior = after[label]
        if min(population.min(), posterior.min()) > 0:
            population, posterior = np.log(population), np.log(posterior)
        # Each subject is measured from its own prior, which covariates may have moved. The
        # sampling noise of both means would pass for information, and is taken out.
        spread = population.var(0, ddof=1).mean()
        noise = posterior.var(0) / effective[rows].clamp(1, len(posterior)).cpu().numpy()
        moved = (posterior.mean(0) - population.mean(0)).var() - noise.mean() - spread / count
        usable = spread > 0 and len(rows) > 1
        shrinkage[label] = float(1 - np.sqrt(max(moved, 0) / spread)) if usable else np.nan
    return shrinkage
