"""The base of every loss that compares a study with simulations of it."""

import math
import operator
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.infer import ELBO
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..._devices import device_memory
from ..._kernels import threads_to_kernels
from ..._process import aside
from ...data.summaries import Summaries
from ...model.bound import BoundModel, bind
from ...model.params import weights_in
from ...model.plates import subject_plate
from ...model.run import Model, Recorder, Run, Simulation, Source, Values
from ...model.study import Study
from ...model.subjects import Subjects
from ...population.covariates import covariates_of
from ...population.gate import Gate
from ...population.learned import source_of
from ...population.moves import has_modules, nudged, shared_scalars, shared_values
from ...population.population import Population
from ...settings import SETTINGS
from ..guide import only_populations, population_guides
from ..moments.linearising import Arm, Unreachable
from ..moments.settings import SIMULATED
from ..native.route import Route
from ..notices import Notices
from .arguments import Imprint, Place, design_places
from .blind import Blind, Simulator, Step, effective, misleading, refusing, trained_sites
from .chance import check_seeding
from .checks import check_sites, check_study
from .signs import name_adapted_doses
from .terms import (
    gradient_only,
    hyperparameter_term,
    log_weights,
    prior_term,
    retreat_term,
    start_term,
)
from .workers import workers

_SMALL = 10_000
_CHECK_GRADIENTS_AT = 100
"""By this step the draws are no longer wild, and a fit with a likelihood has left transport."""


class Distance(NamedTuple):
    value: Tensor
    potential: Callable[[], Tensor] | None = None
    """Gives ``(K, N)``: how the value changes with the mass at each simulated subject."""
    chance: float = torch.inf
    """The value if the data were one more simulation, where that is known."""
    pairs: Sequence[float] = ()
    """Each pair of simulations' share of the value."""
    simulation: Simulation | None = None


Measure = Callable[[Simulation], Distance]
"""How far simulations are from one study. It may learn from them, and then has a state."""
Pilots = Callable[[int], Simulation]


@dataclass(eq=False)
class LossState:
    """All that a loss knows of one model, one guide and their data."""

    model: Model
    guide: Any
    plate: str | None = None
    whole: int | None = None
    """The number of subjects in the study, if the arguments are minibatches of it."""
    notices: Notices = field(default_factory=Notices)
    gates: list[Gate] = field(default_factory=list)
    bound: BoundModel | None = None
    study: Study | None = None
    measure: Measure | None = None
    hierarchical: bool | None = None
    blind: Blind | None = None
    steps: int = 0
    failed: int = 0
    drawn: int = 0
    hooks: list[Any] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    read: tuple[tuple[Any, ...], Run] | None = None
    """Where workers simulate: the last arguments, and a run of them in this process."""
    places: Sequence[Place | Imprint] | None = None
    """The model's inputs that are part of the design."""
    subjects: int = 0
    held: list[str] = field(default_factory=list)
    """The sites that the data do not pin down, which are drawn back to their start."""
    arms: list["LossState"] = field(default_factory=list)
    summaries: Summaries | None = None
    """What was published of this arm. Its subjects are then stand-ins."""
    latest: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    route: Route = field(default_factory=Route)
    watch: Any = None
    """Under plain ``SVI``, a `Watch`."""

    def __post_init__(self) -> None:
        self.parts, self.direct = population_guides(self.guide), only_populations(self.guide)
        self.gates = self.gates or [Gate() for _ in self.parts]

    @property
    def populations(self) -> list[Population]:
        return [part.population for part in self.parts]

    @property
    def covariates(self) -> list[str]:
        return [name for part in self.parts for name in part.covariates]

    @property
    def in_kernels(self) -> bool:
        """Whether torch has too little of a step's work to need threads."""
        if self.bound is None or self.blind or sum(map(torch.numel, self.weights)) > _SMALL:
            return False
        solves, values = self.bound.plain.solutions, self.bound.plain.subjects * self.bound.size
        return all(x.compiled for x in solves) and (bool(solves) or values <= 10 * _SMALL)

    def holding(self) -> list[Tensor]:
        """The terms that draw the ``held`` sites to their start."""
        if not (self.held and torch.is_grad_enabled()):
            return []
        pull = SIMULATED.holding / self.subjects
        return [pull * gradient_only(start_term(x.population, self.held)) for x in self.parts]

    def as_arms(self, populations: list[Population], everyone: tuple[Any, ...]) -> list[Arm]:
        """The whole study, whose arguments are ``everyone``, to simulate with these populations."""
        if self.arms:
            return [x.as_arms(populations, x.latest[0])[0] for x in self.arms]
        bound, study, kwargs = self.bound, self.study, self.latest[1]
        if not self.direct or bound is None or study is None:
            raise Unreachable("the guide or the loss is one of Pyro's own")
        if study.indices is not None and len(study) < study.total:
            raise Unreachable("the model subsamples by itself")
        subjects = Subjects.among(everyone)
        if bound.divisible and subjects.count > SIMULATED.most_simulated:
            rows = torch.randperm(subjects.count)[: SIMULATED.most_simulated]
            subjects = Subjects.among(replace(subjects, common=bound.subjects.common).take(rows))
        data = covariates_of(subjects.args, kwargs, self.covariates)
        bound = bind(self.model, subjects, kwargs, bound.plate, *source_of(populations, data))
        given = study.given_times, study.given_context, len(bound), None
        design = [x.read(bound) for x in self.places or () if not x.is_gone(bound, bound.plain)]
        study = Study(bound.plain.sites, *given, design)
        return [Arm(bound, study, data, self.summaries, bool(self.blind and self.blind.remote))]

    def name_adapted_doses(self, notices: Notices) -> None:
        residuals = getattr(self.measure, "data", None)
        name_adapted_doses(self.study.data if self.study else None, residuals, notices)

    def simulator(self, bound: BoundModel) -> Simulator:
        args = bound.subjects.args
        data = covariates_of(args, bound.kwargs, self.covariates)
        known = self.read[1] if self.read and all(map(operator.is_, self.read[0], args)) else None
        return Simulator(bound, self.populations, data, self.gates, known)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[BoundModel, Values, Source | None]:
        """The model on these arguments, and the guide's values for it."""
        subjects, model, shared, own = Subjects.among(args), self.model, Values(), None
        self.latest = args, kwargs
        if self.direct:
            for part in self.parts:
                part.prepare(*args, **kwargs)
            data = covariates_of(args, kwargs, self.covariates)
            shared, own = source_of(self.populations, data, self.gates)
        else:
            model = partial(_replayed, model, self.guide)
        if self.bound is None:
            plate = self.plate or next((part.plate for part in self.parts), None)
            if plate is None:
                with aside(), torch.no_grad(), poutine.block():
                    plate = subject_plate(Recorder(None).record(model, args, kwargs), None)
            self.bound = bind(model, subjects, kwargs, plate, shared, own, batch=self.direct)
        return self.bound.given(args, kwargs), shared, own


def _replayed(model: Model, guide: Any, *args: Any, **kwargs: Any) -> None:
    """The model under any of Pyro's guides."""
    with poutine.block(hide_fn=lambda x: x["type"] == "sample" and not site_is_subsample(x)):
        trace = poutine.trace(guide).get_trace(*args, **kwargs)
    poutine.replay(model, trace)(*args, **kwargs)


class SimulationLoss(ELBO):
    """A loss for ``SVI`` that simulates every subject under its own design.

    A subclass gives `measure`. This class finds the subjects, trains hyperparameters and
    discrete sites, counts failed draws, and keeps anything that is not finite from the weights.
    """

    simulations = 1
    """How many one particle needs."""
    has_potential = False
    """Whether it can train a site that no gradient reaches."""
    finds_design = False
    """Whether its neighbourhoods follow the model's tensor arguments too."""
    compiled = True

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
        # SVI passes nothing from step to step, so under it the loss carries its own state.
        self._state: LossState | None = None

    @abstractmethod
    def measure(
        self, study: Study, pilots: Pilots, earlier: Measure | None, notices: Notices
    ) -> Measure:
        """Made when the subjects change. ``earlier`` is that of the minibatch before, if any."""

    def loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        """One estimate of the loss, with no gradient."""
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, *args, **kwargs))

    def loss_and_grads(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> float:
        """As `loss`, and add its gradient to the weights. This is what ``SVI.step`` calls."""
        known = self._state is not None and self._state.model == model and self._state.in_kernels
        with device_memory("computing the loss and its gradient"), threads_to_kernels(known):
            value = self.differentiable_loss(model, guide, *args, **kwargs)
            assert self._state is not None
            if value.requires_grad:
                self._backward(value, self._state)
        release(self._state)
        return value.item()

    def _backward(self, value: Tensor, state: LossState) -> None:
        value.backward(retain_graph=self.retain_graph)

    def differentiable_loss(self, model: Model, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The loss as a tensor, to add a penalty to, or for a plain ``torch.optim`` loop."""
        state = self._state
        if state is None or state.model != model or state.guide != guide:
            state = self._state = LossState(model, guide, self.plate)
        for part in state.parts:
            if part.ready and torch.is_grad_enabled():
                part.population.advance()
        return self._evaluate_alone(state, args, kwargs).value

    def _evaluate_alone(
        self, state: LossState, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Distance:
        """Outside `fit`."""
        return self.evaluate(state, args, kwargs)

    def evaluate(self, state: LossState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Distance:
        """Simulate, measure, and add the terms that train what the distance cannot."""
        learning = torch.is_grad_enabled()
        needs_model = state.blind or (learning and state.steps + 1 == _CHECK_GRADIENTS_AT)
        stage = state.steps, bool(state.hierarchical), state.notices
        if not needs_model and state.route.is_native(args, kwargs, *stage):
            return self._replayed(state)
        state.route.seen = None
        bound, shared, own = state.bind(args, kwargs)
        weights = [x for part in state.parts if state.direct for x in part.announce()]
        simulation, step = self._simulate(state, bound, shared, own)
        run = simulation.runs[0]
        pilots = torch.no_grad()(partial(bound.simulate, shared, own, like=run))
        if state.places is None or any(x.is_gone(bound, run) for x in state.places):
            state.places = []
            if self.finds_design and self.context is None and state.direct:
                scalars = shared_scalars(state.populations, run.nodes)
                with nudged(scalars, [0.1] * len(scalars)):  # a slope may start at 0
                    state.places = design_places(bound, shared_values(state.populations), own, run)
        study = self._study_of(state, run, pilots, [x.read(bound) for x in state.places])
        _count_failures(state, study, simulation)
        replayable = self.compiled and state.direct and not (self.prior_weight or state.blind)
        if replayable and state.measure:
            state.route.ran(bound, args, state.populations)
        if state.measure is None:  # the study has nothing but events
            return Distance(simulation.values.new_zeros(()))
        distance = state.measure(simulation)
        if not learning:
            return distance
        state.weights = list(dict.fromkeys(weights + weights_in(run.nodes)))
        _guard(state, state.weights)
        terms = [*self._other_terms(state, study, simulation, distance), *state.holding()]
        if step is not None and step.blind.remote and (state.hierarchical or self.prior_weight):
            few = step.simulator.few(step.blind)
            terms += [hyperparameter_term(few), self.prior_weight / study.total * prior_term(few)]
        if step is not None and distance.potential is not None:
            terms += step.terms(distance.potential(), distance.pairs, state.measure)
        value = reduce(operator.add, terms, distance.value)
        return distance._replace(value=value, simulation=simulation)

    def _replayed(self, state: LossState) -> Distance:
        """The same step, with native code in place of the model."""
        assert state.study is not None and state.measure is not None
        for part in state.parts:
            part.announce()
        simulation, terms = state.route.simulate(self.simulations * self.num_particles, state.gates)
        _count_failures(state, state.study, simulation)
        distance = state.measure(simulation)
        if not torch.is_grad_enabled():
            return distance
        state.steps += 1
        _guard(state, state.weights)
        value = reduce(operator.add, [*terms(distance), *state.holding()], distance.value)
        return distance._replace(value=value, simulation=simulation)

    def _simulate(
        self, state: LossState, bound: BoundModel, shared: Values, own: Source | None
    ) -> tuple[Simulation, Step | None]:
        """The step's simulations, with a `Step` if there are sites that no gradient reaches."""
        count = self.simulations * self.num_particles
        if not torch.is_grad_enabled():
            return bound.simulate(shared, own, count), None
        state.steps += 1
        able = self.has_potential and state.direct
        if state.hierarchical is None:
            simulate = partial(bound.simulate, shared, own, count)
            simulation = _first_look(state, bound, simulate, able)
            if state.blind is None:
                return simulation, None
        if able and state.steps == _CHECK_GRADIENTS_AT:
            known = state.blind.sites if state.blind else []
            if sites := misleading(state.simulator(bound), known):
                state.blind = replace(state.blind or Blind([]), sites=known + sites)
        if state.blind is None:
            return bound.simulate(shared, own, count), None
        step = Step(state.simulator(bound), state.blind, self.num_particles)
        if state.blind.remote:
            state.read = bound.subjects.args, step.simulation.runs[0]
        return step.simulation, step

    def whitens(self, population: Population) -> bool:
        """Whether the gradient of its draws is whitened, for an optimiser such as Adam."""
        return False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and nothing of the models and data that were seen."""
        return self.__dict__ | {"_state": None}

    def _get_trace(self, model: Model, guide: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} computes no log densities.")

    def _study_of(self, state: LossState, run: Run, pilots: Pilots, design: list[Tensor]) -> Study:
        """The data of this run, with a new measure if they are not those of the last."""
        node, known = run.nodes[run.plate], state.study
        total = state.subjects = state.whole or node["fn"].size
        per_subject_times = self.times is not None and self.times.dim() > 1
        if state.whole and (self.context is not None or per_subject_times):
            raise ValueError(
                "The loss's per-subject context and times cannot follow fit's minibatches. Use "
                "observe(), or subsample in the model with pyro.plate(..., subsample_size=B)."
            )
        indices = None if state.whole else torch.as_tensor(node["value"])
        study = Study(run.sites, self.times, self.context, total, indices, design)
        if known is not None and study.same_as(known):
            return known
        minibatch = known is not None and len(study) < total == known.total
        if known is not None and not minibatch:  # another study
            state.watch, state.held = None, []
            for gate in state.gates:
                vars(gate).update(vars(Gate(gate.whitens)))
        if not minibatch or not study.mask.all():
            check_study(study, state.notices)
        earlier = state.measure if minibatch else None
        comparable, state.study = study.mask.any(), study
        state.measure = self.measure(study, pilots, earlier, state.notices) if comparable else None
        return study

    def _other_terms(
        self, state: LossState, study: Study, simulation: Simulation, distance: Distance
    ) -> Iterator[Tensor | float]:
        runs = simulation.runs
        for index, run in enumerate(runs):
            if state.hierarchical:
                yield hyperparameter_term(run) / len(runs)
            if self.prior_weight:
                yield self.prior_weight / study.total * prior_term(run) / len(runs)
            if simulation.failures:
                failed = simulation.failed.chunk(len(runs))[index]
                strength = distance.value.detach().abs() / len(runs)
                yield strength * retreat_term(run, failed)
        by_run = [log_weights(run) for run in runs]
        weights = [x for x in by_run if x is not None and x.requires_grad]
        if weights:  # a run with no gradient may have none
            weights = [torch.zeros_like(weights[0]) if x is None else x for x in by_run]
        if weights and distance.potential is not None:
            yield gradient_only((distance.potential() * torch.cat(weights)).sum())
        elif weights:  # particles and mixtures still move, and only keep their weights
            sites = runs[0].latent(per_subject=True)
            if classes := [site["name"] for site in sites if site["fn"].support.is_discrete]:
                raise ValueError(
                    f"This loss cannot train the discrete sites {classes}. Use the default "
                    "LocalW2Loss(), or fix their probabilities and name them in keep_prior."
                )


def _first_look(
    state: LossState, bound: BoundModel, simulate: Callable[[], Simulation], able: bool
) -> Simulation:
    """Check the model's sites, and find those that change a simulation but get no gradient."""
    sites: list[str] = []
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Converting a tensor with requires_grad")
            simulation = simulate()
        idle = check_sites(simulation.runs[0], state.notices)
    except Exception:
        if not able:
            raise
        simulation = torch.no_grad()(simulate)()  # which raises if no gradient was at fault
        sites = refusing(state.simulator(bound))
        simulation.runs[0] = state.simulator(bound).run(sites)
        idle = check_sites(simulation.runs[0], state.notices)
    state.hierarchical = isinstance(hyperparameter_term(simulation.runs[0]), Tensor)
    if able and (idle or sites):
        simulator = state.simulator(bound)
        sites = list(dict.fromkeys(sites + effective(simulator, idle)))
        if remote := bool(sites) and workers(bound) > 1 and not has_modules(bound.plain.nodes):
            sites = effective(simulator, trained_sites(bound, simulator.populations))
        if sites:
            check_seeding(bound)
            state.blind = Blind(sites, remote)
    if idle := [name for name in idle if name not in sites]:
        remedy = "They change no simulation." if able else "The default loss and guide need none."
        state.notices.say(
            "idle",
            f"No gradient reaches {idle}, so what is reported there is only the prior. {remedy}",
        )
    return simulation


def clip(weights: list[Tensor]) -> None:
    for grad in (weight.grad for weight in weights if weight.grad is not None):
        if (norm := float(torch.linalg.vector_norm(grad))) > SETTINGS.gradient_norm:
            grad *= SETTINGS.gradient_norm / norm


def _count_failures(state: LossState, study: Study, simulation: Simulation) -> None:
    failed, drawn = simulation.failures, simulation.failed.numel()
    if sum(gate.broken for gate in state.gates) > max(0.1 * state.drawn, drawn):
        state.notices.say(
            "gradient",
            "The gradient of many draws was not finite, and they taught the population nothing. "
            "Check the model for a log, root or division at 0, also in the unused branch of a "
            "torch.where, and add a small floor inside it.",
        )
    state.failed, state.drawn = state.failed + failed, state.drawn + drawn
    if failed:
        row = int(simulation.failed.any(0).nonzero()[0])
        raised = [f" ({x.raised[1]})" for x in simulation.runs if x.raised][:1]
        state.notices.say(
            "failed",
            f"{failed} of {drawn} simulated subjects failed or diverged in one step"
            + "{details}" * len(raised)
            + ", first subject {subjects}. Such draws are penalised, which moves the population "
            "away from them. If it persists, narrow the priors or check the model.",
            [study.subject(row)],
            raised,
        )


def _guard(state: LossState, weights: list[Tensor]) -> None:
    """``SVI`` always steps, and one NaN in a gradient would turn every weight into NaN."""

    def finite(grad: Tensor) -> Tensor:
        if math.isfinite(torch.linalg.vector_norm(grad)):
            return grad
        state.notices.say(
            "gradient",
            "A gradient of a shared value was not finite, and was left out of that step. Check "
            "the model for a log, root or division at 0, and for draws that diverge.",
        )
        return torch.where(grad.square().isfinite(), grad, 0.0).clamp(-1e15, 1e15)

    release(state)
    state.hooks += [weight.register_hook(finite) for weight in weights if weight.requires_grad]


def release(state: LossState) -> None:
    """Take the guard off the weights, once their gradient is known."""
    while state.hooks:
        state.hooks.pop().remove()
