"""The marginal likelihood of a study, in which each subject has as many nodes as it needs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..settings import SETTINGS
from .integral import Integral, settled
from .modes import Patches
from .parameters import Parameters
from .rules import levels, rule_at


class Penalised:
    """For whatever has a ``log_likelihood`` ``at`` a point, ``scores`` and their ``counts``."""

    @cached_property
    def objective(self: Any) -> tuple[float, Array]:
        """The penalised log-likelihood and its gradient."""
        (penalty, slope, _), (cost, push) = self.at.penalty(), self.at.pulled
        return self.log_likelihood - penalty - cost, self.counts @ self.scores - slope - push

    @property
    def merit(self: Any) -> float:
        """By which basins are compared: the log-likelihood, with what is known beside the data."""
        return self.log_likelihood - self.at.pulled[0]


@dataclass(frozen=True, eq=False)
class Marginal(Penalised):
    """An integral for each level that some subjects are on. Its arrays are in their order."""

    parts: list[Integral]

    @staticmethod
    def of(at: Parameters, patches: Patches) -> "Marginal":
        """On the coarsest rule."""
        return Marginal([Integral.of(at, patches)])

    @property
    def at(self) -> Parameters:
        return self.parts[0].at

    @cached_property
    def _order(self) -> Array:
        return np.argsort(np.concatenate([x.subjects for x in self.parts]))

    def each(self, name: str) -> Array:
        """What every part has of each of its subjects."""
        if len(self.parts) == 1:
            return getattr(self.parts[0], name)
        return np.concatenate([getattr(x, name) for x in self.parts])[self._order]

    @cached_property
    def subjects(self) -> Array:
        return self.each("subjects")

    @cached_property
    def counts(self) -> Array:
        """How often each subject counts."""
        return self.each("counts")

    @cached_property
    def scores(self) -> Array:
        return self.each("scores")

    @property
    def patches(self) -> Patches:
        return Patches.joined(*(x.patches for x in self.parts))

    @property
    def nodes(self) -> int:
        return sum(x.base.size for x in self.parts)

    @property
    def work(self) -> int:
        """Of one pass over the nodes."""
        return self.nodes * self.at.joint.cost

    @property
    def cost(self) -> float:
        """Of the information, in steps: a pass for each shared value that is no move."""
        return ((~self.parts[0].moving).sum() - 1) / 2 + 2 * (self.work > SETTINGS.work / 4)

    @property
    def effective(self) -> float:
        """The harmonic mean of the subjects' effective numbers of nodes."""
        return len(self.subjects) / sum(float(np.square(x.weights).sum()) for x in self.parts)

    @property
    def coarse(self) -> bool:
        return self.parts[0].level == 0

    @cached_property
    def log_likelihood(self) -> float:
        return float(self.counts @ self.each("terms"))

    @cached_property
    def noise(self) -> tuple[float, float]:
        """What a step would promise from the nodes' random error alone, and the value's error."""
        variance = float(self.counts @ self.each("variances"))
        return self.scores.shape[1] * variance / self.counts.sum(), variance**0.5

    def information(self) -> Array:
        """Minus the Hessian of the `objective`."""
        whole = sum(np.einsum("rk,rkm,rkm->m", x.weights, x.slopes, x.slopes) for x in self.parts)
        marginal = np.square(self.scores[:, len(self.at.free) :]).sum(0)
        step = SETTINGS.curvature_step[not self.at.joint.kernels] * (1 + whole * marginal) ** -0.25
        matrix = sum(x.information(step, whole > 3 * marginal) for x in self.parts)
        return matrix + np.diag(self.at.penalty()[2]) + self.at.pull_curvature

    def scatter(self) -> Array:
        """Of the subjects' scores, which is the information too where the model is right."""
        centred = self.scores - self.counts @ self.scores / self.counts.sum()
        return centred.T * self.counts @ centred

    def moved(self, step: Array) -> "Marginal":
        at = self.at.moved(step)
        return Marginal([x.moved(at, step) for x in self.parts])

    def reweighed(self, at: Parameters) -> "Marginal":
        """Under other populations, on the same nodes and so with no solve."""
        return Marginal([x.reweighed(at) for x in self.parts])

    def refinable(self) -> Array:
        """For each subject, the nodes that it would have on the next level; 0 on the last."""
        size, nodes = self.at.joint.layout.size, []
        for part in self.parts:
            last = part.level + 1 >= levels(size)
            more = 0 if last else len(rule_at(size, part.level + 1, len(part.thin)))
            nodes.append(np.bincount(part.owner) * more)
        return np.concatenate(nodes)[self._order]

    def refined(self, chosen: Array) -> "Marginal":
        """With these subjects on their next level, and patches that their nodes have fitted."""
        stay, rise = dict[int, list[Integral]](), dict[int, list[Patches]]()
        thin = max((x.thin for x in self.parts), key=len)
        for part in self.parts:
            own = np.isin(part.subjects, self.subjects[chosen])[part.owner]
            if own.any():
                adapted = settled(part.take(own), SETTINGS.adaptations)
                rise.setdefault(part.level + 1, []).append(adapted)
            if not own.all():
                stay.setdefault(part.level, []).append(part.take(~own))
        for level, patches in rise.items():
            finer = Integral.of(self.at, Patches.joined(*patches), level, thin)
            stay.setdefault(level, []).append(finer)
        return Marginal(
            [part for _, each in sorted(stay.items()) for part in Integral.merged(each)]
        )
