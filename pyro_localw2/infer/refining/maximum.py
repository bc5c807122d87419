"""Maximise on finer and finer rules, until more nodes would change nothing that matters."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ...likelihood.marginal import Marginal
from ...likelihood.parameters import Parameters
from ...settings import SETTINGS
from .newton import HOPELESS, Maximum, maximise, positive

_LINEARISATIONS = 8
_LEFT = 0.5
"""The most that a finer rule leaves of an error. Sobol's has four times the nodes."""


@dataclass(eq=False)
class History:
    """A row for each step of every maximisation."""

    rows: list[dict[str, Any]] = field(default_factory=list)

    def of(self, stage: str) -> Callable[..., None]:
        def note(here: Any, **row: Any) -> None:
            marginal: Marginal = getattr(here, "marginal", here)
            size = {"subjects": len(marginal.subjects), "nodes": marginal.nodes}
            self.rows.append(
                {"stage": stage, **size, "log_likelihood": marginal.log_likelihood, **row}
            )

        return note


class Fitted(NamedTuple):
    top: Maximum[Marginal]
    gaps: Array
    """How each subject's log-likelihood changed with its last rule."""
    moves: Array
    """``(n, P)``: how far that moved each estimate, in standard errors."""

    @property
    def error(self) -> float:
        return float(_total(self.gaps))

    @property
    def drift(self) -> float:
        """The integral's error in the estimates, in standard errors."""
        return _LEFT * float(_total(self.moves).max(initial=0))

    @property
    def marginal(self) -> Marginal:
        return self.top.surface

    @property
    def near(self) -> bool:
        """Whether the last step is so short that it can be taken unseen."""
        return self.top.gain < SETTINGS.refit_tolerance and abs(self.top.step).max(initial=0) < 0.2

    @property
    def estimate(self) -> Parameters:
        return self.marginal.at.moved(self.top.step * self.near)

    @property
    def value(self) -> float:
        score = self.marginal.counts @ self.marginal.scores
        rise = float(score @ self.top.step - self.top.gain) if self.near else 0.0
        return self.marginal.log_likelihood + rise

    @property
    def converged(self) -> bool:
        """Whether the score and the integral's error in it are small beside standard errors."""
        errors = np.sqrt(np.linalg.inv(positive(self.top.information)).diagonal())
        off = abs(self.top.step / errors).max(initial=0)
        return bool(self.top.gain < 1 and max(off, self.drift) < SETTINGS.converged)


def informed(marginal: Marginal) -> Marginal:
    """With the pull of whatever is known beside the data, as it is around this point."""
    knowledge = marginal.at.joint.knowledge
    if knowledge is None or knowledge.holds(marginal.at):
        return marginal
    return knowledge.imposed(marginal)


def climb_to_top(
    start: Any, tolerance: float, information: Array | None = None, **options: Any
) -> Maximum[Any]:
    """``information`` is near that of the start, with any pull that it has."""
    here = informed(start)
    for _ in range(_LINEARISATIONS):
        if information is not None and here is not start:
            information = information - start.at.pull_curvature + here.at.pull_curvature
        top = maximise(here, tolerance, information, cost=start.cost, **options)
        start, information = top.surface, top.information
        if top.reason == HOPELESS or (here := informed(start)) is start:
            break
    return top


def converge(
    start: Marginal, tolerance: float, information: Array | None = None, **options: Any
) -> Fitted:
    """From the coarsest rule, and with as little work as a comparison of shapes needs."""
    chosen = start.refinable() > 0
    top = climb_to_top(start, tolerance * (1 + 19 * chosen.any()), information, **options)
    fitted = Fitted(top, np.zeros(len(start.subjects)), np.zeros(start.scores.shape))
    return _refine(fitted, chosen, tolerance, SETTINGS.work / 8, **options)


def finished(fitted: Fitted, tolerance: float, exactly: bool, **options: Any) -> Fitted:
    """``tolerance`` is the gain that is left, and the integral's error is of the same order.

    ``exactly`` also has the information at the last point, which must agree that it is the top.
    """
    chosen = _neediest(fitted, tolerance, SETTINGS.work)
    fitted = _refine(fitted, chosen, tolerance, SETTINGS.work, **options)
    for steps in (SETTINGS.most_steps, 0) * exactly:
        if not fitted.top.exact:
            fitted = fitted._replace(
                top=climb_to_top(fitted.marginal, 4 * tolerance, steps=steps, **options)
            )
    return fitted


def unbarred(fitted: Fitted) -> Fitted:
    """With a last step that undoes the barrier's push on each spread that the data keep from 0."""
    at, curvature = fitted.marginal.at, positive(fitted.top.information)
    covariance = np.linalg.inv(curvature)
    sure = (at.logarithms > 0) & (covariance.diagonal() * at.logarithms**2 < 2)
    step = fitted.top.step + covariance @ (at.penalty()[1] * sure)
    return fitted._replace(
        top=fitted.top._replace(step=step, gain=float(step @ curvature @ step) / 2)
    )


def _refine(fitted: Fitted, chosen: Array, tolerance: float, work: float, **options: Any) -> Fitted:
    while chosen.any() and fitted.top.reason != HOPELESS:
        here, information = fitted.marginal, fitted.top.information
        finer, covariance = here.refined(chosen), np.linalg.inv(positive(information))
        gaps = here.counts * (finer.each("terms") - here.each("terms"))
        moves = (
            here.counts[:, None]
            * (finer.scores - here.scores)
            @ covariance
            / np.sqrt(covariance.diagonal())
        )
        errors = np.where(chosen, gaps, fitted.gaps), np.where(chosen[:, None], moves, fitted.moves)
        chosen = _neediest(Fitted(fitted.top._replace(surface=finer), *errors), tolerance, work)
        fitted = Fitted(
            climb_to_top(finer, tolerance * (1 + 19 * chosen.any()), information, **options),
            *errors,
        )
    return fitted


def _total(errors: Array) -> Array:
    """Of the subjects' errors, whether those are alike or at random."""
    return np.maximum(abs(errors.sum(0)), np.linalg.norm(errors, axis=0))


def _neediest(fitted: Fitted, tolerance: float, work: float) -> Array:
    """The subjects behind most of each error that is over its limit.

    A pass may take ``work`` times the square of how far over it is, since less is to be gained.
    """
    here, count = fitted.marginal, len(fitted.gaps)
    nodes, chosen = here.refinable(), np.zeros(count, bool)
    variances = here.each("variances")  # a difference may be small by chance
    shares = (
        fitted.gaps**2 + variances,
        np.square(fitted.moves).sum(1) + variances * fitted.moves.shape[1] / count,
    )
    excesses = fitted.error / SETTINGS.likelihood_error, fitted.drift / math.sqrt(2 * tolerance)
    for share, excess, most in zip(shares, excesses, (2, 8), strict=True):
        if excess > 1 and nodes.any():
            order = np.argsort(-(need := share * (nodes > 0)) / nodes.clip(1))
            before, more = need[order].cumsum() - need[order], chosen.copy()
            more[order[before < need.sum() * max(0.5, 1 - 0.25 / excess**2)]] = True
            after = here.work * (1 + 0.75 * (nodes @ more) / here.nodes)
            chosen = more if after < work * max(1, count / 250) * min(excess**2, most) else chosen
    return chosen
