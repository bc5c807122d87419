"""Train the sites that no gradient reaches, from the value of the loss and its dual potentials.

The potential is the derivative of the loss in the mass at a simulated subject. Its regression on
the subjects' draws is smooth, and its slope moves them as a gradient would. A shared value has no
draws, and takes a difference instead: with ``b`` simulated at the present value, ``W(data, a) -
W(a, b)`` is compared between an ``a`` above it and one below. Where ``b`` has the law of the data,
both have mean zero, so the truth is stationary however rough the regression or wide the difference.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..._process import seeded
from ...data import Trajectories
from ...model.bound import BoundModel
from ...model.decentring import eta_of
from ...model.plates import Message
from ...model.run import Model, Run, Simulation
from ...population.gate import Gate
from ...population.moves import Scalar, moved_source, nudged, shared_scalars
from ...population.population import Population, Standard
from ..moments.settings import SIMULATED
from ..notices import Notices
from .chance import rerun_failed
from .terms import gradient_only
from .workers import outcomes_on_workers

_WAVES, _FEW = 24, 32
_MOST_PAIRED = 12
_RETUNE_EVERY = 5


@dataclass
class Blind:
    """The sites that the model gets without a gradient, and the state of their differences."""

    sites: list[str]
    remote: bool = False
    """Whether joblib's workers simulate. No gradient comes back, so every site is then blind."""
    widths: dict[str, float] = field(default_factory=dict)
    """Half of each shared value's difference, in SDs of its prior."""
    slopes: dict[str, float] = field(default_factory=dict)
    """The last slope of each. They take turns, so that a step costs three simulations."""
    turn: int = 0
    drawn: int = 0
    rerun: int = 0
    """How many of the draws failed by chance."""
    allowed: dict[str, float] = field(default_factory=dict)
    """The last shared values on which the model ran."""
    refusal: str = ""
    """The error that it raised on other values."""

    def step_back(self, scalars: list[Scalar]) -> None:
        for x in (x for x in scalars if x.label in self.allowed):
            x.leaf.data.view(-1)[x.position] = self.allowed[x.label]

    def name_failures(self, notices: Notices) -> None:
        if self.rerun:
            notices.say(
                "rerun",
                f"{self.rerun:,} of the {self.drawn:,} simulated subjects failed by chance, and "
                "were run again. The population is that of the subjects who do not fail.",
            )
        if self.refusal:
            notices.say(
                "refusal",
                f"The model raised on some values of the shared {list(self.allowed)} "
                f"({self.refusal}), and the fit kept away from those.",
            )


class _Detached(Messenger):
    """The handlers outside it see a site's value, and the model a copy with no gradient."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.names or eta_of(msg["name"]) in self.names:
            msg["value"] = msg["value"].detach().clone()

    _pyro_post_param = _pyro_post_sample


def detached(bound: BoundModel, names: Collection[str]) -> BoundModel:
    return replace(bound, model=partial(_run_detached, bound.model, names))


def _run_detached(model: Model, names: Collection[str], *args: Any, **kwargs: Any) -> None:
    with _Detached(names):
        model(*args, **kwargs)


@dataclass(eq=False)
class Simulator:
    """Runs a model whose ``blind`` sites have no gradient, and keeps the draws that it made."""

    bound: BoundModel
    populations: list[Population]
    data: Trajectories | None
    gates: list[Gate]
    like: Run | None = None
    """An earlier run of these subjects."""
    drawn: list[tuple[int, Standard]] = field(default_factory=list)

    def run(self, blind: Collection[str], shift: Collection[str] = (), by: float = 0.0) -> Run:
        """One run in this process, with the sites ``shift`` moved ``by`` SDs of their priors."""
        nodes = self.bound.plain.nodes
        scalars = [x for x in shared_scalars(self.populations, nodes) if x.site in shift]
        bound = detached(self.bound, blind)
        with nudged(scalars, [by] * len(scalars)):
            values = moved_source(self.populations, self.data, partial(self._keep, shift, by))
            run = bound.run(*values, like=self.like)
        self.like = self.like or run
        return run

    def few(self, blind: Blind) -> Run:
        """A run of some subjects, which shows the priors' gradients where workers simulate."""
        some = self.bound.on(torch.arange(min(len(self.bound), _FEW)))
        return replace(self, bound=some, like=None, drawn=[]).run(blind.sites)

    def simulate(self, blind: Blind) -> Simulation:
        with seeded(int(torch.randint(2**62, ()))):  # NumPy's numbers then follow torch's
            if not self.bound.divisible:
                run = self.run(blind.sites)
                return Simulation.of(run.outcomes(), [run])
            bound = detached(self.bound, blind.sites)
            shared, source = moved_source(self.populations, self.data, partial(self._keep, (), 0.0))
            draw = source(torch.arange(len(bound)), 1)
            if blind.remote:
                run = self.like or torch.no_grad()(replace(self, drawn=[]).run)(())
                outcomes = outcomes_on_workers(self.bound, shared, lambda *_: draw)
            else:
                run = bound.run(shared, lambda *_: draw, like=self.like)
                outcomes = run.outcomes()
                # A run that passed at a later try had one failure at least, of an unknown draw.
                if run.raised is not None and not len(run.raised[0]):
                    blind.rerun += 1
            self.like, first = self.like or run, Simulation.of(outcomes, [run])
            mended = rerun_failed(bound, shared, draw.values, first, bool(blind.rerun))
            blind.rerun += first.failures - mended.failures
            blind.drawn += len(bound)
            return mended

    def _keep(self, shift: Collection[str], by: float, index: int, drawn: Standard) -> Tensor:
        points = self.gates[index](drawn.points)
        self.drawn.append((index, drawn._replace(points=points)))
        return points + by * _columns(self.populations[index], shift) if by else points


def _columns(population: Population, names: Collection[str]) -> Tensor:
    return population.loc.new_tensor([x.name in names for x in population.varying for _ in x.loc])


def trained_sites(bound: BoundModel, populations: list[Population]) -> list[str]:
    varying = [site.name for population in populations for site in population.varying]
    shared = dict.fromkeys(x.site for x in shared_scalars(populations, bound.plain.nodes))
    return [*varying, *shared]


@pyro.validation_enabled(False)
def refusing(simulator: Simulator) -> list[str]:
    """The sites on whose gradient the model raises, as NumPy does."""
    names, refused = trained_sites(simulator.bound, simulator.populations), []
    for name in names:
        try:
            with seeded(0), poutine.block():
                run = simulator.run(set(names) - {name})
                if (total := run.outcomes()["values"].sum()).requires_grad:
                    torch.autograd.grad(total, run.nodes[name]["value"], allow_unused=True)
        except Exception:
            refused.append(name)
    return refused


@torch.no_grad()
@pyro.validation_enabled(False)
def effective(simulator: Simulator, names: list[str]) -> list[str]:
    """Those of the sites that change a simulation, at the same random numbers."""

    def values(*shift: Any) -> Tensor:
        with seeded(0), poutine.block():
            return simulator.run((), *shift).outcomes()["values"].nan_to_num()

    def changes(name: str, by: float) -> bool:
        with suppress(Exception):
            return not torch.equal(values([name], by), unmoved)
        return True

    unmoved = values()
    return [name for name in names if changes(name, 1.0) or changes(name, -1.0)]


@pyro.validation_enabled(False)
def misleading(simulator: Simulator, blind: list[str]) -> list[str]:
    """The other sites whose gradient misses much of their effect, as through jumps it does."""

    def centres(run: Run) -> Tensor:
        gaps = [torch.where(site.mask, site.gaps()[0], 0.0)[0] for site in run.sites]
        return torch.cat([x.flatten(1) for x in gaps], 1).nan_to_num(0, 0, 0)

    def misleads(names: list[str]) -> bool:
        with seeded(0), poutine.block(), torch.no_grad():
            moved = simulator.run(blind, names, SIMULATED.gradient_check)
            change = (centres(moved) - base) / size
        # A few subjects may fail, or meet a kink.
        lengths = change.norm(dim=1, keepdim=True)
        change = change * (lengths <= lengths.quantile(0.95, interpolation="lower"))
        if change.abs().max() < 1e3 * torch.finfo(change.dtype).eps:
            return False
        values, along = [run.nodes[name]["value"] for name in names], (base / size * change).sum()
        grads = torch.autograd.grad(along, values, retain_graph=True, materialize_grads=True)
        steps = zip(grads, names, values, strict=True)
        explained = sum((g * (moved.nodes[k]["value"] - x)).nansum() for g, k, x in steps)
        return bool((explained / change.square().sum() - 1).abs() > SIMULATED.gradient_error)

    with seeded(0), poutine.block():
        run = simulator.run(blind)
        base = centres(run)
    # Solvers of SDEs have gradients of their own, and the model's discrete sites a score.
    kept = [x for x in run.latent(True) if not x["infer"].get("learned")]
    if run.stochastic or not base.requires_grad or not all(x["fn"].has_rsample for x in kept):
        return []
    size = base.detach().std(0).clamp(min=1e-30).maximum(1e-2 * base.detach().abs().mean())
    names = [x for x in trained_sites(simulator.bound, simulator.populations) if x not in blind]
    return [name for name in names if misleads([name])]


class Step:
    """The simulations of one step, as the pairs ``(a, b)`` that the loss compares."""

    @pyro.validation_enabled(False)
    def __init__(self, simulator: Simulator, blind: Blind, pairs: int) -> None:
        self.simulator, self.blind = simulator, blind
        scalars = shared_scalars(simulator.populations, simulator.bound.plain.nodes)
        self.scalars = [x for x in scalars if x.site in blind.sites]
        self.moved = self.scalars[blind.turn % len(self.scalars)] if self.scalars else None
        self.rows: list[int] = []
        """The simulations whose draws are trained."""
        simulations: list[Simulation] = []
        for _ in range(pairs):
            self.rows += [len(simulations), len(simulations) + (1 if self.moved is None else 2)]
            if self.moved is None:
                simulations += [simulator.simulate(blind) for _ in range(2)]
                continue
            count, b = len(simulator.drawn), self._here()
            del simulator.drawn[count:]
            simulations += [self._beside(self.moved, 1.0), b, self._beside(self.moved, -1.0), b]
        lasts = [x.last for x in simulations if x.last is not None]
        self.simulation = Simulation(
            torch.cat([x.values for x in simulations]),
            torch.cat([x.failed for x in simulations]),
            torch.cat(lasts) if lasts else None,
            [x.runs[0] for x in simulations],
        )

    @torch.no_grad()
    def _here(self) -> Simulation:
        """At the present shared values, or back at the last ones if the model raises on these."""
        blind = self.blind
        try:
            simulation = self.simulator.simulate(blind)
        except Exception as error:
            if not blind.allowed:
                raise
            blind.step_back(self.scalars)
            simulation = self.simulator.simulate(blind)
            blind.refusal = f"{type(error).__name__}: {error}"
        blind.allowed = {x.label: float(x.leaf.view(-1)[x.position]) for x in self.scalars}
        return simulation

    def _beside(self, scalar: Scalar, side: float) -> Simulation:
        width, count = self.blind.widths.setdefault(scalar.label, 0.1), len(self.simulator.drawn)
        try:
            with nudged([scalar], [side * width]):
                return self.simulator.simulate(self.blind)
        except Exception:  # the model raises for this value, so the difference is one-sided
            del self.simulator.drawn[count:]
            self.blind.widths[scalar.label] = width / 2
            return self.simulator.simulate(self.blind)

    def terms(
        self, potential: Tensor, values: Sequence[float], measure: Callable
    ) -> Iterator[Tensor]:
        """Terms that are 0, with the blind sites' gradient. ``values`` are each pair's loss."""
        blind, simulator = self.blind, self.simulator
        potential = potential[self.rows].flatten()
        for index, population in enumerate(simulator.populations):
            drawn = [x for number, x in simulator.drawn if number == index]
            points = torch.cat([x.points for x in drawn])
            inputs = torch.cat([x.inputs for x in drawn])
            if (columns := _columns(population, blind.sites)).any() and points.requires_grad:
                slopes = _slopes(points.detach().double(), inputs.double(), potential)
                yield gradient_only((slopes.to(points) * columns * points).sum())
            if blind.remote and drawn[0].log_weight is not None:
                weights = torch.cat([x.log_weight for x in drawn if x.log_weight is not None])
                yield gradient_only((potential * weights).sum())
        if self.moved is None:
            return
        label, width = self.moved.label, blind.widths[self.moved.label]
        blind.slopes[label] = (sum(values[::2]) - sum(values[1::2])) / width
        visit, blind.turn = blind.turn // len(self.scalars), blind.turn + 1
        if visit < _RETUNE_EVERY or visit % _RETUNE_EVERY == 0:
            # The loss of the two sides as a pair falls short by the square of their distance.
            both = self.simulation
            last = None if both.last is None else both.last[[0, 2]]
            with torch.no_grad():
                sides = measure(Simulation(both.values[[0, 2]], both.failed[[0, 2]], last, []))
            share = (sum(values) - float(sides.value)) / SIMULATED.difference_effect
            blind.widths[label] = min(width * min(max(share, 0.1), 10.0) ** -0.2, 0.5)
        for x in self.scalars:
            slope = blind.slopes.get(x.label, 0.0) / x.unit
            yield gradient_only(slope * x.leaf.flatten()[x.position])


def _slopes(points: Tensor, inputs: Tensor, potential: Tensor) -> Tensor:
    """At each of the ``(n, P)`` points, the gradient of the potential's regression on them.

    It has all that moves a Gaussian or its dependence on the inputs, and random waves, which are
    shrunk, for the rest of the shape.
    """
    count, width = points.shape
    centred = points - points.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / count)
    whitening = axes * variances.clamp(min=1e-6 * float(variances[-1]) + 1e-12).rsqrt() @ axes.T
    with torch.enable_grad():
        x = (centred @ whitening).clamp(-4, 4).requires_grad_()
        pairs = list(combinations_with_replacement(range(width), 2))
        left, right = zip(*(x for x in pairs if width <= _MOST_PAIRED or x[0] == x[1]), strict=True)
        directions = torch.nn.functional.normalize(x.new_empty(width, _WAVES).normal_(), dim=0)
        rates, phases = x.new_empty(2, _WAVES).uniform_()
        waves = (x @ directions * (1 + 2 * rates) + 2 * torch.pi * phases).sin() / (1 + 2 * rates)
        powers = torch.cat([x, x.square() / 2], 1)
        crossed = (inputs[..., None] * powers[:, None]).flatten(1)
        basis = torch.cat([x, x[:, left] * x[:, right], inputs, crossed, waves * _WAVES**-0.5], 1)
        features = basis.detach() - basis.detach().mean(0)
        ridge = SIMULATED.slope_ridge * torch.eye(features.shape[1]).to(x)
        weights = torch.linalg.solve(features.T @ features + ridge, features.T @ potential.to(x))
        return torch.autograd.grad((basis @ weights).sum(), x)[0] @ whitening
