"""All that a likelihood is maximised over, as one vector: the populations, and shared values."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np
import torch
from numpy import ndarray as Array

from ..population.gaussians import Gaussians
from ..population.mixture import StandIn
from ..population.population import Population
from ..population.shapes import Density, Form, Parametric, Shape
from ..settings import SETTINGS
from .joint import Joint

if TYPE_CHECKING:
    from ..compiler.mapping import Mapped
    from .density import Compiled


class Pins(NamedTuple):
    """What stays standard, since shared values stand for it: of the ``width`` coordinates."""

    centre: Array
    spread: Array
    pair: Array
    """``(width, width)``: their correlations."""

    @staticmethod
    def none(width: int) -> "Pins":
        return Pins(np.zeros(width, bool), np.zeros(width, bool), np.zeros((width, width), bool))


class Pull(Protocol):
    """A penalty from what is known beside the data, for the vectors that it `suits`."""

    @property
    def held(self) -> int: ...

    def suits(self, at: "Parameters") -> bool: ...

    def __call__(self, at: "Parameters", gradient: bool = True) -> tuple[float, Array]: ...

    def curvature(self, at: "Parameters") -> Array: ...


@dataclass(frozen=True, eq=False)
class Family:
    """A part for each population's continuous sites. The weights are theirs, then the classes'."""

    joint: Joint
    parts: list[Parametric]
    pins: Pins

    @cached_property
    def places(self) -> list[dict[str, Array]]:
        """For each part, where each group of its weights is. A last entry has the classes' odds."""
        groups = [part.shapes for part in self.parts]
        odds = [x for population in self.joint.populations for x in population.odds]
        groups.append({f"odds{i}": x.shape for i, x in enumerate(odds)})
        first, places = 0, [dict[str, Array]() for _ in groups]
        for shapes, group in zip(groups, places, strict=True):
            for name, shape in shapes.items():
                group[name] = np.arange(first, first := first + shape.numel()).reshape(shape)
        return places

    def named(self, *names: str) -> Array:
        groups = (x[name].ravel() for x in self.places for name in names if name in x)
        return np.concatenate([np.zeros(0, np.int64), *groups])

    @cached_property
    def coordinates(self) -> list[slice]:
        ends = np.cumsum([0, *(x.width for x in self.joint.populations)]).tolist()
        return [*map(slice, ends, ends[1:])]

    @cached_property
    def free(self) -> Array:
        """The weights that are learned."""
        learned, odds = [], iter(self.places[-1].values())
        each = zip(self.joint.populations, self.parts, self.places, self.coordinates, strict=False)
        for population, part, places, own in each:
            encoding = population.encoding
            usable = encoding.informative
            for weight in population.odds:
                later = [False] + [True] * (weight.shape[1] - 1)  # only odds matter
                mask = np.array([True, *usable])[:, None] & np.array(later)
                mask[1 : 1 + encoding.width] &= encoding.reaches([""]).numpy()
                learned.append(next(odds)[mask])
                usable += later
            covariate = torch.arange(len(usable)) < encoding.width
            inputs = torch.tensor(usable, dtype=torch.bool)
            masks = part.unpack(part.free(inputs & covariate, inputs & ~covariate))
            for name, mask in ((name, x.numpy()) for name, x in masks.items()):
                if name in ("slope", "fan"):
                    mask[: encoding.width] &= encoding.reaches(population.labels).numpy()
                elif name in (part.centre_name, part.spread_name):
                    pinned = self.pins.centre if name == part.centre_name else self.pins.spread
                    mask &= ~pinned[own]
                elif name == "mix":
                    mask &= ~self.pins.pair[own, own]
                learned.append(places[name][mask])
        return np.sort(np.concatenate(learned))

    @property
    def form(self) -> Form | None:
        """None where a stand-in takes the place of a generator."""
        forms = [getattr(part, "form", None) for part in self.parts]
        return None if None in forms else forms[0]

    @cached_property
    def compiled(self) -> "Compiled":
        from .density import Structure, compile_density  # imports numba

        structures = tuple(
            Structure(
                tuple((name, tuple(shape)) for name, shape in part.shapes.items()),
                replace(part.form, apart=())
                if isinstance(part, Shape)
                else cast(int, part.components),
                population.encoding.width,
                tuple(x.shape[1] for x in population.odds),
            )
            for population, part in zip(self.joint.populations, self.parts, strict=True)
        )
        return compile_density(structures, self.joint.layout.normal, self.joint.layout.size)

    @cached_property
    def inputs(self) -> list[Array]:
        """For each population, every unit's covariates and then its classes as one-hot."""
        joint, labels = self.joint, iter(self.joint.layout.labels.T)
        inputs = []
        for population, covariates in zip(joint.populations, joint.covariates, strict=True):
            hot = [np.eye(x.shape[1])[np.tile(next(labels), len(joint))] for x in population.odds]
            inputs.append(np.hstack([covariates.repeat(joint.classes, 0), *hot]))
        return inputs

    @cached_property
    def data(self) -> tuple[Array, Array]:
        """What the compiled density reads of each unit, and its constants."""
        own, constants = [], [np.zeros(0)]
        for part, inputs in zip(self.parts, self.inputs, strict=True):
            own.append(inputs)
            if isinstance(part, StandIn):
                base = part.density(torch.from_numpy(inputs), 0 * part.weights[None].detach()).base
                each = (x.flatten(1).expand(len(inputs), -1) for x in (base.log_weight, base.mean))
                own += [x.numpy() for x in each]
                constants += [part.centre.numpy(), base.root.flatten().numpy()]
        return np.hstack(own), np.concatenate(constants)

    def standardised(self, weights: Array) -> Array:
        """``(B, W)`` weights, with each pinned coordinate moved to mean 0 or to SD 1."""
        if not (self.pins.centre.any() or self.pins.spread.any()):
            return weights
        weights = weights.copy()
        for part, places, own in zip(self.parts, self.places, self.coordinates, strict=False):
            groups = {name: weights[:, x] for name, x in places.items()}
            mean, sd = part.moments(groups)
            part.rescale(groups, mean * self.pins.centre[own], sd ** self.pins.spread[own])
            for name, x in places.items():
                weights[:, x] = groups[name]
        return weights


@dataclass(frozen=True, eq=False)
class Parameters:
    """The ``vector`` has the ``free`` ones of the weights, and the ``used`` shared values."""

    family: Family
    weights: Array
    free: Array
    shared: Array
    used: Array
    barrier: float = SETTINGS.barrier
    pull: Pull | None = None

    @staticmethod
    def of(
        joint: Joint, parts: list[Parametric], used: Array | None = None, pins: Pins | None = None
    ) -> "Parameters":
        """With the classes and the shared values that the populations have."""
        family = Family(joint, parts, pins or Pins.none(joint.layout.width))
        tensors = [x.weights for x in parts] + [x for each in joint.populations for x in each.odds]
        weights = np.concatenate([x.detach().flatten().cpu().double().numpy() for x in tensors])
        used = np.zeros(0, np.int64) if used is None else used
        return Parameters(family, weights, family.free, joint.shared.read(), used)

    @staticmethod
    def fitted(joint: Joint, components: int = 12) -> "Parameters":
        """Of the populations as they are. A generator's stand-in has so many components."""
        pairs = zip(joint.populations, map(torch.from_numpy, joint.covariates), strict=True)
        components = components if len(joint.populations) == 1 else components // 4
        return Parameters.of(joint, [x.parametric(own, components) for x, own in pairs])

    def with_parts(self, parts: list[Parametric], pins: Pins | None = None) -> "Parameters":
        """The same classes and shared values."""
        twin = Parameters.of(self.joint, parts, self.used, pins or self.family.pins)
        for name, places in twin.family.places[-1].items():
            twin.weights[places] = self.weights[self.family.places[-1][name]]
        return replace(twin, shared=self.shared)

    def with_joint(self, joint: Joint) -> "Parameters":
        return replace(self, family=replace(self.family, joint=joint))

    @property
    def joint(self) -> Joint:
        return self.family.joint

    @property
    def vector(self) -> Array:
        return np.concatenate([self.weights[self.free], self.shared[self.used]])

    def moved(self, step: Array) -> "Parameters":
        weights, shared = self.weights.copy(), self.shared.copy()
        weights[self.free] += step[: len(self.free)]
        shared[self.used] += step[len(self.free) :]
        return replace(self, weights=weights, shared=shared)

    @cached_property
    def pulled(self) -> tuple[float, Array | float]:
        """The value and gradient of the ``pull``."""
        return self.pull(self) if self.pull and self.pull.suits(self) else (0.0, 0.0)

    @cached_property
    def pull_curvature(self) -> Array | float:
        return self.pull.curvature(self) if self.pull and self.pull.suits(self) else 0.0

    @property
    def estimated(self) -> int:
        """How many parameters the vector has, but for those that are held."""
        return len(self.vector) - (self.pull.held if self.pull else 0)

    @cached_property
    def placed(self) -> Array:
        """The weights that the density has."""
        return self.family.standardised(self.weights[None])[0]

    @cached_property
    def _chain(self) -> Array:
        """How the live weights change with the free ones."""
        steps = np.eye(len(self.weights))[self.free]
        if self.family.pins.centre.any() or self.family.pins.spread.any():
            up, down = (self.family.standardised(self.weights + x * steps) for x in (1e-5, -1e-5))
            steps = (up - down) / 2e-5
        return steps[:, self.family.compiled.live].T

    def _run(
        self, code: "Mapped", units: Array, points: Array, value: Array | None = None
    ) -> tuple:
        from ..compiler.mapping import Inputs

        own, constants = self.family.data
        given = Inputs(
            own[units],
            value=np.empty((1, points.shape[1], 0)) if value is None else value[..., None].copy(),
            state=np.ascontiguousarray(points),
            shared=np.concatenate([self.placed, constants]),
            rows=np.arange(0 if value is None else len(units)),
        )
        return code(given._replace(subject=np.empty((len(units), 0))))

    def log_prob(self, units: Array, points: Array) -> Array:
        """``(R, K)``, of the points and the units' classes."""
        return self._run(self.family.compiled.log_prob, units, points)[1][0, ..., 0]

    def gradient(self, units: Array, points: Array) -> Array:
        """``(R, K, d)``: that of `log_prob` in the points."""
        return self._run(self.family.compiled.gradient, units, points)[1][0]

    def quadratic(self, units: Array, point: Array) -> tuple[Array, Array, Array]:
        """The log density at ``(R, d)`` points, its gradient, and a positive precision."""
        size = point.shape[1]
        flat = self._run(self.family.compiled.quadratic, units, point[:, None])[0]
        return flat[:, 0], flat[:, 1 : 1 + size], flat[:, 1 + size :].reshape(len(flat), size, size)

    def node_scores(self, units: Array, points: Array) -> Array:
        """``(R, K, len(free))``: the gradient of `log_prob`."""
        return self._run(self.family.compiled.scores, units, points)[1][0] @ self._chain

    def mean_scores(self, units: Array, points: Array, weights: Array) -> Array:
        """``(R, len(free))``: those, summed with ``(R, K)`` weights."""
        return self._run(self.family.compiled.weighted, units, points, weights)[0] @ self._chain

    @cached_property
    def logarithms(self) -> Array:
        """For each element of the vector that is the logarithm of a spread, its unit; else 0."""
        shared = self.joint.shared
        own = np.isin(self.free, self.family.named("log_sd")) * 1.0
        return np.concatenate([own, (np.array(shared.logs) * shared.scales)[self.used]])

    def penalty(self) -> tuple[float, Array, Array]:
        """Its value, gradient and curvature. It keeps a maximum off the edge of what can be drawn.

        A spread that the data would take to 0 ends where the likelihood has all but stopped rising,
        and no component of a mixture collapses on one subject.
        """
        family, vector, unit = self.family, self.vector, self.logarithms
        ridge = np.zeros(len(self.weights))
        ridge[family.named("logit", "fan", *family.places[-1])] = SETTINGS.barrier / 10
        if family.form:
            ridge[family.named("skew", "log_tail", "stretch")] = SETTINGS.shape_prior**-2
        ridge = np.concatenate([ridge[self.free], np.zeros(len(self.used))])
        below = np.where(unit > 0, -1 - unit * vector, -np.inf)
        soft = np.logaddexp(0, below)
        share = np.exp(below - soft)
        return (
            float(self.barrier * soft.sum() + ridge @ vector**2 / 2),
            ridge * vector - self.barrier * unit * share,
            ridge + self.barrier * unit**2 * share * (1 - share),
        )

    @property
    def _of_parts(self) -> tuple[torch.Tensor, ...]:
        sizes = [len(part.weights) for part in self.family.parts]
        return torch.from_numpy(self.placed[: sum(sizes)]).split(sizes)

    def parts(self) -> list[Parametric]:
        """Copies that have these weights."""
        parts = deepcopy(self.family.parts)
        for part, weights in zip(parts, self._of_parts, strict=True):
            part.weights.data = weights.clone()
        return parts

    def density(self, units: Array) -> Density:
        """Of the populations' coordinates, for these units."""
        each = zip(self.family.parts, self.family.inputs, self._of_parts, strict=True)
        densities = [part.density(torch.from_numpy(own[units]), w[None]) for part, own, w in each]
        return densities[0]._replace(base=reduce(Gaussians.beside, (x.base for x in densities)))

    def gaussians(self, units: Array) -> Gaussians:
        """Of whole points, without any skew. A kept site's is its prior."""
        base, layout = self.density(units).base, self.joint.layout
        kept = torch.eye(layout.size - layout.width, dtype=torch.float64)
        return base.beside(Gaussians.one(0 * kept[:1], kept[None])) if len(kept) else base

    @torch.no_grad()
    def install(self, populations: list[Population]) -> None:
        """Make populations that are as the joint's were draw from these weights."""
        choosers = [odds for population in populations for odds in population.odds]
        for chooser, places in zip(choosers, self.family.places[-1].values(), strict=True):
            chooser.copy_(torch.from_numpy(self.weights[places]))
        each = zip(populations, self.family.parts, self._of_parts, strict=True)
        for population, part, weights in each:
            if isinstance(part, Shape):
                if population.shape is None or population.shape.form != part.form:
                    population.set_shape(deepcopy(part))
                if population.shape is not None:
                    population.shape.weights.copy_(weights)
            elif isinstance(part, StandIn) and population.generator is not None:
                moves = part.adjustment(weights)
                population.generator.adjust(*(x.to(population.loc) for x in moves))
