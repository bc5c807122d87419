"""A population of parameters that can be drawn from without a model."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Transform

from .covariates import Encoding
from .networks import Generator, Network, PublishedNetwork
from .particles import Particles
from .sites import Site
from .supports import transform_onto

SUMMARY_DRAWS = 20_000
_EXP_LIMIT = 80.0  # exp(89) overflows float32
_POSITIVE = {"kind": "greater_than", "bounds": [0.0]}
_GENERATORS: dict[str, Any] = {
    "network": Network,
    "published": PublishedNetwork,
    "particles": Particles,
}


class Draw(NamedTuple):
    values: dict[str, Tensor]
    """Each per-subject site, ``(count, *shape)``."""
    log_weight: Tensor | None
    """``(count,)`` log probability of the choices that a gradient cannot pass through."""
    standard: Tensor


class Population(nn.Module):
    """The shared values, the class probabilities and the generator of the continuous sites.

    The generator works in unconstrained space, in units of the prior: 0 is its median and 1 its
    SD. Classes are drawn first, and are among the generator's inputs.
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
        inputs = encoding.width
        for site in self.discrete:
            for logits in torch.tensor(site.loc).view(-1, site.free_shape[-1]):
                self.classes.append(_Classes(logits, inputs))
                inputs += len(logits)
        self.generator: Generator | None = None
        if self.width:
            settings = {name: value for name, value in options.items() if name != "kind"}
            self.generator = _GENERATORS[options["kind"]](self.width, inputs, **settings)
        self.rate = 1.0
        self._transforms: dict[Any, Transform] = {}

    def draw(self, count: int, inputs: Tensor | None = None) -> Draw:
        """``count`` subjects' parameters, differentiable in the weights."""
        inputs = self.loc.new_zeros(count, 0) if inputs is None else inputs.to(self.loc)
        values, weights, choosers = {}, [], iter(self.classes)
        for site in self.discrete:
            labels = []
            for _ in range(math.prod(site.shape)):
                label, log_weight, inputs = next(choosers)(inputs)
                labels.append(label)
                weights.append(log_weight)
            value = torch.stack(labels, 1).view(count, *site.shape)
            values[site.name] = value.to(self.loc) if site.support["kind"] == "bernoulli" else value
        standard = inputs[:, :0]
        if self.generator is not None:
            standard, log_weight = self.generator(inputs)
            values |= self.constrain(standard)
            weights += [] if log_weight is None else [log_weight]
        return Draw(values, torch.stack(weights).sum(0) if weights else None, standard)

    def constrain(self, standard: Tensor) -> dict[str, Tensor]:
        """The continuous per-subject sites, from the generator's ``(count, width)`` output."""
        if self.options["kind"] == "published":
            parts = standard.split([len(site.loc) for site in self.varying], -1)
            pairs = zip(self.varying, parts, strict=True)
            return {site.name: part.reshape(-1, *site.free_shape) for site, part in pairs}
        free = torch.addcmul(self.loc[: self.width], self.scale[: self.width], standard)
        return self._onto_supports(self.varying, free)

    def standard(self, count: int) -> Tensor:
        """``(count, width)`` outputs of the generator, for typical covariates."""
        return self.draw(count, self.encoding.typical(count)).standard

    def advance(self) -> None:
        if self.generator is not None:
            self.generator.advance(self._chart, self.rate)

    def _chart(self, standard: Tensor) -> tuple[Tensor, Tensor]:
        values, volume = self.constrain(standard), standard.new_zeros(len(standard))
        for name, value in values.items():
            onto = self.transform(name)
            volume = volume + onto.log_abs_det_jacobian(onto.inv(value), value).reshape(
                len(value), -1
            ).sum(1)
        return torch.cat([value.reshape(len(value), -1) for value in values.values()], 1), volume

    def shared_values(self) -> dict[str, Tensor]:
        if self.shared is None:
            return {}
        free = torch.addcmul(self.loc[self.width :], self.scale[self.width :], self.shared)
        return self._onto_supports(self.common, free)

    @torch.no_grad()
    def set_shared(self, values: dict[str, Tensor]) -> None:
        """Give these shared sites these values. Other names are another population's."""
        start = 0
        for site in self.common:
            part = slice(start, start := start + len(site.loc))
            if site.name in values and self.shared is not None:
                free = self.transform(site.name).inv(values[site.name]).flatten()
                standard = (free - self.loc[self.width :][part]) / self.scale[self.width :][part]
                self.shared[part] = standard.where(standard.isfinite(), self.shared[part])

    @torch.no_grad()
    def sample(self, count: int, inputs: Tensor | None = None) -> dict[str, Tensor]:
        """``count`` draws of every site, in the model's order; a shared one repeats its value."""
        values = self.draw(count, self.encoding.typical(count) if inputs is None else inputs).values
        values |= {k: x.expand(count, *x.shape).clone() for k, x in self.shared_values().items()}
        return {name: values[name] for name in self.sites}

    def transform(self, name: str) -> Transform:
        """The map from unconstrained space onto a continuous site's support."""
        key = name, self.loc.dtype, self.loc.device
        if key not in self._transforms:
            self._transforms[key] = transform_onto(self.sites[name].support, self.loc)
        return self._transforms[key]

    def describe(self) -> dict[str, Any]:
        """All but the weights, as plain data."""
        return {
            "sites": [asdict(site) for site in self.sites.values()],
            "covariates": self.encoding.columns,
            "options": self.options,
            "dtype": str(self.loc.dtype).removeprefix("torch."),
        }

    @staticmethod
    def restore(description: dict[str, Any]) -> "Population":
        sites = [Site(**site) for site in description["sites"]]
        with torch.random.fork_rng():
            twin = Population(sites, Encoding(description["covariates"]), description["options"])
        return twin.to(getattr(torch, description["dtype"]))

    def _onto_supports(self, sites: list[Site], free: Tensor) -> dict[str, Tensor]:
        if all(not site.free_shape and site.support == _POSITIVE for site in sites):
            parts = free.clamp(-_EXP_LIMIT, _EXP_LIMIT).exp().unbind(-1)  # the usual case, at once
            return {site.name: part for site, part in zip(sites, parts, strict=True)}
        values = {}
        for site, part in zip(sites, free.split([len(s.loc) for s in sites], -1), strict=True):
            part = part.reshape(free.shape[:-1] + torch.Size(site.free_shape))
            if site.support["kind"] not in ("real", "ordered_vector"):
                part = part.clamp(-_EXP_LIMIT, _EXP_LIMIT)
            values[site.name] = self.transform(site.name)(part)
        return values


class _Classes(nn.Module):
    """One categorical choice, whose log odds are linear in the covariates and earlier choices."""

    def __init__(self, logits: Tensor, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.cat([logits[None], torch.zeros(inputs, len(logits))]))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_probs = torch.addmm(self.weight[0], inputs, self.weight[1:]).log_softmax(1)
        probs = log_probs.detach().exp()
        label = probs.multinomial(1)
        centred = torch.zeros_like(probs).scatter_(1, label, 1.0) - probs
        return label[:, 0], log_probs.gather(1, label)[:, 0], torch.cat([inputs, centred], 1)
