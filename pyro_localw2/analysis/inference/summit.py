"""The likelihood of a fit, set up again at its maximum; and the same model spelled otherwise."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from pyro.distributions import LogNormal, MultivariateNormal, Normal

from ...infer.autoguides import AutoGaussianPopulation
from ...infer.derived import learn
from ...infer.known import Known
from ...infer.notices import Notices
from ...infer.refining.knowledge import Knowledge
from ...infer.refining.maximum import Fitted as Top
from ...infer.refining.stage import Refinement, joint_of, quietly
from ...infer.result import Fit
from ...infer.stated import filled, set_shared
from ...likelihood.applicability import OutOfReach
from ...likelihood.joint import Joint
from ...model.bound import bind
from ...model.observations import unwrapped
from ...model.outcomes import class_probabilities
from ...model.plates import is_kept, is_occasion
from ...model.subjects import Data
from ...model.survey import survey, with_hyperparameters
from ...population.learned import Learned, source_of
from ...population.shapes import Form, Shape
from ..running import Fitted, running, subjects_of


@contextmanager
def needing_likelihood(what: str) -> Iterator[None]:
    try:
        yield
    except OutOfReach as error:
        raise ValueError(
            f"{what} needs a likelihood, and there is none to use: {error}. bootstrap gives "
            "intervals for any fit."
        ) from None


@contextmanager
def on_its_study(fit: Fit, data: Data, seed: int | None, what: str) -> Iterator[Fitted]:
    """A stated model has no study of its own, and takes any."""
    with running(fit, data, seed) as fitted, needing_likelihood(what):
        fit = fitted.fit
        if fit.likelihood is None and not fit.known.stated:
            raise OutOfReach(fit.unrefined)
        if not (fit.known.stated or fitted.is_the_study()):
            raise ValueError("The fit is of other measurements than data has. Fit these first.")
        yield fitted


def joint_with(fitted: Fitted, learned: Learned, known: Known, bayesian: bool = False) -> Joint:
    """Of copies of these populations."""
    populations, bound = deepcopy(learned.populations), fitted.bound
    if learned is not fitted.fit.learned:
        values = source_of(populations, bound.subjects.table)
        bound = bind(bound.model, bound.subjects, bound.kwargs, bound.plate, *values)
    joint = joint_of(bound, populations, insist=True).planned()
    with quietly():
        return replace(joint, knowledge=Knowledge.of(known, learned, joint, bayesian))


def summit(joint: Joint) -> tuple[Top, Refinement]:
    """The maximum that is nearest to the populations as they are, in the shape that they have."""
    refinement = Refinement(joint, Notices(held=True), generators=False)
    refinement.climb(warm=True, placed=True, trained=True)
    return refinement.finish(exactly=True).fitted, refinement


def respelled(
    fitted: Fitted, kept: Sequence[str], standardised: Sequence[str], form: Form
) -> Learned:
    """At the same shared values, with these sites left to the model, and these to their etas.

    The other sites start as the Gaussian nearest to them, which for a stated model is their prior.
    """
    bound, old = fitted.bound, fitted.fit.learned
    subjects = bound.subjects
    if subjects.table is not None and subjects.table.values is None:
        subjects = filled(bound.model, subjects, bound.kwargs)
    names = [name for each in old.populations for name in each.encoding.columns]
    guide = AutoGaussianPopulation(bound.model, plate=old.plate, keep_prior=kept, covariates=names)
    guide.standardised = standardised
    guide.prepare(*subjects.args, **bound.kwargs)
    population, draws = guide.population, old.typical(None)
    population.set_shape(Shape(population.width, population.inputs, form))
    if population.width and not fitted.fit.known.stated:
        population.imitate(draws)
        population.set_shape(population.shape and population.shape.with_form(form))
    set_shared(population, fitted.shared)
    values = source_of([population], subjects.table)
    bound = bind(bound.model, subjects, bound.kwargs, old.plate, *values)
    return learn(bound.model, [population], bound, *values, old.broad)


def estimable(fit: Any, data: Data) -> Fit:
    """A stated model with the freedoms that `fit` would give its Gaussian sites and its classes."""
    if not (isinstance(fit, Fit) and fit.known.stated):
        return fit
    given = subjects_of(fit, data)
    with running(
        fit, given.take(torch.arange(max(16, given.count)) % given.count), 0, design=True
    ) as fitted:
        bound, subjects = fitted.bound, fitted.bound.subjects
        if subjects.table is not None and subjects.table.values is None:
            subjects = filled(bound.model, subjects, bound.kwargs)
        hanging = with_hyperparameters(
            survey(bound.model, subjects.args, bound.kwargs, bound.plate)
        )
        sites = [x for x in bound.plain.latent(True) if not (is_kept(x) or is_occasion(x))]
        names = [x["name"] for x in sites if x["name"] in hanging or not _is_plain(x["fn"])]
        correlated = any(isinstance(unwrapped(x["fn"]), MultivariateNormal) for x in sites)
        return replace(fit, learned=respelled(fitted, (), names, Form(correlated)))


def _is_plain(prior: Any) -> bool:
    """Whether it is a Gaussian or a class, and the same for every subject."""
    base = unwrapped(prior)
    if isinstance(base, Normal | LogNormal):
        parts: list[torch.Tensor | None] = [base.loc, base.scale]
    else:
        parts = [class_probabilities(base)]
    return all(x is not None and bool((x == x[:1]).all()) for x in parts)
