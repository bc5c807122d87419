"""The shapes that a population may take, from the plainest up. The data choose, by BIC."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray as Array

from ...likelihood.marginal import Marginal
from ...likelihood.parameters import Family, Parameters
from ...population.gaussians import Gaussians
from ...population.mixture import fit_mixture
from ...population.shapes import Form, Shape
from ...settings import SETTINGS
from .maximum import Fitted, History, converge, informed
from .newton import HOPELESS, Maximum, maximise, positive
from .spelling import Spelling
from .starts import searched
from .unusual import Unusual


class Rung(NamedTuple):
    name: str
    parameters: int
    fitted: Fitted

    @property
    def merit(self) -> float:
        return self.fitted.value - self.fitted.marginal.at.pulled[0]

    def bic(self, value: float | None = None) -> float:
        subjects = self.fitted.marginal.at.joint.weights.sum()
        value = self.fitted.value if value is None else value
        return self.parameters * math.log(subjects) - 2 * value


class Screened(NamedTuple):
    """A population's likelihood on another's nodes. It needs no solve, and cannot move far."""

    marginal: Marginal

    @property
    def objective(self) -> tuple[float, Array]:
        return self.marginal.objective

    @property
    def noise(self) -> tuple[float, float]:
        return self.marginal.noise[0], 0.0

    def information(self) -> Array:
        scatter, (count, size) = self.marginal.scatter(), self.marginal.scores.shape
        floor = 0.1 + scatter.diagonal() * size / count / 10
        return scatter + np.diag(floor + self.marginal.at.penalty()[2])

    def moved(self, step: Array) -> "Screened":
        return Screened(self.marginal.reweighed(self.marginal.at.moved(step)))


@dataclass(eq=False)
class Ladder:
    """A rung is fitted only as far as it has a chance of being chosen."""

    spelling: Spelling
    history: History
    tolerance: float
    rungs: list[Rung] = field(default_factory=list)
    contenders: list[Rung] = field(default_factory=list)
    """Those that were fitted to the end."""

    @property
    def best(self) -> Rung:
        return min(self.contenders, key=Rung.bic)

    def ties(self, rung: Rung) -> bool:
        """A mirror image may need a correlation more or fewer, to be the same population."""
        highest = max(x.merit for x in self.contenders)
        near = self.best.bic(self.best.merit) <= rung.bic(rung.merit) + 2 * SETTINGS.tie
        return near or highest > rung.merit - SETTINGS.tie

    def add(
        self,
        start: Marginal,
        information: Array | None = None,
        name: str | None = None,
        more: int = 0,
        sure: bool = False,
    ) -> None:
        """On its own nodes. It counts ``more`` parameters than it has."""
        plain, start, name = start, informed(start), name or str(start.at.family.form)
        count = start.at.estimated + more + bool(start.at.joint.broad.share)
        information = information if start is plain else None
        least = self.best.bic() if self.contenders and not sure else math.inf

        def hopeless(here: Marginal, gain: float) -> bool:
            doubt = 3 * here.noise[1] + (len(here.subjects) / 20 if here.coarse else 0)
            most = here.log_likelihood + 3 * gain + doubt
            return count * math.log(here.counts.sum()) - 2 * most > least + SETTINGS.tie

        fitted = converge(
            start, self.tolerance, information, note=self.history.of(name), give_up=hopeless
        )
        self.rungs.append(Rung(name, count, fitted))
        self.contenders += self.rungs[-1:] * (fitted.top.reason != HOPELESS)

    def try_out(
        self, at: Parameters, name: str | None = None, more: int = 0, sure: bool = False
    ) -> None:
        """Unless it is ``sure`` of a chance, on the best rung's nodes first."""
        best, name = self.best, name or str(at.family.form)
        nodes, pinned = best.fitted.marginal, replace(at.family, pins=self.spelling.pins)
        if len(pinned.free) == len(nodes.at.free) and at.family.form and not sure:
            return  # shared values stand for all that it would add
        start = nodes.reweighed(replace(self.spelling.loosened(at), used=at.used[:0]))
        note = self.history.of(f"{name}, screened")
        effective = nodes.effective / 2

        def strained(here: Screened, gain: float) -> bool:  # it would go on to fit single nodes
            return here.marginal.effective < effective

        top = maximise(
            Screened(start),
            SETTINGS.search_tolerance / 4,
            cost=math.inf,
            steps=25,
            note=note,
            give_up=strained,
        )
        count = len(pinned.free) + len(self.spelling.seen) + more + bool(at.joint.broad.share)
        count -= len(nodes.at.vector) - nodes.at.estimated
        screened = Maximum(top.surface.marginal, *top[1:])
        rung = Rung(name, count, best.fitted._replace(top=screened._replace(gain=math.inf)))
        gain = screened.surface.log_likelihood - nodes.log_likelihood
        form = at.family.form
        gaussian = form and not form.skewed and form.components == 1
        if gaussian and len(nodes.subjects) > 2 * len(start.at.free):
            # A score test sees beyond the nodes.
            score, information = start.objective[1], positive(Screened(start).information())
            gain = max(gain, float(score @ np.linalg.solve(information, score)) / 2)
        if not sure and rung.bic(best.fitted.value + SETTINGS.promising * gain) > best.bic():
            self.rungs.append(rung)
            return
        at = self.spelling.pinned(at if sure else screened.surface.at)
        known = None if len(self.spelling.spare) else nodes.patches.best(at.joint.classes)
        on_its_own = searched(at, nodes.subjects, known if form and form.components == 1 else None)
        self.add(on_its_own, name=name, more=more, sure=name == "particles")

    def climb_gaussians(self, by_class: list[Shape]) -> None:
        """Add one freedom at a time. ``by_class`` has transport's slopes in the classes."""
        populations = self.best.fitted.marginal.at.joint.populations
        if any(x.classes and x.width for x in populations):
            self.try_out(self.best.fitted.marginal.at.with_parts([*by_class]), sure=True)
        if any(x.width > 1 for x in populations):
            self.try_out(reformed(self.best.fitted.marginal.at, correlated=True))
        form = cast(Form, self.best.fitted.marginal.at.family.form)
        conditional = [x.encoding.width and not x.encoding.linked for x in populations if x.width]
        if any(conditional) or (conditional and form.by_class):
            self.try_out(reformed(self.best.fitted.marginal.at, fanned=True))

    def climb_others(self, unusual: Unusual | None) -> None:
        """Those with at most one parameter for every two subjects, which could fit anything."""
        gaussian = self.best.fitted.marginal
        if len(gaussian.at.family.parts) > 1 or not (width := gaussian.at.joint.layout.width):
            return
        offsets = torch.from_numpy(gaussian.each("means")[:, :width])
        if apart := unusual is not None and unusual.far.any():
            assert unusual is not None
            self.try_out(_apart(gaussian.at, unusual), sure=True)
        for components in (2, 1, 3)[bool(apart) :]:
            start = reformed(gaussian.at, skewed=components == 1, components=components)
            if 2 * len(start.free) <= len(offsets):
                clusters = fit_mixture(offsets, components)
                self.try_out(start if components == 1 else _split(gaussian.at, clusters, offsets))
        chosen = cast(Form, (at := self.best.fitted.marginal.at).family.form)
        if chosen.components > 1 and width > 1:  # clusters hide or mimic correlation
            self.try_out(reformed(at, correlated=not chosen.correlated))

    def drop_correlations(self) -> None:
        """Set apart each site that the data hardly show, unless its correlations earn their BIC.

        Chance ones would widen its spread. They do a site that is well shown no harm.
        """
        while True:
            best, at = self.best, self.best.fitted.estimate
            form, width = at.family.form, at.joint.layout.width
            if form is None or form.skewed or form.components > 1 or len(at.family.parts) > 1:
                return
            coupled = np.flatnonzero(form.coupled(width))
            if len(coupled) < 3 or np.tril(at.family.pins.pair, -1).any():
                return
            evidence, shown = _correlation_tests(at, best.fitted.top.information, coupled)
            evidence[shown > SETTINGS.hardly_shown] = np.inf
            price = (len(coupled) - 1) * math.log(at.joint.weights.sum())
            if evidence.min() > SETTINGS.promising * price:
                return
            start = reformed(at, apart=(*form.apart, int(coupled[evidence.argmin()])))
            nodes = best.fitted.marginal
            self.add(searched(start, nodes.subjects, nodes.patches.best(at.joint.classes)))
            if self.best is best:
                return

    def add_generators(self, name: str, sure: bool) -> None:
        """What transport has trained, free to shift and stretch.

        It counts as many parameters as the skewed shape, since on Gaussian data it gains as much,
        and two more for each site and covariate, for the bends that it is free to follow; and at
        least as many as the best shape, which it may only imitate.
        """
        at = self.best.fitted.marginal.at
        populations, pins = at.joint.populations, self.spelling.pins
        start = replace(Parameters.fitted(at.joint), shared=at.shared, used=at.used)
        if len(self.spelling.spare):  # transport has its own division between site and shared value
            start = replace(start, family=replace(start.family, pins=pins))
        form = Form(correlated=True, by_class=True, fanned=True, skewed=True)
        like = Family(at.joint, [Shape(x.width, x.inputs, form) for x in populations], pins)
        more = len(like.free) + sum(2 * x.width * x.encoding.width for x in populations)
        self.rungs, self.contenders = (
            [x for x in each if x.name != name] for each in (self.rungs, self.contenders)
        )
        more = max(more, len(self.best.fitted.marginal.at.free))
        self.try_out(start, name, more - len(replace(start.family, pins=pins).free), sure)


def _correlation_tests(at: Parameters, information: Array, coupled: Array) -> tuple[Array, Array]:
    """For each of these coordinates, Wald's statistic of its covariances with the others; and the
    information on its variance, as a share of what the subjects' exact values would give."""
    places = at.family.places[0]

    def covariance(at: Parameters) -> Array:
        root = np.tril(at.placed[places["mix"]], -1) + np.diag(np.exp(at.placed[places["log_sd"]]))
        return (root @ root.T)[np.ix_(coupled, coupled)]

    here, doubt = covariance(at), np.linalg.inv(positive(information))
    slopes = np.stack([covariance(at.moved(x)) - here for x in 1e-5 * np.eye(len(doubt))], 2) / 1e-5
    tests = []
    for i in range(len(coupled)):
        values, jacobian = np.delete(here[i], i), np.delete(slopes[i], i, 0)
        tests.append(values @ np.linalg.pinv(jacobian @ doubt @ jacobian.T) @ values)
    own = slopes.diagonal() / here.diagonal()
    exact = 2 / at.joint.weights.sum()
    return np.array(tests), exact / (own * (doubt @ own)).sum(0).clip(1e-300)


def reformed(at: Parameters, **changes: Any) -> Parameters:
    """The same point, with other freedoms."""
    shapes = [cast(Shape, part) for part in at.parts()]
    return at.with_parts([x.with_form(replace(x.form, **changes)) for x in shapes])


def _split(gaussian: Parameters, clusters: Gaussians, offsets: torch.Tensor) -> Parameters:
    """A mixture whose components start at clusters of the subjects' posterior means."""
    shape = cast(Shape, gaussian.parts()[0])
    mixture = shape.with_form(replace(shape.form, components=clusters.mean.shape[1]))
    w = mixture.unpack(mixture.weights.data)
    sd = (w["mix"].tril(-1) + w["log_sd"].exp().diag()).norm(dim=1)
    unexplained = (sd.square() - offsets.var(0)).clamp(min=0)
    widths = (
        ((clusters.root[0].square().sum(-1) + unexplained / 2).sqrt() / sd).clamp(min=0.1).log()
    )
    w["mean"] += clusters.mean[0, 0]
    w["offset"].copy_(clusters.mean[0, 1:] - clusters.mean[0, 0])
    w["logit"].copy_(clusters.log_weight[0, 1:] - clusters.log_weight[0, 0])
    w["stretch"].copy_(widths[1:] - widths[0])
    w["log_sd"] += widths[0]
    w["mix"] *= widths[0].exp()[:, None] / 2
    return gaussian.with_parts([mixture], gaussian.family.pins.none(shape.width))


def _apart(gaussian: Parameters, unusual: Unusual) -> Parameters:
    """A mixture of the bulk, and of a small component that covers the subjects far from it."""
    width, (units, points, roots, _) = gaussian.joint.layout.width, unusual.modes
    offsets = torch.from_numpy(points - gaussian.gaussians(units).mean[:, 0].numpy())[:, :width]
    bulk, far = offsets[~unusual.far], offsets[unusual.far]
    own = bulk.var(0) + torch.from_numpy(np.square(roots[~unusual.far, :width]).sum(2).mean(0))
    variances = torch.stack([own, own + far.var(0, correction=0)])
    shares = torch.tensor([[len(bulk), len(far)]]).double().log()
    means = torch.stack([bulk.mean(0), far.mean(0)])
    return _split(
        gaussian, Gaussians(shares, means[None], variances.sqrt().diag_embed()[None]), 1e3 * offsets
    )
