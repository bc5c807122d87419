"""Try a model at a few points, and undo what a vague prior does to its start and its units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from ...likelihood.joint import IMPOSSIBLE, Joint
from ...likelihood.modes import flipped
from ...likelihood.parameters import Parameters

STEP = 3e-3
_STRAIGHT = 0.05
"""Over so much of a unit, a prediction's slope should change by less than that share."""
_ABSURD = 3.5
"""Nats for each value. No spread that is near the data's costs as much at its own draws."""


@dataclass(frozen=True, eq=False)
class Probe:
    """Some units' predictions and noise, at a few points of the population."""

    joint: Joint
    units: Array
    points: Array
    shared: Array

    @staticmethod
    def of(at: Parameters, most: int) -> "Probe":
        random, joint = np.random.default_rng(0), at.joint
        units = joint.units(np.sort(random.permutation(np.flatnonzero(joint.weights))[:most]))
        prior = at.gaussians(units).merged()
        normal = random.standard_normal((len(units), max(1, 96 // len(units)), joint.layout.size))
        points = prior.mean.numpy() + 0.7 * normal @ flipped(prior.root[:, 0].numpy())
        return Probe(joint, units, points, at.shared)

    @cached_property
    def _centre(self) -> dict[str, Array]:
        return self.joint.read(self.units, self.points, self.shared, described=True)

    @np.errstate(all="ignore")
    def change(self, points: Array, shared: Array) -> Array:
        """From the probe's own, in SDs of the noise."""
        old, new = self._centre, self.joint.read(self.units, points, shared, described=True)
        changes = (new["gap"] - old["gap"]) / old["scale"], np.log(new["scale"] / old["scale"])
        rows = [x[old["weight"] > 0] for x in changes]
        rows += [(new["density"] - old["density"]).ravel()] * self.joint.irregular
        return np.nan_to_num(np.concatenate(rows), nan=0, posinf=0, neginf=0)

    def fit_at(self, shared: Array) -> float:
        """The mean log density of a value."""
        values = self.joint.measured[self.units // self.joint.classes].sum((1, 2)).clip(1)
        density = self.joint.density(self.units, self.points, shared)
        return float((density.clip(IMPOSSIBLE) / values[:, None]).clip(-1e3).mean())

    def slope(self, move: Array | float, step: Array | float, length: float = STEP) -> Array:
        up, down = (
            self.change(self.points + x * move, self.shared + x * step) for x in (length, -length)
        )
        return (up - down) / (2 * length)


def set_units(at: Parameters, which: Array) -> Array:
    """Give shared values units that differences can use, and return how many make an old one.

    Under ``Normal(0, 100)``, a step of a hundredth of an SD takes a logit from end to end.
    """
    shared, probe, ratios = at.joint.shared, Probe.of(at, 48), np.ones(len(at.shared))
    probe = replace(probe, points=0 * probe.points[:, :1])
    for index in (x for x in which.tolist() if not shared.logs[x]):
        step = np.eye(1, len(ratios), index)[0]
        for _ in range(6):
            wide, fine = (probe.slope(0.0, step, x) for x in (_STRAIGHT, _STRAIGHT / 10))
            felt = _STRAIGHT * np.sqrt(np.square(fine).sum() / max(np.count_nonzero(fine), 1))
            if felt < 0.3 or np.linalg.norm(wide - fine) < _STRAIGHT * np.linalg.norm(fine):
                break
            step = step / 10
        ratios[index] /= step[index]
    shared.units /= ratios
    return ratios


def _tamed(at: Parameters, which: Array) -> Parameters:
    """With each absurdly large positive value brought down, as a spread of 100 logits is."""
    probe, vector = Probe.of(at, 48), at.shared
    for index in (x for x in which.tolist() if at.joint.shared.logs[x]):
        step = np.eye(1, len(vector), index)[0] * 2 / at.joint.shared.scales[index]
        for _ in range(8):
            if probe.fit_at(vector - step) < probe.fit_at(vector) + _ABSURD:
                break
            vector = vector - step
    return replace(at, shared=vector)


def sanest(trained: Parameters, priors: Parameters, which: Array) -> Parameters:
    """Transport's point, unless steps in a vague prior's units have taken it somewhere absurd."""
    points = [_tamed(x, which) for x in (trained, priors)]
    first, second = (Probe.of(x, 48).fit_at(x.shared) for x in points)
    return points[second > first + _ABSURD]
