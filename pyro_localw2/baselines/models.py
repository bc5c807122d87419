"""Bayesian models derived from a user's, with all of a subject's sites in one vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..model.coordinates import Coordinates
from ..model.plates import Message, frame_of, is_kept
from ..model.run import Model
from ..model.sites import arranged, describe
from ..model.survey import check_supports, with_covariates
from .applicability import NotApplicableError, require_likelihood

SUBJECTS = "subject_parameters"
MEAN, SD, CORRELATION = "population_mean", "population_sd", "population_corr_cholesky"
_DISCRETE = (
    "The sites {} are discrete, so a Gaussian cannot stand for them. Write the mixture by hand "
    "with Pyro's enumeration, or use LocalW2Loss()."
)


@dataclass(frozen=True, eq=False)
class BayesianModel:
    """``model``, with its per-subject sites computed from the ``(N, P)`` site `SUBJECTS`."""

    model: Model
    plate: str
    own: Coordinates
    hierarchical: bool
    kept: Sequence[str] = ()
    """Per-subject sites that a new subject draws from the model's own distribution."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _FromVector(self, self._population()):
            return self.model(*args, **kwargs)

    def _population(self) -> tuple[Tensor, Tensor] | None:
        if not self.hierarchical:
            return None
        own = self.own
        values = {
            MEAN: pyro.sample(MEAN, dist.Normal(own.loc, own.scale).to_event(1)),
            SD: pyro.sample(SD, dist.HalfNormal(own.scale).to_event(1)),
        }
        if len(own) > 1:
            uniform = dist.LKJCholesky(len(own), own.loc.new_ones(()))
            values[CORRELATION] = pyro.sample(CORRELATION, uniform)
        return gaussian(values)


def gaussian(values: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The population's mean and the Cholesky factor of its covariance."""
    return values[MEAN], values[SD][..., None] * values.get(CORRELATION, 1.0)


def derive(
    model: Model,
    args: tuple[Any, ...],
    plate: str | None,
    hierarchical: bool,
    keep_prior: Sequence[str] = (),
) -> BayesianModel:
    surveyed = require_likelihood(model, args, {}, plate, keep_prior)
    keep_prior = [name for name, x in surveyed.nodes.items() if is_kept(x, keep_prior)]
    if discrete := [name for name in keep_prior if surveyed.nodes[name]["fn"].support.is_discrete]:
        raise NotApplicableError(_DISCRETE.format(discrete))
    kept = [name for name in keep_prior if frame_of(surveyed.nodes[name], surveyed.plate)]
    varying = [site for site in surveyed.sites if site.per_subject]
    hierarchical &= bool(varying)  # or the model has written out its whole hierarchy
    if not hierarchical:
        varying += [describe(surveyed.nodes[name], surveyed.plate) for name in kept]
    if not varying:
        raise NotApplicableError(
            f"No latent site is inside the plate {surveyed.plate!r}, so there is no population. "
            "Sample the parameters that vary by subject inside it."
        )
    if discrete := [site.name for site in varying if site.discrete]:
        raise NotApplicableError(_DISCRETE.format(discrete))
    if taken := [name for name in (SUBJECTS, MEAN, SD, CORRELATION) if name in surveyed.nodes]:
        raise ValueError(f"The derived model adds sites named {taken}. Rename the model's own.")
    if hierarchical:
        check_supports(surveyed)
        if with_covariates(surveyed):
            raise ValueError(
                "A prior differs between subjects, as with a covariate, but this method would "
                "replace it with one population for all. Move the covariate out of the prior, or "
                "name its site in keep_prior."
            )
    first: Message = surveyed.nodes[varying[0].name]
    return BayesianModel(
        model, surveyed.plate, Coordinates(varying, first["value"].detach()), hierarchical, kept
    )


def hierarchical(model: Model, *args: Any, plate: str | None = None) -> Model:
    """The model with a learned Gaussian population in place of its per-subject priors.

    The result is an ordinary Pyro model with the same arguments, of which ``args`` is an example.
    The Gaussian is in unconstrained space, so a positive site is log-normal. If a prior has
    median ``m`` and SD ``s`` there, the new sites are ``population_mean ~ Normal(m, s)``,
    ``population_sd ~ HalfNormal(s)``, ``population_corr_cholesky ~ LKJCholesky(1)`` and the
    ``(N, P)`` ``subject_parameters``. The per-subject sites become deterministic.
    """
    return derive(model, args, plate, hierarchical=True)


class _FromVector(Messenger):
    def __init__(self, bayesian: BayesianModel, population: tuple[Tensor, Tensor] | None) -> None:
        super().__init__()
        self.bayesian, self.population = bayesian, population
        self.values: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        # A plate announces its size before it is entered, so it does not batch the new site.
        if msg["name"] != self.bayesian.plate:
            return
        own = self.bayesian.own
        free = pyro.sample(SUBJECTS, self._prior(msg["fn"].size))
        values = own.constrain(free)
        if self.population is None:
            pyro.factor(f"{SUBJECTS}_volume", own.log_volume(free, values).sum(-1))
        self.values, self.outer = values, tuple(free.shape[:-2])

    def _prior(self, subjects: int) -> Any:
        own = self.bayesian.own
        if self.population is None:
            # Flat, since the model's own priors score the values.
            return dist.Normal(own.loc.expand(subjects, -1), own.scale).to_event(2).mask(False)
        mean, factor = self.population
        means = mean[..., None, :].expand(*mean.shape[:-1], subjects, -1)
        return dist.MultivariateNormal(means, scale_tril=factor[..., None, :, :]).to_event(1)

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.values:
            value = arranged(self.values[msg["name"]], msg, self.bayesian.plate, self.outer)
            msg["value"], msg["is_observed"] = value, True
            msg["infer"] = {**msg["infer"], "_deterministic": True}
            if self.population is not None:
                event_dim = len(msg["fn"].event_shape)
                msg["fn"] = dist.Delta(msg["value"], event_dim=event_dim).mask(False)


def log_joint(bayesian: BayesianModel, args: tuple[Any, ...], values: dict[str, Tensor]) -> Tensor:
    trace = pyro.poutine.trace(pyro.condition(bayesian, values)).get_trace(*args)
    return torch.as_tensor(trace.log_prob_sum())
