"""A Gaussian posterior for each subject and for the shared sites, trained by ``Trace_ELBO``."""

import math
import warnings
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from ..model.coordinates import Coordinates
from ..model.plates import frame_of, is_latent
from ..model.sites import describe
from .models import SUBJECTS, BayesianModel

_CANDIDATES = 128
_FIRST_SD = 0.05


class GaussianPosterior:
    """A guide in standard coordinates: full rank within a subject, independent elsewhere."""

    def __init__(self, bayesian: BayesianModel, args: tuple[Any, ...]) -> None:
        with torch.no_grad():
            trace: Any = poutine.trace(bayesian).get_trace(*args)
        sites = [x for name, x in trace.nodes.items() if is_latent(x) and name != SUBJECTS]
        self.own = bayesian.own
        self.shared = Coordinates([describe(site, None) for site in sites], self.own.loc)
        self.centre = torch.zeros_like(self.shared.loc)
        self.log_sd = torch.full_like(self.centre, math.log(_FIRST_SD))
        subjects = len(trace.nodes[SUBJECTS]["value"])
        self.means = _best_of_prior(bayesian, args, self.shared_values(self.centre)[0], subjects)
        self.log_sds = torch.full_like(self.means, math.log(_FIRST_SD))
        self.mixing = self.means.new_zeros(*self.means.shape, len(self.own))
        self.weights = [self.centre, self.log_sd, self.means, self.log_sds, self.mixing]

    @property
    def factors(self) -> Tensor:
        """``(N, P, P)`` Cholesky factors of the subjects' covariances."""
        unit = self.mixing.tril(-1) + torch.diag_embed(torch.ones_like(self.own.loc))
        return self.log_sds.exp()[..., None] * unit

    def shared_values(self, standard: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The shared sites as the model has them, and the log Jacobian up to a constant."""
        free = self.shared.free(standard)
        values = self.shared.constrain(free)
        shaped = {site.name: values[site.name].reshape(site.layout) for site in self.shared.sites}
        return shaped, self.shared.log_volume(free, values)

    def __call__(self, *args: Any) -> None:
        normal = dist.Normal(self.centre, self.log_sd.exp()).to_event(1)
        standard = pyro.sample("_shared", normal, infer={"is_auxiliary": True})
        values, volume = self.shared_values(standard)
        pyro.factor("_shared_volume", -volume, has_rsample=True)
        for name, value in values.items():
            pyro.sample(name, dist.Delta(value, event_dim=value.dim()))
        factors = self.own.scale[:, None] * self.factors
        subjects = dist.MultivariateNormal(self.own.free(self.means), scale_tril=factors)
        pyro.sample(SUBJECTS, subjects.to_event(1))

    @torch.no_grad()
    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Standard coordinates: ``(count, G)`` shared ones, and ``(count, N, P)``."""
        shared = dist.Normal(self.centre, self.log_sd.exp()).sample((count,))
        return shared, dist.MultivariateNormal(self.means, scale_tril=self.factors).sample((count,))


@torch.no_grad()
def _best_of_prior(
    bayesian: BayesianModel, args: tuple[Any, ...], shared: dict[str, Tensor], subjects: int
) -> Tensor:
    """Each subject's most probable draw, since an oscillator's likelihood has many local peaks."""
    pooled, own = replace(bayesian, hierarchical=False), bayesian.own
    best = own.loc.new_zeros(subjects, len(own))
    highest = own.loc.new_full((subjects,), -math.inf)
    for _ in range(_CANDIDATES):
        candidate = 1.5 * torch.randn_like(best)
        given = pyro.condition(pooled, {**shared, SUBJECTS: own.free(candidate)})
        trace: Any = poutine.trace(given).get_trace(*args)
        trace.compute_log_prob()
        total = torch.zeros_like(highest)
        for site in trace.nodes.values():
            if site["type"] == "sample" and (frame := frame_of(site, bayesian.plate)):
                terms = site["log_prob"]
                if terms.dim() >= -(frame.dim or 0):
                    total += terms.movedim(frame.dim or 0, 0).reshape(subjects, -1).sum(1)
        better = total > highest
        best[better], highest[better] = candidate[better], total[better]
    if not highest.isfinite().all():
        raise ValueError(
            f"The subject at index {int((~highest.isfinite()).nonzero()[0])} has no finite "
            f"likelihood under any of {_CANDIDATES} draws from the priors. Check its values "
            "against the noise model's support, and that the noise is never exactly 0."
        )
    return best


def maximise_elbo(
    bayesian: BayesianModel, args: tuple[Any, ...], steps: int, learning_rate: float
) -> GaussianPosterior:
    """Adam with a cosine schedule, on the guide and on any ``pyro.param`` of the model."""
    with poutine.trace(param_only=True) as seen:
        guide = GaussianPosterior(bayesian, args)
    sites: Any = seen.trace.nodes.values()
    params = [site["value"].unconstrained() for site in sites]
    weights = [weight.requires_grad_() for weight in guide.weights] + params
    optim = torch.optim.Adam(weights, learning_rate, betas=(0.9, 0.99), fused=True)
    elbo, lost = Trace_ELBO(), 0
    for step in range(steps):
        optim.zero_grad()
        loss = elbo.differentiable_loss(bayesian, guide, *args)
        loss.backward()
        lost += not loss.isfinite()
        for grad in (weight.grad for weight in weights if weight.grad is not None):
            grad.nan_to_num_(0, 0, 0).clamp_(-1e15, 1e15)
        optim.param_groups[0]["lr"] = learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
        optim.step()
    if lost > 0.01 * steps:
        warnings.warn(
            f"The ELBO was not finite in {lost} of {steps} steps, so the result may be wrong. "
            "Narrow the priors, or lower learning_rate.",
            stacklevel=4,
        )
    for weight in guide.weights:
        weight.requires_grad_(False)
    return guide
