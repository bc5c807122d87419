"""Draws from each subject's posterior, and its marginal likelihood."""

import math
from typing import NamedTuple

import torch
from pyro.poutine import Trace
from torch import Tensor

from ..infer.supports import describe_support
from .mixture import Mixture, fit_mixture
from .reading import is_positive, log_density, log_likelihood
from .running import Runner, Values, kept_sites, own_values
from .tempering import Particles, effective_size, resample, temper

_PROPOSALS = 8
"""Importance sampling draws this many times as many as it returns."""
_ENOUGH = 0.25
"""The weights have collapsed when their effective size is below this share of the draws."""
_FEWEST = 16
_SUBJECTS_AT_ONCE = 64
_LIKELIHOOD, _PRIOR = " likelihood", " prior"


class Sampled(NamedTuple):
    values: Values
    """``(N, draws, ...)``, equally weighted."""
    log_likelihood: Tensor
    effective: Tensor
    tempered: Tensor


def posterior(runner: Runner, draws: int) -> Sampled:
    sampler = _Sampler(runner, draws)
    parts = [sampler.subjects(rows) for rows in runner.everyone.split(_SUBJECTS_AT_ONCE)]
    values = {name: torch.cat([part.values[name] for part in parts]) for name in parts[0].values}
    return Sampled(values, *(torch.cat(x) for x in list(zip(*parts, strict=True))[1:]))


class _Sampler:
    def __init__(self, runner: Runner, draws: int) -> None:
        self.runner, self.draws = runner, draws
        self.kept = kept_sites(runner, runner.probe())
        self.owned = [x for each in runner.fit._populations for x in each.varying + each.discrete]
        self.movable = [name for name, x in self.kept.items() if not x["fn"].support.is_discrete]
        self.width = sum(each.width for each in runner.fit._populations)
        self.common: tuple[Mixture, Values] | None = None

    def subjects(self, rows: Tensor) -> Sampled:
        found = self._importance(rows)
        enough = max(_ENOUGH * self.draws, _FEWEST)
        collapsed = (found.effective < enough) & found.log_likelihood.isfinite()
        if collapsed.any() and (self.width or self.movable):
            values, evidence, distinct = self._tempered(rows[collapsed.cpu()])
            for name, value in values.items():
                found.values[name][collapsed] = value
            found.log_likelihood[collapsed], found.effective[collapsed] = evidence, distinct
            found.tempered[collapsed] = True
        return found

    def _run(self, rows: Tensor, count: int, values: Values | None) -> Values:
        """``count`` runs of each of ``rows``; values in and out are ``(rows, count, ...)``."""
        flat = None if values is None else {name: x.flatten(0, 1) for name, x in values.items()}
        found = self.runner.map(self._read, rows.repeat_interleave(count), flat)
        return {name: x.unflatten(0, (len(rows), count)) for name, x in found.items()}

    def _read(self, trace: Trace, plate: str) -> Values:
        values, likelihood = own_values(trace, plate), log_likelihood(trace, plate)
        kept = [trace.nodes[name] for name in self.kept]
        prior = log_density(kept, plate) if kept else torch.zeros_like(likelihood)
        names = [*(site.name for site in self.owned), *self.kept]
        return {name: values[name] for name in names} | {_LIKELIHOOD: likelihood, _PRIOR: prior}

    def _importance(self, rows: Tensor) -> Sampled:
        count = _PROPOSALS * self.draws
        found = self._run(rows, count, None)
        log_weight, _ = found.pop(_LIKELIHOOD), found.pop(_PRIOR)
        index = torch.arange(len(rows))[:, None], resample(log_weight, self.draws)
        evidence, effective = log_weight.logsumexp(1) - math.log(count), effective_size(log_weight)
        values = {name: value[index] for name, value in found.items()}
        return Sampled(values, evidence, effective, torch.zeros_like(evidence, dtype=torch.bool))

    def _tempered(self, rows: Tensor) -> tuple[Values, Tensor, Tensor]:
        mixture, labels = self._mixture(rows)
        standard, classes = mixture.sample(len(rows), self.draws)
        values = self._constrained(standard) | {name: x[classes] for name, x in labels.items()}
        first = self._run(rows, self.draws, values)
        logs = {k: is_positive(describe_support(self.kept[k]["fn"].support)) for k in self.movable}
        free = [(first[k].log() if log else first[k]) for k, log in logs.items()]
        free = [standard, *(x.reshape(len(rows), self.draws, -1).double() for x in free)]
        widths, fixed = [x.shape[-1] for x in free], [*labels, *self.kept.keys() - logs.keys()]

        def values_at(active: Tensor, points: Tensor, origin: Tensor) -> tuple[Values, Tensor]:
            own, *others = points.split(widths, -1)
            prior = mixture.log_density(active, own, classes[active[:, None], origin])
            values = self._constrained(own) | {k: first[k][active[:, None], origin] for k in fixed}
            for (name, log), part in zip(logs.items(), others, strict=True):
                value = (part.exp() if log else part).to(first[name])
                values[name] = value.reshape(*origin.shape, *first[name].shape[2:])
                prior = prior + part.sum(-1) * log
            return values, prior

        def target(active: Tensor, points: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
            values, prior = values_at(active, points, origin)
            found = self._run(rows[active.cpu()], self.draws, values)
            return prior + found[_PRIOR], found[_LIKELIHOOD]

        points, everyone = torch.cat(free, -1), torch.arange(len(rows), device=classes.device)
        origin = torch.arange(self.draws, device=classes.device).repeat(len(rows), 1)
        prior = values_at(everyone, points, origin)[1] + first[_PRIOR]
        evidence = temper(target, Particles(points, origin, prior, first[_LIKELIHOOD]))
        distinct = 1 + (points[..., 0].sort(1).values.diff() > 0).sum(1)
        return values_at(everyone, points, origin)[0], evidence, distinct.double()

    def _constrained(self, standard: Tensor) -> Values:
        values = self.runner.constrain(standard.flatten(0, 1))
        return {name: x.unflatten(0, standard.shape[:2]) for name, x in values.items()}

    def _mixture(self, rows: Tensor) -> tuple[Mixture, Values]:
        """A density for the generators' output, and the discrete sites' values in each class."""
        conditional = any(inputs is not None for inputs in self.runner.inputs)
        if self.common is not None:
            return self.common
        rows, count, sizes = (rows, 4096, (1, 4)) if conditional else (rows[:1], 16384, (1, 4, 16))
        draws = self.runner.draws(rows.repeat_interleave(count))
        standard = torch.cat([draw.standard for draw in draws], 1).double()
        values = {name: x for draw in draws for name, x in draw.values.items()}
        labels = {site.name: values[site.name] for site in self.owned if site.discrete}
        classes = standard.new_zeros(len(standard), dtype=torch.long)
        for column in (x for label in labels.values() for x in label.reshape(len(label), -1).T):
            classes = (classes * (int(column.max()) + 1) + column.long()).unique(False, True)[1]
        example = classes.new_zeros(int(classes.max()) + 1)
        example[classes] = torch.arange(len(classes), device=classes.device)
        shape = len(rows), count
        mixture = fit_mixture(standard.view(*shape, self.width), classes.view(shape), sizes)
        found = mixture, {name: label[example] for name, label in labels.items()}
        self.common = None if conditional else found
        return found
