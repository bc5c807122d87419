"""The likelihood of subjects in groups, such as patients in centres: an integral of integrals.

A group's effects are shared values to its subjects. No subject is in two groups, so one pass over
the subjects serves a node of every group.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from ...likelihood.integral import Integral
from ...likelihood.marginal import Marginal, Penalised
from ...likelihood.modes import Patches, climb, distinct, flipped, times
from ...likelihood.parameters import Parameters
from ...likelihood.rules import Rule, levels, rule_at
from ...settings import SETTINGS
from ..levels.structure import decoded
from .maximum import Fitted, climb_to_top
from .spelling import above, seen_by_data

_PLACED, _ROUNDS = 1.5, 12
"""One more move places a group's nodes once it is shorter than so many SDs of its posterior."""


@dataclass(frozen=True, eq=False)
class Nested(Penalised):
    """It stands for a `Marginal` whose subjects are the groups.

    Attributes:
        at: With each group's etas at its ``mean``, around which ``root`` spreads its nodes.
        groups: Of each subject that counts.
        inner: For each node, the subjects' integrals.
    """

    at: Parameters
    places: Array
    groups: Array
    root: Array
    inner: list[Integral]
    noise = 0.0, 0.0

    @staticmethod
    def of(
        at: Parameters, places: Array, groups: Array, root: Array, near: list[Patches], level: int
    ) -> "Nested":
        """On nodes that are moved until they fit each group's posterior."""
        rule, blind = rule_at(places.shape[1], 0), replace(at, used=at.used[:0], pull=None)
        for _ in range(_ROUNDS):
            starts = _at_nodes(blind, places, root, rule)
            near = [distinct(climb(x, y, 8)) for x, y in zip(starts, near, strict=True)]
            inner = [Integral.of(x, y, level) for x, y in zip(starts, near, strict=True)]
            shift, stretch = _moments(rule, Nested(blind, places, groups, root, inner).logs)
            shared = blind.shared.copy()
            shared[places] += times(root, shift)
            blind, root = replace(blind, shared=shared), root @ stretch
            if max(abs(shift).max(), 4 * abs(np.log(np.linalg.eigvalsh(stretch))).max()) < _PLACED:
                break
        at = replace(at, shared=blind.shared)
        pairs = zip(_at_nodes(at, places, root, rule), near, strict=True)
        inner = [Integral.of(x, distinct(climb(x, y, 8)), level) for x, y in pairs]
        return Nested(at, places, groups, root, inner)

    @cached_property
    def logs(self) -> Array:
        """``(groups, K)``: the log density of each group's data and etas, at each of its nodes."""
        count, size = self.places.shape
        data = [np.bincount(self.groups, x.counts * x.terms, count) for x in self.inner]
        prior = [np.square(x.at.shared[self.places]).sum(1) for x in self.inner]
        return (np.array(data) - (np.array(prior) + size * np.log(2 * np.pi)) / 2).T

    @cached_property
    def _weighed(self) -> tuple[Array, Array]:
        logs = self.logs + rule_at(self.places.shape[1], 0).log_volumes
        total = np.logaddexp.reduce(logs, 1)
        return total + np.linalg.slogdet(self.root)[1], np.exp(logs - total[:, None])

    @cached_property
    def scores(self) -> Array:
        scores = np.zeros((len(self.places), len(self.at.vector)))
        for part, weights in zip(self.inner, self._weighed[1].T, strict=True):
            np.add.at(
                scores, self.groups, (part.counts * weights[self.groups])[:, None] * part.scores
            )
        return scores

    @property
    def subjects(self) -> Array:
        return np.arange(len(self.places))

    @property
    def counts(self) -> Array:
        return np.ones(len(self.places))

    @property
    def nodes(self) -> int:
        return sum(x.base.size for x in self.inner)

    @property
    def log_likelihood(self) -> float:
        return float(self._weighed[0].sum())

    @property
    def cost(self) -> float:
        return len(self.at.vector) / 2

    def information(self) -> Array:
        """By differences of the gradient, over a small part of a standard error."""
        steps = (0.2 / np.linalg.norm(self.scores, axis=0).clip(1e-9)).clip(1e-3, 0.05)
        rows = [(self.objective[1] - self.moved(x).objective[1]) / x.sum() for x in np.diag(steps)]
        return (np.array(rows) + np.array(rows).T) / 2

    def moved(self, step: Array, level: int | None = None) -> "Nested":
        near = [x.patches for x in self.inner]
        level = self.inner[0].level if level is None else level
        return Nested.of(self.at.moved(step), self.places, self.groups, self.root, near, level)

    def reweighed(self, at: Parameters) -> "Nested":
        """With another pull."""
        return replace(self, at=at)


def maximised(flat: Marginal, tolerance: float, **options: Any) -> Fitted:
    """From the maximum without the groups, whose subjects' spread holds theirs too."""
    joint, random = flat.at.joint, np.random.default_rng(0)
    joint = replace(joint, moving=np.zeros_like(joint.moving), stretching=False)
    places, added = above(joint)
    at = replace(flat.at.with_joint(joint), pull=None)
    shared = at.shared.copy()
    shared[places] = random.standard_normal(places.shape)
    apart, modes = replace(at, shared=shared), flat.patches.best(joint.classes)
    before = joint.density(modes.unit, modes.mean[:, None], shared)[:, 0]

    def noticed(chosen: torch.Tensor) -> torch.Tensor:
        other = shared.copy()
        other[places[chosen.numpy()]] += 0.5
        return torch.from_numpy(
            joint.density(modes.unit, modes.mean[:, None], other)[:, 0] != before
        )

    if (groups := decoded(noticed, len(places))) is None:
        raise ValueError("A subject is in several groups of the level above it, which are crossed.")
    apart = replace(apart, used=np.union1d(at.used, seen_by_data(apart)))
    at = replace(at, used=_needed(apart, added, modes))
    root = np.tile(np.eye(places.shape[1]), (len(places), 1, 1))
    near = [flat.patches] * len(rule_at(places.shape[1], 0))
    here = Nested.of(at, places, groups.clamp(min=0).numpy(), root, near, 0)
    top, gap = climb_to_top(here, 20 * tolerance, **options), 0.0
    for level in range(1, min(levels(joint.layout.size), 4)):
        finer = top.surface.moved(0 * top.step, level)
        gap = finer.log_likelihood - top.surface.log_likelihood
        top = top._replace(surface=finer, exact=False)
        if abs(gap) < SETTINGS.likelihood_error:
            break
    for steps in (SETTINGS.most_steps, 0):
        top = climb_to_top(
            top.surface,
            tolerance / 25,  # a few groups leave the likelihood far from a quadratic
            top.information if steps or top.exact else None,
            steps=steps,
            **options,
        )
    return Fitted(top, np.array([gap]), np.zeros((1, len(top.step))))


def _needed(at: Parameters, added: Array, modes: Patches) -> Array:
    """Without the added medians and SDs whose work other values do already."""
    at = replace(at, used=np.union1d(at.used, added))
    scores = Integral.of(at, climb(at, modes, 25), min(1, levels(at.joint.layout.size) - 1)).scores
    kept = np.concatenate([np.ones(len(at.free), bool), ~np.isin(at.used, added)])
    for column in np.flatnonzero(~kept):
        own = scores[:, column]
        others = scores[:, kept] / np.linalg.norm(scores[:, kept], axis=0).clip(1e-30)
        left = own - others @ np.linalg.lstsq(others, own, rcond=1e-4)[0]
        kept[column] = np.linalg.norm(left) > 0.02 * np.linalg.norm(own)
    return at.used[kept[len(at.free) :]]


def _at_nodes(at: Parameters, places: Array, root: Array, rule: Rule) -> list[Parameters]:
    at_nodes = []
    for node in rule.nodes:
        shared = at.shared.copy()
        shared[places] += root @ node
        at_nodes.append(replace(at, shared=shared))
    return at_nodes


def _moments(rule: Rule, logs: Array) -> tuple[Array, Array]:
    """The mean and root of the Gaussian whose log density is each row, in the nodes' axes."""
    nodes, size = rule.nodes, rule.nodes.shape[1]
    logs = np.maximum(logs, logs.max(1, keepdims=True) - 1e6)
    slope, squares = logs * rule.weights @ nodes, nodes[:, :, None] * nodes[:, None] - np.eye(size)
    values, axes = np.linalg.eigh(-np.tensordot(logs * rule.weights, squares, 1))
    root = axes * values.clip(0.1)[:, None] ** -0.5 @ flipped(axes)
    shift = times(root @ root, slope)
    return shift / (np.linalg.norm(shift, axis=1, keepdims=True) / 8).clip(1), root
