"""A population of a model's sites: shared values, classes, and a generator for the rest."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._process import aside, default_device, seeded
from ..model.columns import labels as labels_of
from ..model.coordinates import Coordinates
from ..model.run import Draw, Values
from ..model.sites import Site
from .covariates import Encoding, effect_of
from .even import Even
from .gate import Gate
from .gaussians import root_of
from .generator import Generator
from .mixture import StandIn
from .networks import Network, PublishedNetwork
from .particles import Particles
from .shapes import Form, Parametric, Shape

SUMMARY_DRAWS = 20_000
_STAND_IN_DRAWS = 8192
_GENERATORS: dict[str, Any] = {
    "network": Network,
    "published": PublishedNetwork,
    "particles": Particles,
}


class Standard(NamedTuple):
    """Draws before they are put onto the sites' supports."""

    points: Tensor
    classes: Values
    inputs: Tensor
    """The covariates, and then each class as one-hot."""
    log_weight: Tensor | None


class Population(nn.Module):
    """Classes are drawn first, and are among the inputs from which the continuous sites are.

    Those come from ``generator``, which transport trains, or from ``shape``, where the likelihood
    has found that a simpler family will do. Both work in unconstrained space, in units of the
    prior: 0 is its median and 1 its SD.
    """

    loc: Tensor
    scale: Tensor

    def __init__(self, sites: list[Site], encoding: Encoding, options: dict[str, Any]) -> None:
        super().__init__()
        self.sites = {site.name: site for site in sites}
        self.encoding, self.options = encoding, options
        self.varying = [site for site in sites if site.per_subject and not site.discrete]
        self.common = [site for site in sites if not site.per_subject]
        self.discrete = [site for site in sites if site.discrete]
        for name in ("loc", "scale"):
            values = [x for site in self.varying + self.common for x in getattr(site, name)]
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64))
        self.width = sum(len(site.loc) for site in self.varying)
        self.shared = nn.Parameter(torch.zeros(len(self.loc) - self.width)) if self.common else None
        self.classes = nn.ModuleList()
        self.inputs = encoding.width
        for site in self.discrete:
            for logits in torch.tensor(site.loc).view(-1, site.free_shape[-1]):
                self.classes.append(_Classes(logits, self.inputs))
                self.inputs += len(logits)
        self.generator: Generator | None = None
        self.shape: Shape | None = None
        if self.width:
            settings = {k: x for k, x in options.items() if k not in ("kind", "covariates")}
            self.generator = _GENERATORS[options["kind"]](self.width, self.inputs, **settings)
        self._coordinates: dict[Any, tuple[Coordinates, Coordinates]] = {}

    @property
    def coordinates(self) -> tuple[Coordinates, Coordinates]:
        """Of the continuous per-subject sites, and of the shared ones."""
        if (key := (self.loc.dtype, self.loc.device)) not in self._coordinates:
            own, common = Coordinates(self.varying, self.loc), Coordinates(self.common, self.loc)
            # Views of the buffers, which a state that is loaded may overwrite.
            own.loc, common.loc = self.loc[: self.width], self.loc[self.width :]
            own.scale, common.scale = self.scale[: self.width], self.scale[self.width :]
            self._coordinates[key] = own, common
        return self._coordinates[key]

    @property
    def odds(self) -> list[Tensor]:
        """The weights of each discrete choice, as `class_log_probs` takes them."""
        return list(self.classes.parameters())

    @property
    def labels(self) -> list[str]:
        """Of the ``width`` coordinates."""
        return [x for site in self.varying for x in labels_of(site.name, site.free_shape)]

    @torch.no_grad()
    def effects(self) -> dict[tuple[str, str], float]:
        """Chosen covariates' effects, and the SDs and correlations that they leave unexplained."""
        if self.shape is None or not self.encoding.linked:
            return {}
        effects, scale = {}, self.scale[: self.width]
        slopes = self.shape.unpack()["slope"] * scale
        acts = self.encoding.reaches(self.labels) & torch.tensor(self.encoding.informative)[:, None]
        with seeded(0):
            typical = self.loc.new_zeros(_STAND_IN_DRAWS, len(acts))
            drawn = self.standard(_STAND_IN_DRAWS, typical, Even(_STAND_IN_DRAWS))
        for column, row in acts.T.nonzero().tolist():
            (name, category, unit), label = self.encoding.terms[row], self.labels[column]
            effects[label, "sd_unexplained"] = float(drawn.points[:, column].std() * scale[column])
            effects[label, effect_of(name, category)] = float(slopes[row, column]) * unit
        for (i, one), (j, other) in combinations(enumerate(self.labels), 2):
            correlation = drawn.points.T[[i, j]].corrcoef()[0, 1]
            effects[f"{one}, {other}", "correlation"] = float(correlation)
        return effects

    def standard(
        self, count: int, inputs: Tensor | None = None, even: Even | None = None
    ) -> Standard:
        """Draws at these inputs, or at stand-ins for the study's. Only a shape's are ``even``."""
        inputs = self.encoding.typical(count) if inputs is None else inputs
        centred = plain = self.loc.new_zeros(count, 0) if inputs is None else inputs.to(self.loc)
        classes, weights, choosers = {}, [], iter(self.odds)
        for site in self.discrete:
            labels = []
            for _ in range(math.prod(site.shape)):
                log_probs = class_log_probs(centred, next(choosers))
                probs = log_probs.detach().exp()
                if even is None:
                    label = probs.multinomial(1)
                else:
                    label = (even.uniform(probs) > probs.cumsum(1)[:, :-1]).sum(1, keepdim=True)
                chosen = torch.zeros_like(probs).scatter_(1, label, 1.0)
                centred = torch.cat([centred, chosen - probs], 1)
                plain = torch.cat([plain, chosen], 1)
                labels.append(label)
                weights.append(log_probs.gather(1, label)[:, 0])
            classes[site.name] = self.as_class(site, torch.cat(labels, 1))
        points, log_weight = plain[:, :0], None
        if self.shape is not None:
            points, log_weight = self.shape.rsample(plain, even)
        elif self.generator is not None:
            points, log_weight = self.generator.rsample(centred)
        weights += [] if log_weight is None else [log_weight]
        return Standard(points, classes, plain, torch.stack(weights).sum(0) if weights else None)

    def rsample(self, count: int, inputs: Tensor | None = None, even: Even | None = None) -> Draw:
        """``count`` subjects' parameters, differentiable in the weights."""
        drawn = self.standard(count, inputs, even)
        return Draw(drawn.classes | self.constrain(Gate()(drawn.points)), drawn.log_weight)

    @torch.no_grad()
    def parametric(self, inputs: Tensor | None, components: int = 12) -> Parametric:
        """Its density on the CPU: the shape, or else a stand-in for subjects with such inputs."""
        if self.shape is not None:
            return self.shape.with_form(self.shape.form).to("cpu", torch.float64)
        if not self.width:
            return Shape(0, self.inputs, Form()).to("cpu", torch.float64)
        rows = None if inputs is None else inputs[torch.arange(_STAND_IN_DRAWS) % len(inputs)]
        drawn = self.standard(_STAND_IN_DRAWS, rows)
        points = drawn.points
        if self.options["kind"] == "published":
            points = self.coordinates[0].unconstrain(self.constrain(points), len(points))
        points, inputs = points.nan_to_num(0, 30, -30).cpu().double(), drawn.inputs.cpu().double()
        plain = self.options.get("hidden") == [] and not self.inputs
        with default_device("cpu"):
            return StandIn(inputs, points, 1 if plain else components)

    @torch.no_grad()
    def log_prob(self, points: Tensor, inputs: Tensor | None = None) -> Tensor:
        """The log density of ``(count, width)`` points at their inputs, by `parametric`."""
        inputs = points[:, :0] if inputs is None else inputs
        part = self.parametric(inputs[:, : self.encoding.width])
        density = part.density(inputs.cpu().double(), part.weights[None])
        return density.log_prob(points.cpu().double()[:, None])[:, 0]

    def constrain(self, standard: Tensor) -> Values:
        """The continuous per-subject sites, from ``(..., width)`` points."""
        own = self.coordinates[0]
        if self.options["kind"] == "published":  # its output is the parameter itself
            return dict(zip((site.name for site in self.varying), own.split(standard), strict=True))
        return own.constrain(own.free(standard))

    def as_class(self, site: Site, labels: Tensor) -> Tensor:
        """A discrete site's value, from ``(count, components)`` integers."""
        value = labels.reshape(len(labels), *site.shape).to(self.loc.device)
        return value.to(self.loc) if site.support["kind"] == "bernoulli" else value

    def shared_values(self) -> Values:
        common = self.coordinates[1]
        return {} if self.shared is None else common.constrain(common.free(self.shared))

    @torch.no_grad()
    def imitate(self, draws: Values) -> None:
        """Become these draws if it is made of particles, and else the Gaussian nearest to them."""
        count = len(next(iter(draws.values())))
        points, shared = (coordinates.unconstrain(draws, count) for coordinates in self.coordinates)
        if self.shared is not None:
            self.shared.copy_(shared.median(0).values)
        if isinstance(self.generator, Particles):
            self.generator.place(points, points.new_zeros(count))
            return
        self.set_shape(shape := Shape(self.width, self.inputs, Form(correlated=True)))
        weights, root = shape.unpack(), root_of(torch.atleast_2d(points.T.double().cov()))
        weights["mean"].copy_(points.mean(0))
        weights["log_sd"].copy_(root.diag().log())
        weights["mix"].copy_(root.tril(-1))

    def advance(self, rate: float = 1.0) -> None:
        if self.generator is not None:
            self.generator.advance(self._chart, rate)

    def _chart(self, standard: Tensor) -> tuple[Tensor, Tensor]:
        own, values = self.coordinates[0], self.constrain(standard)
        flat = torch.cat([value.reshape(len(value), -1) for value in values.values()], 1)
        return flat, own.log_volume(own.free(standard), values)

    @torch.no_grad()
    def sample(self, count: int, inputs: Tensor | None = None, even: Even | None = None) -> Values:
        """``count`` draws of every site, in the model's order; a shared one repeats its value."""
        values = self.rsample(count, inputs, even=even).values
        values |= {k: x.expand(count, *x.shape).clone() for k, x in self.shared_values().items()}
        return {name: values[name] for name in self.sites}

    def describe(self) -> dict[str, Any]:
        """All but the weights, as plain data."""
        return {
            "sites": [asdict(site) for site in self.sites.values()],
            "covariates": self.encoding.columns,
            "options": self.options,
            "dtype": str(self.loc.dtype).removeprefix("torch."),
            "shape": None if self.shape is None else self.shape.form.describe(),
        }

    def set_shape(self, shape: Shape | None) -> None:
        self.shape = None if shape is None or not self.width else shape.to(self.loc)
        if self.generator is not None:
            self.generator.hold(self.shape is not None)

    def take_form(self, form: dict[str, Any] | None) -> None:
        """Make room for the weights of a described shape."""
        shape = None if form is None else Shape(self.width, self.inputs, Form(**form))
        self.set_shape(shape)

    @torch.no_grad()
    def conditioned(self, encoding: Encoding, shape: Shape) -> "Population":
        """The population with a ``shape`` of its own inputs, given other covariates instead.

        Those that it has keep their effects, and the new ones start with none.
        """
        roles = {
            name: {key: column[key] for key in ("log", "sites") if key in column}
            for name, column in encoding.columns.items()
        }
        with aside():
            options = self.options | {"covariates": roles}
            twin = Population([*self.sites.values()], encoding, options)
        old, extra = self.encoding.terms, self.inputs - self.encoding.width
        rows = [old.index(x) if x in old else -1 for x in encoding.terms]
        rows += range(len(old), len(old) + extra)

        def moved(slopes: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(slopes, (0, 0, 0, 1))
            return padded[rows[: len(slopes) + encoding.width - len(old)]]

        wider = Shape(self.width, twin.inputs, shape.form)
        for name, weights in wider.unpack().items():
            given = shape.unpack()[name]
            weights.copy_(moved(given) if name in ("slope", "fan") else given)
        twin.to(self.loc).set_shape(wider)
        for odds, given in zip(twin.odds, self.odds, strict=True):
            odds.copy_(torch.cat([given[:1], moved(given[1:])]))
        if twin.shared is not None and self.shared is not None:
            twin.shared.copy_(self.shared)
        return twin

    @staticmethod
    def restore(description: dict[str, Any]) -> "Population":
        sites = [Site(**site) for site in description["sites"]]
        with aside():
            twin = Population(sites, Encoding(description["covariates"]), description["options"])
        twin.take_form(description.get("shape"))
        return twin.to(getattr(torch, description["dtype"]))


def covariate_columns(populations: Sequence[Population]) -> dict[str, dict[str, Any]]:
    """The `Encoding` of each covariate on which any of them is conditional."""
    return {k: x for population in populations for k, x in population.encoding.columns.items()}


def class_log_probs(inputs: Tensor, weight: Tensor) -> Tensor:
    """Log odds are linear in the covariates and earlier choices. ``weight`` may be batched."""
    return (weight[..., 0, :] + (inputs[:, None] @ weight[..., 1:, :])[:, 0]).log_softmax(1)


class _Classes(nn.Module):
    """The weights of one categorical choice."""

    def __init__(self, logits: Tensor, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.cat([logits[None], torch.zeros(inputs, len(logits))]))
