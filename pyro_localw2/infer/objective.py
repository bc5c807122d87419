"""The base of every loss that compares a study with simulations of it."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.infer import ELBO
from torch import Tensor

from .._devices import device_memory
from .notices import Notices, check_sites, check_study
from .params import weights_in
from .simulation import Model, Run, Simulation, Simulator
from .study import Study
from .terms import gradient_only, hyperparameter_term, log_weights, prior_term, retreat_term


class Distance(NamedTuple):
    value: Tensor
    potential: Callable[[], Tensor] | None = None
    """Gives ``(K, N)``: how the value changes with the mass at each simulated subject."""
    chance: float = torch.inf
    """The value if the data were one more simulation, where that is known."""


class SimulationLoss(ELBO):
    """A loss for ``SVI`` that simulates every subject under its own design.

    A subclass gives `_distance`. This class finds the subjects, trains hyperparameters and
    discrete sites, counts failed draws, and keeps anything that is not finite from the weights.
    """

    _simulations = 1
    """How many simulations one particle needs."""
    _simulator: Simulator | None
    _study: Study | None
    _hierarchical: bool | None
    _notices: Notices
    _whole: int | None

    def __init__(
        self,
        *,
        context: Tensor | None = None,
        times: Tensor | None = None,
        plate: str | None = None,
        num_particles: int = 1,
        prior_weight: float = 0.0,
    ) -> None:
        if not isinstance(num_particles, int) or num_particles < 1:
            raise ValueError(f"num_particles={num_particles!r} must be a positive integer.")
        if not 0 <= prior_weight < torch.inf:
            raise ValueError(f"prior_weight={prior_weight!r} must be finite and at least 0.")
        super().__init__(num_particles=num_particles)
        self.context = None if context is None else torch.as_tensor(context)
        self.times = None if times is None else torch.as_tensor(times)
        self.plate, self.prior_weight = plate, prior_weight
        self._hooks: list[Any] = []
        self._forget()

    @abstractmethod
    def _distance(self, study: Study, simulation: Simulation) -> Distance:
        """How far the simulations are from the data."""

    def _start(self, study: Study, pilots: Callable[[int], Simulation], continued: bool) -> None:
        """Called when the subjects change; ``continued`` if they are the next minibatch."""

    def _bind(self, model: Model, guide: Any, subjects: int | None = None) -> None:
        """Start afresh; with ``subjects``, on minibatches of a study of that size."""
        self._forget()
        self._simulator, self._whole = Simulator(model, guide, self.plate), subjects

    def loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        """One estimate of the loss, with no gradient."""
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, *args, **kwargs))

    def loss_and_grads(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        """The same, adding its gradient to the weights. This is what ``SVI.step`` calls."""
        with device_memory("computing the loss and its gradient"):
            value = self.differentiable_loss(model, guide, *args, **kwargs)
            if value.requires_grad:
                value.backward(retain_graph=self.retain_graph)
        self._release()
        return value.item()

    def differentiable_loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The loss as a tensor, to add a penalty to, or for a plain ``torch.optim`` loop."""
        bound = self._simulator
        if bound is None or bound.model != model or bound.guide != guide:
            self._bind(model, guide)
        assert self._simulator is not None
        simulator, training = self._simulator, torch.is_grad_enabled()
        for part in simulator.parts:
            if training and part._ready:
                part._learned.advance()
        with poutine.trace(param_only=True) as seen:
            runs = simulator.runs(self._simulations * self.num_particles, args, kwargs)

        def pilots(count: int) -> Simulation:
            with torch.no_grad():
                return Simulation.of(simulator.runs(count, args, kwargs, runs[0]), study.mask)

        study, change = self._study_of(runs[0])
        if change is not None:
            self._start(study, pilots, change == "minibatch")
            self._study = study
        simulation = Simulation.of(runs, study.mask)
        self._count_failures(study, simulation)
        distance = self._distance(study, simulation)
        self._chance = distance.chance
        if not training:
            return distance.value
        if self._hierarchical is None:
            check_sites(runs[0], self._notices)
            self._hierarchical = isinstance(hyperparameter_term(runs[0]), Tensor)
        self._guard(runs, weights_in(seen.trace))
        return reduce(operator.add, self._other_terms(study, simulation, distance), distance.value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and nothing of the models and data that were seen."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _hooks=[])
        twin._forget()
        return twin.__dict__

    def _get_trace(self, model: Model, guide: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} computes no log densities.")

    def _forget(self) -> None:
        """Drop all that was learned about a model, a guide and their data."""
        self._simulator = None
        self._study = None
        self._chance = torch.inf
        self._hierarchical = None
        self._notices = Notices()
        self._whole = None
        self._failures: list[int] = [0, 0]

    def _study_of(self, run: Run) -> tuple[Study, str | None]:
        node = run.trace.nodes.get(run.plate)
        size = len(run.sites[0].observed)
        total = self._whole or (size if node is None else node["fn"].size)
        indices = None if node is None or self._whole else torch.as_tensor(node["value"])
        per_subject_times = self.times is not None and self.times.dim() > 1
        if self._whole and (self.context is not None or per_subject_times):
            raise ValueError(
                "The loss's per-subject context and times cannot follow fit's minibatches. Use "
                "observe(), or subsample in the model with pyro.plate(..., subsample_size=B)."
            )
        study, known = Study(run.sites, self.times, self.context, total, indices), self._study
        if known is not None and study.same_as(known):
            return known, None
        minibatch = known is not None and size < total == known.total
        if not minibatch or not study.mask.all():
            check_study(study, self._notices)
        return study, "minibatch" if minibatch else "study"

    def _count_failures(self, study: Study, simulation: Simulation) -> None:
        failed, drawn = simulation.failures, simulation.failed.numel()
        self._failures = [self._failures[0] + failed, self._failures[1] + drawn]
        if failed:
            row = int(simulation.failed.any(0).nonzero()[0])
            self._notices.say(
                "failed",
                f"{failed} of {drawn} simulated subjects failed or diverged in one step, first "
                f"subject {study.subject(row)}. Such draws are penalised, which moves the "
                "population away from them. If it persists, narrow the priors or check the model.",
                most=1,
            )

    def _other_terms(
        self, study: Study, simulation: Simulation, distance: Distance
    ) -> Iterator[Tensor | float]:
        runs = simulation.runs
        for index, run in enumerate(runs):
            if self._hierarchical:
                yield hyperparameter_term(run) / len(runs)
            if self.prior_weight:
                yield self.prior_weight / study.total * prior_term(run) / len(runs)
            if simulation.failures:
                failed = simulation.failed.chunk(len(runs))[index]
                strength = distance.value.detach().abs() / len(runs)
                yield strength * retreat_term(run, failed)
        weights = [x for run in runs if (x := log_weights(run)) is not None and x.requires_grad]
        if weights and distance.potential is not None:
            yield gradient_only((distance.potential() * torch.cat(weights)).sum())
        elif weights:  # particles still move, and only keep their weights
            sites = runs[0].latent(per_subject=True)
            if classes := [site["name"] for site in sites if site["fn"].support.is_discrete]:
                raise ValueError(
                    f"This loss cannot train the discrete sites {classes}. Use the default "
                    "LocalW2Loss(), or fix their probabilities and name them in keep_prior."
                )

    def _guard(self, runs: list[Run], weights: list[Tensor]) -> None:
        """``SVI`` always steps, and one NaN in a gradient would turn every weight into NaN."""
        self._release()
        for site in (site for run in runs for site in run.latent(per_subject=True)):
            if site["value"].requires_grad:
                site["value"].register_hook(lambda grad: grad.nan_to_num(0, 0, 0))

        def finite(grad: Tensor) -> Tensor:
            if math.isfinite(torch.linalg.vector_norm(grad)):
                return grad
            self._notices.say(
                "gradient",
                "A gradient of a shared value was not finite, and was left out of that step. Check "
                "the model for a log, root or division at 0, and for draws that diverge.",
            )
            return torch.where(grad.square().isfinite(), grad, 0.0).clamp(-1e15, 1e15)

        self._hooks = [weight.register_hook(finite) for weight in weights if weight.requires_grad]

    def _release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
