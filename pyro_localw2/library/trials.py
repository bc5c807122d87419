"""One candidate's likelihood, as cheaply as a comparison allows.

It starts where its parent ended, has a Gaussian population, needs no transport and no standard
errors, and is left as soon as it cannot win.
"""

import itertools
import math
import time
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from .._process import ONE_AT_A_TIME
from ..data import Trajectories
from ..infer.autoguides import AutoGaussianPopulation
from ..infer.refining.maximum import climb_to_top, converge
from ..infer.refining.newton import EXHAUSTED, HOPELESS
from ..infer.refining.spelling import knowing_moves
from ..infer.refining.stage import joint_of, quietly
from ..likelihood.applicability import OutOfReach
from ..likelihood.joint import IMPOSSIBLE
from ..likelihood.marginal import Marginal
from ..likelihood.modes import Patches, climb, distinct, search
from ..likelihood.parameters import Parameters
from ..likelihood.terms import WHILE_SEARCHING, Broad
from ..model.bound import bind
from ..model.params import own_param_store
from ..model.subjects import Subjects
from ..population.learned import source_of
from ..population.shapes import Form, Shape
from ..settings import SETTINGS
from .models import Model

_TOLERANCE = 0.05
"""Of the log-likelihood: a twentieth of the least difference in BIC that matters."""
_MISTAKES = Broad(1e-4)
"""Every trial allows for a rare wrong value, so that none can choose the model."""
_NEW_SPREAD, _LEAST_SPREAD = 0.6, 0.2
"""In SDs of the prior. A spread that started near 0 would stay there."""


@dataclass(frozen=True)
class Outcome:
    """Plain data, which a checkpoint keeps. The last three are over the ``sites`` that vary."""

    log_likelihood: float = math.nan
    parameters: int = 0
    bic: float = math.inf
    note: str = ""
    seconds: float = 0.0
    values: dict[str, float] = field(default_factory=dict)
    sites: list[str] = field(default_factory=list)
    subjects: list[int] = field(default_factory=list)
    covariance: list[Any] = field(default_factory=list)
    """Of the population, in SDs of the priors."""
    means: list[Any] = field(default_factory=list)
    """``(n, d)``: of each subject's posterior, less the population's."""
    variances: list[Any] = field(default_factory=list)
    """``(n, d, d)``: of those posteriors."""


def attempt(
    model: Model, data: Trajectories, correlated: bool, parent: Outcome, bar: float
) -> Outcome:
    """It stops early if its BIC cannot come under ``bar``."""
    began = time.process_time()
    try:
        with ONE_AT_A_TIME, own_param_store(), quietly(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outcome = _climb(_start(model, data, correlated, parent), bar)
    except (OutOfReach, ValueError, RuntimeError, ArithmeticError) as error:
        outcome = Outcome(note=f"failed: {error}")
    return replace(outcome, seconds=time.process_time() - began)


def _start(model: Model, data: Trajectories, correlated: bool, parent: Outcome) -> Parameters:
    guide = AutoGaussianPopulation(model)
    guide.prepare(data)
    population = guide.population
    sites = population.labels
    covariance = np.eye(len(sites)) * _NEW_SPREAD**2
    here = [i for i, site in enumerate(sites) if site in parent.sites]
    there = [parent.sites.index(sites[i]) for i in here]
    if here:
        covariance[np.ix_(here, here)] = np.array(parent.covariance)[np.ix_(there, there)]
    variances = covariance.diagonal().clip(_LEAST_SPREAD**2)
    covariance *= 0.97 if correlated else 0  # just under 1, so that it has a root
    np.fill_diagonal(covariance, variances)
    root = torch.from_numpy(np.linalg.cholesky(covariance))
    shape = Shape(len(sites), 0, Form(correlated)).double()
    weights = shape.unpack(shape.weights.data)
    weights["log_sd"].copy_(root.diagonal().log())
    weights["mix"].copy_(root.tril(-1))
    subjects = Subjects.among((data,))
    bound = bind(model, subjects, {}, "subjects", *source_of([population], data))
    joint = replace(joint_of(bound, [population]), broad=_MISTAKES)
    used = np.arange(len(joint.shared))
    return knowing_moves(Parameters.of(joint, [shape], used), used)


def _modes(at: Parameters, subjects: np.ndarray) -> Patches:
    strict = at.with_joint(replace(at.joint, broad=WHILE_SEARCHING))
    return climb(at, search(strict, subjects, SETTINGS.search[0] // 2, 1), 10)


def _climb(at: Parameters, bar: float) -> Outcome:
    subjects, count = np.flatnonzero(at.joint.weights), len(at.vector)
    penalty = count * math.log(len(subjects))

    calls, slack = itertools.count(), len(subjects) * at.joint.layout.size / 40

    def hopeless(here: Marginal, gain: float) -> bool:
        """The first promises are too small, and the coarsest rule is too low."""
        most = here.log_likelihood + 5 * gain + 3 * here.noise[1] + slack * here.coarse
        return next(calls) > 1 and penalty - 2 * most > bar + SETTINGS.tie

    here = Marginal.of(at, _modes(at, subjects))
    for _ in range(3):  # a subject's mode may be left behind as the estimates move
        top = climb_to_top(here, 20 * _TOLERANCE, give_up=hopeless)
        at, known = top.surface.at, top.surface.patches
        here = Marginal.of(at, distinct(Patches.joined(_modes(at, subjects), known), most=2))
        if here.log_likelihood < top.surface.log_likelihood + SETTINGS.tie + here.noise[1]:
            break
    fitted = converge(here, _TOLERANCE, top.information, give_up=hopeless)
    marginal, at = fitted.marginal, fitted.estimate
    if not fitted.value > IMPOSSIBLE / 2:
        raise OutOfReach("the likelihood of some subjects cannot be computed")
    (population,), width = at.joint.populations, at.joint.layout.width
    typical = at.gaussians(subjects[:1]).merged()
    root, modes = typical.root[0, 0, :width].numpy(), marginal.patches.best(1).root[:, :width]
    with at.joint.shared.at(at.shared) as values:
        values = values | population.constrain(typical.mean[0, :, :width])
    notes = {HOPELESS: "stopped early", EXHAUSTED: "not converged"}
    return Outcome(
        fitted.value,
        count,
        penalty - 2 * fitted.value,
        notes.get(fitted.top.reason, ""),
        values={name: float(x) for name, x in values.items()},
        sites=population.labels,
        subjects=subjects.tolist(),
        covariance=(root @ root.T).tolist(),
        means=marginal.each("means")[:, :width].tolist(),
        variances=(modes @ modes.swapaxes(1, 2)).tolist(),
    )
