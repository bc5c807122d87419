"""Standard errors of whatever follows from the estimates, by the delta method."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from ...likelihood.marginal import Marginal
from ...likelihood.parameters import Parameters
from ...settings import SETTINGS

Statistics = Callable[[Parameters], Array]


@dataclass(frozen=True, eq=False)
class Doubt:
    """What the data leave open of the estimates ``at``. Directions are columns.

    Attributes:
        axes: Independent directions, each one standard error long.
        flat: Directions of length 1 along which the likelihood does not change.
        edges: For each spread whose maximum is 0, the step to one standard error of its variance.
        influence: ``(n, len(axes))``, the subjects' scores along the axes.
    """

    at: Parameters
    axes: Array
    flat: Array
    edges: list[tuple[Array, float]]
    """With the logarithm of the factor by which that step raises the variance."""
    influence: Array

    @staticmethod
    def of(marginal: Marginal, information: Array, at: Parameters) -> "Doubt":
        scores, size = marginal.scores * np.sqrt(marginal.counts)[:, None], len(information)
        flat = _flat(marginal, information)
        # There the logarithm has no information but the barrier's, and the variance has.
        unit, pushed = at.logarithms, -at.penalty()[1] > 0.3 * SETTINGS.barrier * at.logarithms
        edge = (unit > 0) & pushed & (information.diagonal() < SETTINGS.vague * unit**2)
        edges = [
            _edge(marginal, information, scores, index, edge)
            for index in np.flatnonzero(edge).tolist()
        ]
        known = np.hstack([flat, np.eye(size)[:, edge]])
        rest = np.linalg.svd(known)[0][:, known.shape[1] :] if known.size else np.eye(size)
        values, axes = np.linalg.eigh(rest.T @ information @ rest)
        axes = rest @ axes
        least = np.minimum(
            SETTINGS.least_information, 1e-3 * np.square(axes).T @ abs(information.diagonal())
        )
        axes = axes / np.sqrt(np.maximum(abs(values), least + 1e-12))
        return Doubt(at, axes, flat, edges, scores @ axes)

    def slopes(
        self, statistics: Statistics, centre: Array, directions: Array, most: float
    ) -> Array:
        """``(directions, statistics)``, by steps of at most this share of each direction."""
        lengths = np.minimum(most, 0.2 / abs(directions).max(0, initial=1e-30))
        steps = (lengths * directions).T
        moved = [statistics(self.at.moved(x)) - statistics(self.at.moved(-x)) for x in steps]
        return np.reshape(moved, (len(lengths), len(centre))) / (2 * lengths[:, None])

    def along_flat(self, statistics: Statistics, centre: Array) -> Array:
        """Each statistic's steepest slope in a flat direction."""
        return abs(self.slopes(statistics, centre, self.flat, 0.05)).max(0, initial=0)

    def covariance(self, jacobian: Array, subjects: float) -> Array:
        """Of statistics with these slopes along the axes.

        Each variance is the larger of the information's and the sandwich's. The sandwich holds when
        the model is wrong, but alone it is too small in many small studies.
        """
        plain, influence = jacobian.T @ jacobian, self.influence @ jacobian
        ratio = np.sqrt(np.square(influence).sum(0) / plain.diagonal().clip(1e-300)).clip(1)
        return plain * ratio * ratio[:, None] * subjects / max(subjects - 1, 1)

    def in_words(self) -> str:
        """The flat directions."""
        names, words = names_of(self.at), []
        from scipy.linalg import qr

        # Any mix of them is flat too. The plainest each leave out the others' main element.
        main = qr(self.flat.T, mode="r", pivoting=True)[1][: self.flat.shape[1]]
        for axis in (self.flat @ np.linalg.inv(self.flat[np.sort(main)])).T:
            axis = axis / np.linalg.norm(axis)
            axis = axis * np.sign(axis[abs(axis).argmax()])
            moves = {names[i]: x for i, x in enumerate(axis) if names[i] and abs(x) > 0.15}
            words.append(" and ".join(f"{name} by {x:+.2f}" for name, x in moves.items()))
        return ", or ".join(words[:3]) + ", and so on" * (len(words) > 3)


def names_of(at: Parameters) -> list[str]:
    """Of the elements of the vector that are a site's centre or spread, or a shared value."""
    names = np.full(len(at.weights), "", object)
    for population, places in zip(at.joint.populations, at.family.places, strict=False):
        for group in {"mean", "shift", "slope", "log_sd"} & set(places):
            prefix = "the spread of " * (group == "log_sd")
            names[places[group]] = [prefix + label for label in population.labels]
    return [*names[at.free], *(at.joint.shared.names[i] for i in at.used)]


def _flat(marginal: Marginal, information: Array) -> Array:
    """The directions that are vague, and have next to none of the information of their parts.

    An exact redundancy shows best in the scores, which are all perpendicular to it.
    """
    named, flat = np.array(names_of(marginal.at), object) != "", np.zeros((len(information), 0))
    scatter = marginal.scores.T * marginal.counts @ marginal.scores + marginal.at.pull_curvature
    enough = len(marginal.subjects) > 2 * len(information)
    for matrix, share in [(scatter, 1e-5)] * enough + [(information, 3e-3)]:
        rest = np.linalg.svd(flat)[0][:, flat.shape[1] :] if flat.size else np.eye(len(matrix))
        values, axes = np.linalg.eigh(rest.T @ matrix @ rest)
        axes = rest @ axes
        parts = np.square(axes).T @ abs((matrix - marginal.at.pull_curvature).diagonal())
        vague = abs(values) < np.minimum(SETTINGS.vague, share * parts + 1e-10)
        flat = np.hstack([flat, axes[:, vague & (np.square(axes[named]).sum(0) > 0.5)]])
    return flat


def _edge(
    marginal: Marginal, information: Array, scores: Array, index: int, edge: Array
) -> tuple[Array, float]:
    """The likelihood is linear in a variance near 0, and its curvature is the scores' scatter."""
    at, own = marginal.at, scores[:, index]
    unit = at.logarithms[index]
    if len(scores) > 2 * scores.shape[1]:
        own = own - scores[:, ~edge] @ np.linalg.lstsq(scores[:, ~edge], own, rcond=1e-8)[0]
    slope = abs(float(marginal.counts @ marginal.scores[:, index]))
    # Whether the value is an SD or a variance shows in how the slope grows.
    power = 2 if index < len(at.free) or information[index, index] > 1.5 * unit * slope else 1
    error = 1 / max(float(np.linalg.norm(own)), 1e-12)
    # The steeper the fall from 0, the sooner an interval ends. The variance's skew takes some back.
    below = slope * error / 1.7
    growth = math.log1p(1.3 * power * unit * error * (math.hypot(below, 1) - below))
    return np.eye(1, len(information), index)[0] * growth / (power * unit), growth
