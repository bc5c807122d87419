"""Prior-based inference on a user's model, and the population that it implies."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from .._process import seeded
from ..infer import AutoGaussianPopulation, AutoParticles
from ..infer.guide import PopulationGuide
from ..infer.memory.study import Memory
from ..model.bound import bind
from ..model.params import own_param_store
from ..model.run import Model
from ..model.subjects import Subjects
from .applicability import names_of
from .models import CORRELATION, MEAN, SD, BayesianModel, derive, gaussian
from .nuts import Whitening, run_chain
from .variational import maximise_elbo

_WORST_R_HAT = 1.05
_GUIDE_DRAWS = 4096
_KEPT_RUNS = 200


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `fit_bayesian` returns.

    Attributes:
        shared: The sites outside the plate and any hyperparameters, ``(chains, draws, ...)``.
        individuals: Each subject's own sites, ``(chains, draws, N, ...)``.
        diverged: ``(chains, draws)`` booleans from MCMC; None from the ELBO, as are the next two.
        r_hat: The largest split R-hat of any sampled number, each subject's included.
        ess: The least effective sample size of any.
    """

    shared: dict[str, Tensor]
    individuals: dict[str, Tensor]
    _model: BayesianModel
    _params: dict[str, Tensor]
    diverged: Tensor | None = None
    r_hat: float | None = None
    ess: float | None = None
    _kept: dict[str, Tensor] = field(default_factory=dict)
    _memory: Memory | None = None

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """``n`` draws of each of the model's sites for a new subject, as `Fit.sample` gives."""
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"n={n!r} must be a positive integer.")
        with seeded(seed):
            draws = self._new_subjects(n)
            if self._kept:
                rows = torch.randint(len(next(iter(self._kept.values()))), (n,))
                draws |= {name: x[rows] for name, x in self._kept.items()}
        return draws

    def _new_subjects(self, n: int) -> dict[str, Tensor]:
        chains, draws, subjects = next(iter(self.individuals.values())).shape[:3]
        rows = torch.randint(chains * draws, (n,))
        shared = {name: x.flatten(0, 1)[rows] for name, x in self.shared.items()}
        if not self._model.hierarchical:
            # Each subject in turn, so that none is over-represented by chance.
            who = torch.randperm(subjects)[torch.randperm(n) % subjects]
            return shared | {k: x.flatten(0, 1)[rows, who] for k, x in self.individuals.items()}
        mean, factor = gaussian(shared)
        free = mean + (factor @ torch.randn_like(mean)[..., None])[..., 0]
        kept = {name: x for name, x in shared.items() if name not in (MEAN, SD, CORRELATION)}
        return kept | self._model.own.constrain(free)

    @torch.no_grad()
    def as_guide(self, *args: Any) -> PopulationGuide:
        """A guide that draws new subjects as `sample` does, with shared sites at their medians."""
        model, draws = self._model, self.sample(_GUIDE_DRAWS)
        sites: dict[str, Any] = {"plate": model.plate, "keep_prior": model.kept}
        guide: PopulationGuide = AutoGaussianPopulation(model.model, **sites)
        if not model.hierarchical and len(model.own.sites) > len(model.kept):
            guide = AutoParticles(model.model, particles=_GUIDE_DRAWS, **sites)
        guide.memory = self._memory
        with pyro.get_param_store().scope():
            guide.prepare(*args)
        guide.population.imitate(draws)
        guide.model_params = self._params
        return guide

    def __repr__(self) -> str:
        chains, draws, subjects = next(iter(self.individuals.values())).shape[:3]
        kind = "hierarchical" if self._model.hierarchical else "pooled"
        how = "the ELBO" if self.r_hat is None else f"MCMC, R-hat {self.r_hat:.3f}"
        return f"Posterior({kind}, {subjects} subjects, {chains * draws} draws by {how})"


def fit_bayesian(
    model: Model,
    *args: Any,
    population: str = "hierarchical",
    algorithm: Any = "elbo",
    seed: int | None = None,
    plate: str | None = None,
    steps: int = 1000,
    learning_rate: float = 0.02,
    chains: int = 4,
    warmup: int = 50,
    draws: int = 250,
    keep_prior: Iterable[str] = (),
) -> Posterior:
    """Infer every subject's parameters from the likelihood of ``model(*args)``.

    Args:
        population: ``"pooled"`` keeps the model's priors and mixes the subjects' posteriors.
            ``"hierarchical"`` learns a Gaussian population, in the model that `hierarchical` gives.
        algorithm: ``"elbo"``, ``"nuts"``, or a class of ``lw.samplers`` or its name, as in
            ``"underdamped_langevin"``. A sampler starts from the ELBO's answer. Its chains
            therefore share that answer's basin, and R-hat cannot reveal a distant mode.
        seed: Makes the result repeatable, and leaves the global random state alone.
        plate: The name of the subject plate. By default the observed site's outermost one.
        steps, learning_rate: Of the ELBO. The rate is in SDs of the priors.
        chains, warmup, draws: Of the sampler. The ELBO gives as many draws. NUTS's chains run in
            turn, and with a warm-up of 300 or more adapt the mass matrix as well as the step size.
        keep_prior: Sites that keep the model's own distribution, and get no population.

    Raises:
        NotApplicableError: If the model has no likelihood, or has discrete sites.
    """
    _check_choice("population", population, ("pooled", "hierarchical"))
    if algorithm not in ("elbo", "nuts"):
        from ..samplers.kernels import KERNELS  # only now, to keep the package's import quick

        if algorithm not in KERNELS.values():
            _check_choice("algorithm", algorithm, ("elbo", "nuts", *KERNELS))
    if min(steps, chains, warmup) < 1 or draws < 4 or not learning_rate > 0:
        raise ValueError(
            f"steps={steps}, learning_rate={learning_rate}, chains={chains} and warmup={warmup} "
            f"must be positive, and draws={draws} at least 4."
        )
    with seeded(seed), own_param_store(), pyro.validation_enabled(False), torch.enable_grad():
        bayesian = derive(model, args, plate, population == "hierarchical", names_of(keep_prior))
        guide = maximise_elbo(bayesian, args, steps, learning_rate)
        if algorithm == "elbo":
            shared, own = (x[None] for x in guide.draw(chains * draws))
            diagnostics = {}
        else:
            whitening = Whitening(bayesian, guide)
            if algorithm == "nuts":
                runs = [run_chain(whitening, args, warmup, draws) for _ in range(chains)]
                shared, own, diverged = map(torch.stack, zip(*runs, strict=True))
            else:
                from .sampled import run_sampler

                shared, own, diverged = run_sampler(
                    algorithm, whitening, args, chains, warmup, draws
                )
            name = "NUTS" if algorithm == "nuts" else getattr(algorithm, "__name__", algorithm)
            diagnostics = _diagnose(name, torch.cat([shared, own.flatten(2)], 2), diverged)
        params = {name: x.detach().clone() for name, x in pyro.get_param_store().items()}
        outside = guide.shared.constrain(guide.shared.free(shared))
        inside = bayesian.own.constrain(bayesian.own.free(own))
        inside |= {name: outside.pop(name) for name in bayesian.kept if name in outside}
        posterior = Posterior(outside, inside, bayesian, params, **diagnostics)
        kept = _drawn_by_the_model(posterior, bayesian, args)
        memory = Memory.of(model, Subjects.among(args), args, {})
        return replace(posterior, _kept=kept, _memory=memory)


@torch.no_grad()
def _drawn_by_the_model(
    posterior: Posterior, bayesian: BayesianModel, args: tuple[Any, ...]
) -> dict[str, Tensor]:
    """The kept sites of new subjects with the study's designs."""
    if not bayesian.kept:
        return {}
    bound = bind(bayesian.model, Subjects.among(args), {}, bayesian.plate, {}, None, batch=False)
    parts = []
    for _ in range(_KEPT_RUNS):
        draws = posterior.sample(len(bound))
        shared = {name: x[0] for name, x in draws.items() if name in posterior.shared}
        own = {k: x[None] for k, x in draws.items() if k not in (*shared, *bayesian.kept)}
        parts.append(bound.own_values(bound.run(shared, own)))
    return {name: torch.cat([part[name][0] for part in parts]) for name in bayesian.kept}


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not one of {list(choices)}.")


def _diagnose(name: str, points: Tensor, diverged: Tensor) -> dict[str, Any]:
    points = points.double()
    r_hat = float(split_gelman_rubin(points).nan_to_num(torch.inf, torch.inf).max())
    # The estimate is negative for a chain so antithetic that it beats independent draws.
    sizes = effective_sample_size(points).nan_to_num(0.0)
    ess = float(torch.where(sizes < 0, diverged.numel(), sizes).min())
    doubts = []
    if r_hat > _WORST_R_HAT:
        doubts.append(
            f"{name} has not converged: R-hat is {r_hat:.2f}. Raise draws, and warmup to 300."
        )
    if diverged.any():
        doubts.append(f"{int(diverged.sum())} of {name}'s {diverged.numel()} draws diverged.")
    if held := list(pyro.get_param_store().keys()):
        doubts.append(f"{name} held the params {held[:5]} at the values that the ELBO gave them.")
    for message in doubts:
        warnings.warn(message, stacklevel=3)
    return {"diverged": diverged, "r_hat": r_hat, "ess": ess}
