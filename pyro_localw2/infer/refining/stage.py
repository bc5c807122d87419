"""Maximise the marginal likelihood over the population's shape and weights, and shared values."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from pyro import poutine

from ..._process import default_device, seeded
from ...likelihood.applicability import OutOfReach, missing_likelihood
from ...likelihood.joint import Joint
from ...likelihood.marginal import Marginal
from ...likelihood.modes import Patches, climb, distinct
from ...likelihood.parameters import Parameters
from ...likelihood.terms import WHILE_SEARCHING, Broad, unsupported
from ...model.bound import BoundModel
from ...model.columns import labels
from ...model.decentring import eta_of
from ...model.params import belongs_to_module
from ...model.study import Study, join
from ...population.population import Population
from ...population.shapes import Form
from ...settings import SETTINGS
from ..levels.models import levels_of
from ..notices import Notices, listed
from .hyperparameters import wants_correlations
from .ladder import Ladder, Rung, reformed
from .maximum import History, finished, unbarred
from .nested import maximised
from .probing import sanest, set_units
from .spelling import Spelling, above, is_redundant, knowing_moves, of_the_model
from .starts import (
    at_priors,
    centre_and_spread,
    find_basins,
    like_draws,
    plausibility,
    same_basin,
    searched,
    settle,
    with_spreads_restored,
)
from .unusual import Unusual


@contextmanager
def quietly() -> Iterator[None]:
    """On the CPU, out of sight of Pyro's handlers, and with the same random numbers each time."""
    with seeded(0), torch.no_grad(), poutine.block(), default_device("cpu"):
        yield


def joint_of(
    bound: BoundModel, populations: list[Population], ranks: int = 1, insist: bool = False
) -> Joint:
    """The model's likelihood, or `OutOfReach` with the reason why this stage does not apply."""
    kinds, run = [population.options for population in populations], bound.plain
    if any(x["kind"] == "published" for x in kinds):
        raise OutOfReach("the published network is trained as it was published")
    if any(x.get("entropy") or x.get("moment") for x in kinds):
        raise OutOfReach("a likelihood would undo the particles' entropy= or moment=")
    if reason := missing_likelihood(bound, filtered=True):
        raise OutOfReach(reason)
    if run.subjects < run.nodes[bound.plate]["fn"].size:
        raise OutOfReach("the model subsamples by itself, where fit(batch_size=...) would do")
    owned = {name for population in populations for name in population.sites}
    if drawn := [x["name"] for x in run.latent(False) if x["name"] not in owned]:
        raise OutOfReach(f"the shared sites {drawn} are drawn afresh in each run")
    params = {name: x["value"] for name, x in run.nodes.items() if x["type"] == "param"}
    network = sum(x.numel() for name, x in params.items() if belongs_to_module(name, x))
    if network > SETTINGS.most_weights and not insist:
        raise OutOfReach(
            f"a network of {network:,} weights has no one maximum, so it needs refine=True"
        )
    shared = sum(x.numel() for x in params.values()) + sum(
        len(x.loc) - x.width for x in populations
    )
    shared -= sum(run.nodes[eta_of(x)]["value"].numel() for x in levels_of(bound.model).upper)
    own = sum(
        run.value_of(x)[0, 0].numel() for x in run.latent(True) if not x["fn"].support.is_discrete
    )
    limits = (
        (own, SETTINGS.most_own, "values of its own for each subject"),
        (shared, SETTINGS.most_shared, "shared values and weights"),
    )
    for count, most, what in limits:
        if count > most:
            raise OutOfReach(f"the model has {count:,} {what}, and the limit is {most:,}")
    return Joint.of(bound, populations, ranks=ranks)


class Refinement:
    """`climb`, perhaps `add_generators` once transport has finished, and then `finish`."""

    def __init__(self, joint: Joint, notices: Notices, generators: bool) -> None:
        self.joint, self.notices, self.history = joint, notices, History()
        self.study = Study(joint.bound.plain.sites)
        self.gaussian = all(x.options.get("hidden") == [] for x in joint.populations)
        particles = joint.populations[0].options["kind"] == "particles"
        self.generators = "particles" if particles else "network"
        # A generator would let every covariate act on every site.
        linked = any(x.encoding.linked for x in joint.populations)
        # Until the end, the subjects' spread holds any groups', which would pass for a shape.
        self.nested = bool(levels_of(joint.bound.model).upper)
        self.may_generate = generators and not (self.gaussian or linked or self.nested)

    def climb(self, *, warm: bool, placed: bool, trained: bool) -> None:
        """Find the basin, and try the shapes. A ``warm`` refit keeps those that it starts with.

        One that is ``placed`` keeps only the basin. A generator is tried if it is ``trained``.
        """
        self._name_unsupported()
        joint = replace(self.joint, broad=WHILE_SEARCHING)  # no value may mislead the search
        pairs = list(zip(joint.populations, joint.covariates, strict=True))
        if warm or placed:
            start = Parameters.fitted(joint)
        else:
            form = Form(by_class=self.gaussian and joint.classes > 1)
            start = Parameters.of(joint, [like_draws(*pair, form) for pair in pairs])
        start.shared[above(joint)[0]] = 0
        if warm or placed:
            start.shared[:] *= set_units(start, of_the_model(joint))
        else:
            start.shared[above(joint)[1]] = 0
            start.shared[:] *= set_units(at_priors(start), of_the_model(joint))
            start = sanest(start, at_priors(start), of_the_model(joint))
        self.spelling = Spelling.of(start)
        start = knowing_moves(self.spelling.loosened(start), self.spelling.seen)
        basins: list[tuple[Marginal, np.ndarray | None]]
        if warm or placed:
            basins = [(searched(start, np.flatnonzero(joint.weights)), None)]
        else:
            basins = self._basins(start)
            if is_redundant(basin := basins[0][0]):  # a start may be where the model says nothing
                self.spelling = max(
                    self.spelling, Spelling.of(basin.at), key=lambda x: len(x.spare)
                )
        if held := self._holds_a_moment():
            self.may_generate = False
        tolerance = SETTINGS.refit_tolerance if warm and not placed else SETTINGS.tolerance
        climbed = [self._ladder(*each, warm, tolerance) for each in basins]
        best = min((x[0].best for x in climbed), key=lambda x: x.bic(x.merit))
        tied = sorted((x for x in climbed if x[0].ties(best)), key=lambda x: -plausibility(x[2]))
        (self.ladder, self.unusual, centre), *others = tied
        self.joint = self.ladder.best.fitted.marginal.at.joint
        for ladder, _, other in others:
            if not same_basin(centre, other):
                self._say_tied(self.ladder.best, ladder.best)
        if not (warm or self.gaussian or self.nested or held):
            if self.generators == "network":
                self.ladder.climb_others(self.unusual)
            if not wants_correlations(self.joint):
                self.ladder.drop_correlations()
            if trained:
                self.add_generators()

    @property
    def wants_transport(self) -> bool:
        """Whether the population may be one that only a fully trained generator can follow."""
        form = self.ladder.best.fitted.marginal.at.family.form
        plain = form is not None and not form.skewed and form.components == 1
        conditional = any(x.encoding.width for x in self.joint.populations)
        return self.may_generate and (conditional or not plain or self.generators == "particles")

    def add_generators(self) -> None:
        if self.may_generate and self.joint.layout.width:
            self.ladder.add_generators(self.generators, sure=self.generators == "particles")

    def finish(self, exactly: bool) -> Rung:
        """The chosen shape; ``exactly`` with the information that standard errors need."""
        rung = self._with_groups() if self.nested else self._finest(exactly)
        index = next(i for i, x in enumerate(self.ladder.rungs) if x is rung)
        rung = rung._replace(fitted=unbarred(rung.fitted))
        form = rung.fitted.marginal.at.family.form
        apart = form is None or form.components > 1
        self.unusual.tell(self.study, self.notices, apart, bool(self.joint.broad.share))
        self.ladder.rungs[index] = rung
        if knowledge := self.joint.knowledge:
            knowledge.check(rung.fitted.estimate)
            knowledge.name_conflicts(rung.fitted.top, self.notices)
        return rung

    def _finest(self, exactly: bool) -> Rung:
        """A shape may owe its lead to the integral's error, and lose it on finer rules."""
        ladder, done = self.ladder, list[Rung]()
        particles = self.generators == "particles" and self.joint.layout.width
        while True:
            rung = ladder.contenders[-1] if particles else ladder.best
            if any(rung is x for x in done):
                return rung
            note = self.history.of(f"{rung.name}, finished")
            fitted = finished(rung.fitted, ladder.tolerance, exactly, note=note)
            done.append(rung._replace(fitted=fitted))
            for rungs in (ladder.rungs, ladder.contenders):
                rungs[:] = [done[-1] if x is rung else x for x in rungs]

    def _with_groups(self) -> Rung:
        flat = self.ladder.best
        note = self.history.of(f"{flat.name}, finished")
        fitted = maximised(flat.fitted.marginal, self.ladder.tolerance, note=note)
        more = fitted.marginal.at.estimated - flat.fitted.marginal.at.estimated
        seen = np.union1d(fitted.marginal.at.used, np.append(*above(self.joint)))
        self.spelling = replace(self.spelling, seen=seen)
        self.ladder.rungs = [Rung(flat.name, flat.parameters + more, fitted)]
        return self.ladder.rungs[0]

    def _holds_a_moment(self) -> bool:
        """A free shape would meet a fixed mean, SD or correlation with a far tail of no subject."""
        names, fixed = self.joint.shared.names, getattr(self.joint.knowledge, "held", {})
        plain = {names[i] for i in np.setdiff1d(self.spelling.seen, self.spelling.moving)}
        return any(
            site not in plain if kind == "value" else kind.startswith(("sd", "correlation"))
            for (site, kind), value in fixed.items()
            if value or not kind.startswith("sd")
        )

    def _basins(self, start: Parameters) -> list[tuple[Marginal, np.ndarray | None]]:
        first, *others = find_basins(start, self.history)
        # Mirror images tie only once correlations are free, which is worth up to a nat a subject.
        least = first.surface.merit - 5 - len(first.surface.subjects) / 2
        rivals = [x for x in others[:1] if x.surface.merit > least]
        settled = [settle(basin, self.history) for basin in (first, *rivals)]
        restored = with_spreads_restored(settled[0], start)
        return [(x.surface, x.information) for x in settled] + [(x, None) for x in restored]

    def _ladder(
        self, basin: Marginal, information: np.ndarray | None, warm: bool, tolerance: float
    ) -> tuple[Ladder, Unusual, Parameters]:
        unusual, at, joint = Unusual.of(basin), basin.at, basin.at.joint
        self._check_possible(unusual.incalculable)
        if joint.runner.filter is not None:  # the modes show better how fine it must be
            points = np.zeros((len(joint), joint.layout.size))
            points[unusual.subjects] = unusual.modes.mean
            joint = joint.planned(points, at.shared)
        written = getattr(joint.bound.model, "as_written", False)
        share = 0.0 if written else float(unusual.wild.sum() / joint.measured.sum())
        joint = replace(joint, broad=Broad(share))
        start = replace(at.with_joint(joint), barrier=SETTINGS.barrier)
        ladder = Ladder(self.spelling, self.history, tolerance)
        if not warm:
            correlated = self.gaussian and all(x.options["correlated"] for x in joint.populations)
            fanned = self.gaussian and any(map(_fans, joint.populations))
            correlated &= joint.layout.width > 1
            start = reformed(
                start, correlated=correlated or wants_correlations(joint), fanned=fanned
            )
        start = self.spelling.pinned(start)
        start = knowing_moves(start, start.used) if joint.moving.any() and not warm else start
        if len(self.spelling.spare):
            first = searched(start, basin.subjects)
            if unusual.far.any():
                unusual = Unusual.of(searched(start.with_joint(at.joint), basin.subjects))
        else:
            first = Marginal.of(
                start, distinct(climb(start, Patches.joined(basin.patches, unusual.modes), 25))
            )
        same = start.family.form == at.family.form and not len(self.spelling.spare)
        ladder.add(
            first, information if same else None, None if start.family.form else self.generators
        )
        if not (warm or self.gaussian):
            pairs = zip(joint.populations, joint.covariates, strict=True)
            classes = joint.classes > 1
            ladder.climb_gaussians([like_draws(*x, Form(by_class=True)) for x in pairs if classes])
        return ladder, unusual, at

    def _name_unsupported(self) -> None:
        if (zeros := join([unsupported(site) for site in self.study.sites], False)).any():
            self.notices.say(
                "unsupported",
                "{details} is not positive, so its noise "
                f"cannot make it. {int(zeros.sum())} such value(s) count as mistakes, and say "
                "nothing of the parameters. If they are below a limit, give the data lower=; or "
                "use noise that reaches zero.",
                details=[self.study.locate(*zeros.nonzero()[0].tolist())],
            )

    def _check_possible(self, subjects: np.ndarray) -> None:
        if len(subjects):
            self.notices.say(
                "impossible",
                "The likelihood of subject(s) {subjects} cannot be computed, so this is the "
                "transport fit. Look for a design that the solver fails on, or for a noise that "
                "is exactly 0.",
                map(self.study.subject, subjects),
            )
            raise OutOfReach(f"the likelihood of {len(subjects)} subject(s) cannot be computed")

    def _say_tied(self, best: Rung, other: Rung) -> None:
        first, second = (x.fitted.estimate for x in (best, other))
        if not same_basin(first, second):
            self.notices.say(
                "tie",
                f"Two different solutions fit equally well: {_medians(first)}, with a "
                f"log-likelihood of {best.fitted.value:.1f}; and {_medians(second)}, with "
                f"{other.fitted.value:.1f}. The first is reported, as it is nearer the priors. "
                "Centre them on the one that you believe, or rule the other out.",
            )


def _fans(population: Population) -> bool:
    return bool(population.inputs) and not population.encoding.linked


def _medians(at: Parameters) -> str:
    centre, words = torch.from_numpy(centre_and_spread(at)[0]), []
    with at.joint.shared.at(at.shared) as values:
        for population, own in zip(at.joint.populations, at.family.coordinates, strict=True):
            values = population.constrain(centre[own]) | values
    for name, value in values.items():
        pairs = zip(labels(name, value.shape), value.flatten().tolist(), strict=True)
        words += [f"{label} {x:.3g}" for label, x in pairs]
    return listed(words, 20)
