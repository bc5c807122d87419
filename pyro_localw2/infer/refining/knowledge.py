"""What is known beside the data, as a penalty on the likelihood.

Fixed rows and an earlier study's estimates are both a quadratic in the rows, the first a very stiff
one. The rows are linearised, and again whenever a maximum shows that to be too rough.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy import ndarray as Array

from ...likelihood.joint import Joint
from ...likelihood.marginal import Marginal
from ...likelihood.parameters import Parameters
from ...model.columns import columns
from ...population.intervals import SCALES, SLOPES
from ...population.learned import Learned, Statistic
from ..estimates import covariance_of
from ..known import Known, check_rows, row_of
from ..notices import Notices, listed
from . import priors
from .hyperparameters import Hyperparameters
from .maximum import climb_to_top
from .newton import Maximum, positive
from .rows import Rows, populations_at
from .spelling import seen_by_data

_STIFF = 1e4
"""A fixed row's precision, in SDs of the priors. The data then move it by under 1e-4 of one."""
_NEARLY_ZERO = 1e-4
_CONFLICT = 3.3
"""Standard errors between a prior and the data, which one row in a thousand has by chance."""
_ORDER = ("value", "median", "share", "effect", "sd_unexplained", "sd_log", "sd", "correlation")
"""Of an earlier study's rows, those that follow from the ones before them are left out."""


@dataclass(frozen=True, eq=False)
class Knowledge:
    """``rows`` are the fixed ones and then the earlier study's, and ``target`` their values.

    Attributes:
        covariance: Of the earlier study's.
        bayesian: Whether the population has hyperpriors too, and all priors are densities of the
            vector, as a sampler needs.
        constant: The shared sites' priors, if they are.
    """

    known: Known
    rows: Rows
    target: Array
    covariance: Array
    bayesian: bool
    constant: Any

    @staticmethod
    def of(known: Known, learned: Learned, joint: Joint, bayesian: bool = False) -> "Knowledge":
        rows = Rows.of(learned, joint, Hyperparameters(None, np.zeros((0, 0))))
        fixed = {(site, kind): value for site, kind, value in known.fixed}
        check_rows([*fixed], [*rows.values], "fixed")
        target = [_on_its_scale(rows, key, value) for key, value in fixed.items()]
        earlier = [x for x in known.earlier if x[:2] in rows.values]
        earlier = [x for x in earlier if x.se > 0 and x.scale == learned.scale_of(x[:2])]
        if known.earlier and not earlier:
            check_rows([x[:2] for x in known.earlier], [*rows.values], "The earlier fit")
        earlier.sort(key=lambda x: _ORDER.index(x.statistic.split()[0]))
        target += [SCALES[x.scale][0](x.centre) for x in earlier]
        slopes = np.array([SLOPES[x.scale](x.centre) for x in earlier])
        covariance = covariance_of(earlier).to_numpy() if earlier else np.zeros((0, 0))
        rows = rows.only([*fixed, *(x[:2] for x in earlier)])
        constant = priors.constant_priors(joint) if known.priors or known.weight else None
        covariance = covariance / slopes / slopes[:, None]
        return Knowledge(known, rows, np.array(target), covariance, bayesian, constant)

    @property
    def held(self) -> dict[Statistic, float]:
        return {(site, kind): value for site, kind, value in self.known.fixed}

    @cached_property
    def units(self) -> Array:
        """A change of each row that is plainly more than its draws' error. A value has none."""
        draws, units = columns(self.rows.draws), []
        for (label, kind), scale in zip(self.rows.keys, self.rows.scales, strict=True):
            spread = SCALES[scale][0](draws[label]).std() if kind == "median" else 1.0
            units.append(spread * (kind != "value"))
        return np.array(units)

    def prior(self, at: Parameters, gradient: bool = True) -> priors.Cost:
        """All that is no function of the rows."""
        terms = [(1.0, (0.0, np.zeros(len(at.vector))))]
        if self.known.priors:
            terms += [(1.0, priors.of_shared(at, self.constant, self.bayesian, gradient))]
        if self.bayesian and len(at.free):
            terms += [(1.0, priors.of_population(at, gradient))]
        if weight := self.known.weight:
            terms += [(weight, priors.of_shared(at, self.constant, True, gradient))]
            terms += [(weight, priors.of_one_subject(at))] if len(at.free) else []
        return sum(w * x[0] for w, x in terms), np.sum([w * x[1] for w, x in terms], 0)

    def holds(self, at: Parameters) -> bool:
        """Whether the point has a `Pull`, and its rows are still nearly linear."""
        return isinstance(at.pull, Pull) and at.pull.suits(at) and at.pull.is_linear_to(at)

    def imposed(self, marginal: Marginal) -> Marginal:
        """With the rows linearised at its point."""
        at, rows, count = marginal.at, self._rows_at(marginal.at), len(self.held)
        steps = (0.3 / np.linalg.norm(marginal.scores, axis=0).clip(1e-9)).clip(1e-4, 1e-2)
        centre = exact = np.zeros(0)
        jacobian = np.zeros((len(self.target), len(steps)))
        if len(self.target):
            centre, exact = rows(at), rows.exactly(at)
            for index, step in enumerate(np.diag(steps)):
                jacobian[:, index] = np.nan_to_num(rows(at.moved(step)) - centre) / steps[index]
        sizes = np.linalg.norm(jacobian, axis=1)
        live = jacobian * (sizes > 3e-3 * self.units)[:, None]
        stiff, soft = _independent(live[:count]), count + _independent(live[count:])
        used = np.concatenate([stiff, soft])
        whitener = np.zeros((len(used), len(sizes)))
        whitener[np.arange(len(stiff)), stiff] = _STIFF / sizes[stiff]
        earlier = self.covariance[np.ix_(soft - count, soft - count)]
        root = np.linalg.cholesky(earlier + 1e-6 * np.diag(earlier.diagonal()))
        whitener[len(stiff) :, soft] = np.linalg.inv(root)
        given = rows, centre, np.nan_to_num(exact - self.target), jacobian, whitener, used
        return marginal.reweighed(replace(at, pull=Pull(self, replace(at, pull=None), *given)))

    def _rows_at(self, at: Parameters) -> Rows:
        """With the hyperparameters that the data see only through the population, if needed."""
        names = at.joint.shared.names
        wanted = [names.index(x) for x, kind in self.held if kind == "value"]
        if self.known.priors or np.isin(wanted, at.used).all():
            return self.rows
        if np.isin(wanted, seen := seen_by_data(at)).all():
            return self.rows
        hyper = Hyperparameters.of(at.joint, populations_at(at), at.shared, seen)
        return replace(self.rows, hyper=hyper)

    def check(self, at: Parameters) -> None:
        """That the fixed rows have their values."""
        if not isinstance(pull := at.pull, Pull) or not self.held:
            return
        misses = abs(pull.residuals(at)) > 10 * pull.tolerances
        if missed := [row_of(key) for key, x in zip(self.held, misses, strict=False) if x]:
            raise ValueError(
                f"The rows {missed} cannot be held at these values: the model fixes them itself, "
                "or they follow from other rows in fixed. Leave them out."
            )

    def name_conflicts(self, top: Maximum[Marginal], notices: Notices) -> None:
        """Where a prior is far from what the data alone would give, for the errors of both."""
        marginal, at = top.surface, top.surface.at
        if not isinstance(pull := at.pull, Pull):
            return
        if not self._conflicts(marginal, top.information - pull.curvature(at) + pull.stiffness):
            return
        # A compromise widens the spreads, so Newton's step from there would blame other rows too.
        count, known = len(self.held), Known(self.known.fixed)
        fixed = self.rows.only(self.rows.keys[:count]), self.target[:count], np.zeros((0, 0))
        bare = replace(at.joint, knowledge=Knowledge(known, *fixed, False, None))
        alone = climb_to_top(marginal.reweighed(replace(at.with_joint(bare), pull=None)), 0.05)
        there = alone.surface.reweighed(replace(alone.surface.at.with_joint(at.joint), pull=None))
        if far := self._conflicts(self.imposed(there), alone.information):
            notices.say(
                "conflict",
                f"The prior conflicts with the data, in standard errors of both: {listed(far)}. "
                "The estimates are a compromise that neither supports. Check the units, and "
                "whether these subjects are of the same population; or widen the prior.",
            )

    def _conflicts(self, marginal: Marginal, information: Array) -> list[str]:
        """After one Newton step with this ``information``, which is without the priors'."""
        at, keys, pull = marginal.at, self.rows.keys, cast(Pull, marginal.at.pull)
        curvature, covariance = pull.curvature(at), np.linalg.inv(positive(information))
        alone = covariance @ (marginal.counts @ marginal.scores)
        gaps, soft = dict[str, float](), pull.used[pull.used >= len(self.held)]
        for index in soft.tolist():
            slope, own = pull.jacobian[index], index - len(self.held)
            variance = slope @ covariance @ slope + self.covariance[own, own]
            gap = pull.residuals(at)[index] + slope @ alone
            gaps[repr(row_of(keys[index]))] = gap / np.sqrt(variance)
        if self.known.priors:  # a heavy tail has no curvature, and is in conflict with nothing
            pushes = priors.of_shared(at, self.constant, False)[1]
            bends = curvature.diagonal().clip(1)
            for index, place in enumerate(at.used.tolist(), len(at.free)):
                gap = alone[index] + pushes[index] / bends[index]
                error = np.sqrt(covariance[index, index] + 1 / bends[index])
                gaps.setdefault(repr(at.joint.shared.names[place]), gap / error)
        return [f"{name} by {abs(x):.1f}" for name, x in gaps.items() if abs(x) > _CONFLICT]


@dataclass(frozen=True, eq=False)
class Pull:
    """The penalty around ``origin``, where the ``rows`` are ``centre`` and ``offset`` off target.

    ``whitener`` takes those residuals to standard ones, one for each row that is ``used``.
    """

    knowledge: Knowledge
    origin: Parameters
    rows: Rows
    centre: Array
    offset: Array
    jacobian: Array
    whitener: Array
    used: Array

    @property
    def held(self) -> int:
        """How many parameters the fixed rows take away."""
        return int((self.used < len(self.knowledge.held)).sum())

    @property
    def stiffness(self) -> Array:
        """The curvature of the fixed rows alone."""
        root = self.whitener[: self.held] @ self.jacobian
        return root.T @ root

    @cached_property
    def tolerances(self) -> Array:
        sizes, units = np.linalg.norm(self.jacobian, axis=1), self.knowledge.units
        tolerances = 1e-3 * np.where(units > 0, units, sizes.clip(1e-9, 1))
        tolerances[len(self.knowledge.held) :] = 0.05 * np.sqrt(
            self.knowledge.covariance.diagonal()
        )
        return tolerances

    def suits(self, at: Parameters) -> bool:
        mine = self.origin
        return np.array_equal(at.free, mine.free) and np.array_equal(at.used, mine.used)

    def residuals(self, at: Parameters) -> Array:
        return self.offset + self.jacobian @ (at.vector - self.origin.vector)

    def is_linear_to(self, at: Parameters) -> bool:
        if not len(self.used):
            return True
        bend = self.rows(at) - self.centre - (self.residuals(at) - self.offset)
        return bool((abs(bend) < self.tolerances)[self.used].all())

    def __call__(self, at: Parameters, gradient: bool = True) -> priors.Cost:
        value, slope = self.knowledge.prior(at, gradient)
        white = self.whitener @ self.residuals(at)
        return value + float(white @ white) / 2, slope + white @ self.whitener @ self.jacobian

    def curvature(self, at: Parameters) -> Array:
        root, known = self.whitener @ self.jacobian, self.knowledge.known
        if not (known.priors or known.weight):
            return root.T @ root
        here, steps = self.knowledge.prior(at)[1], 1e-3 * np.eye(len(at.vector))
        changes = np.reshape(
            [self.knowledge.prior(at.moved(x))[1] - here for x in steps], steps.shape
        )
        return root.T @ root + (changes + changes.T) / 2e-3


def _on_its_scale(rows: Rows, key: Statistic, value: float) -> float:
    """A spread or a share of 0 is held just above it, where nodes can still be placed."""
    scale = rows.learned.scale_of(key)
    low, high = {"log": (0, np.inf), "logit": (0, 1), "correlation": (-1, 1)}.get(
        scale, (-np.inf, np.inf)
    )
    if not low <= value <= high:
        raise ValueError(f"fixed gives {row_of(key)!r} {value:g}, outside {low:g} to {high:g}.")
    room = _NEARLY_ZERO * (abs(rows.values[key]) if scale == "log" else 1)
    value = value + room * (value == low) - room * (value == high)
    return float(SCALES[scale][0](value))


def _independent(jacobian: Array) -> Array:
    """The rows that are not combinations of those before them."""
    basis, kept = np.zeros((0, jacobian.shape[1])), []
    for index, row in enumerate(jacobian):
        left = row - basis.T @ (basis @ row)
        if (size := np.linalg.norm(left)) > 0.03 * np.linalg.norm(row):
            basis = np.vstack([basis, left / size])
            kept.append(index)
    return np.array(kept, np.int64)
