"""Tell a mistyped value from an unusual subject. Both stay in the likelihood, and both are named.

The value falls in a broad component of the noise, and the subject in one of the population.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ...likelihood.joint import IMPOSSIBLE
from ...likelihood.marginal import Marginal
from ...likelihood.modes import Patches, search
from ...likelihood.parameters import Parameters
from ...likelihood.terms import INCALCULABLE, Broad
from ...model.study import Study
from ...settings import SETTINGS
from ..notices import Notices, listed

_GAP = 1.5
_NOISY = 16.0
"""A subject is named if its residuals have so many times the variance of the others'."""


class Unusual(NamedTuple):
    """Of the ``n`` subjects in an integral."""

    subjects: Array
    modes: Patches
    """Each one's best, or one far out that explains values which the best does not."""
    deficits: Array
    """``(n, T, D)``, there."""
    far: Array
    """``(n,)``: those far from all the others."""

    @staticmethod
    def of(marginal: Marginal) -> "Unusual":
        """From a fit whose noise has a broad component, so that no value could pull it far."""
        at, modes = marginal.at, marginal.patches.best(marginal.at.joint.classes)
        deficits = _deficits(at, modes)
        for width in (1.0, 2 * SETTINGS.wide_search):  # in the population, and then far beyond it
            if not len(strained := np.flatnonzero((deficits > SETTINGS.wild_deficit).any((1, 2)))):
                break
            strict = at.with_joint(replace(at.joint, broad=Broad()))
            other = search(strict, marginal.subjects[strained], *SETTINGS.search, width).best(
                at.joint.classes
            )
            own = _deficits(at, other)
            if width == 1:
                sound = other.log_mass > modes.log_mass[strained] - SETTINGS.wild_deficit / 2
            else:
                sound = (own < SETTINGS.wild_deficit / 4).all((1, 2))
            deficits[strained[sound]] = own[sound]
            for field, new in zip(modes, other, strict=True):
                field[strained[sound]] = new[sound]
        deficits[marginal.each("terms") < IMPOSSIBLE / 2] = INCALCULABLE
        centre = at.gaussians(modes.unit).merged().mean[:, 0].numpy()
        distance = _distances(modes.mean - centre, np.square(modes.root).sum(2))
        beyond = distance > SETTINGS.odd_subject[0]
        # A long tail has no gap in it.
        far = beyond & (distance > _GAP * distance[~beyond].max(initial=0))
        far &= ~_mostly(deficits > SETTINGS.wild_deficit, at.joint.measured[marginal.subjects])
        return Unusual(marginal.subjects, modes, deficits, far & (len(far) >= SETTINGS.odd_among))

    @property
    def wild(self) -> Array:
        return self.deficits > SETTINGS.wild_deficit

    @property
    def incalculable(self) -> Array:
        return self.subjects[(self.deficits > INCALCULABLE / 2).any((1, 2))]

    def tell(self, study: Study, notices: Notices, apart: bool, broad: bool) -> None:
        """Whether the subjects have a component ``apart``, and the values a ``broad`` one."""
        measured = study.measured.cpu().numpy()[self.subjects]
        strange = _mostly(self.wild, measured)
        odd = strange | self.far | (_noisy(self.deficits, measured) & ~self.wild.any((1, 2)))
        if 0 < odd.sum() <= max(2, 2 * SETTINGS.odd_share * len(odd)):
            effect = "have a component of their own" if apart else "widen the population"
            notices.say(
                "odd",
                "Subject(s) {subjects} are far from all the others"
                f"{f', and {effect}' * bool(self.far.any())}. They may be a real subgroup; or "
                "check their units, doses and covariates.",
                map(study.subject, self.subjects[odd]),
            )
        else:
            strange[:] = False
        if not (wild := self.wild & ~strange[:, None, None]).any():
            return
        places = np.argwhere(wild)[np.argsort(-self.deficits[wild])]
        places[:, 0] = self.subjects[places[:, 0]]
        values = [f"{float(study.observed[tuple(place)]):g}" for place in places[:12]]
        pairs = zip(values[1:], places[1:], strict=False)
        others = [f"{value} of subject {study.subject(place[0])}" for value, place in pairs]
        notices.say(
            "wild",
            "{details}, is far from the model"
            + f", as are {len(places) - 1} other value(s): {{details}}" * bool(others)
            + (". A broad component of the noise takes it" if broad else ". It pulls the fit")
            + ". Check it for a typing or unit error"
            + ", or use noise with heavier tails, such as StudentT" * (len(others) > 7)
            + ".",
            dict.fromkeys(map(study.subject, places[:, 0])),
            [f"{study.locate(*places[0])}, {values[0]}", listed(others)][: 1 + bool(others)],
        )


def _mostly(wild: Array, measured: Array) -> Array:
    """The subjects that no parameters explain, as if they were in another unit."""
    count = measured.sum((1, 2))
    return (2 * wild.sum((1, 2)) > count) & (count > 2)


def _noisy(deficits: Array, measured: Array) -> Array:
    """The subjects who widen the noise until none of their values is wild, as in a small study."""
    deficits, count = deficits.clip(0), measured.sum((1, 2))
    total = deficits.sum((1, 2))
    limit = _NOISY * (total.sum() - total) / (count.sum() - count).clip(1)
    several = (deficits > limit[:, None, None]).sum((1, 2)) > 1
    enough = len(count) >= SETTINGS.odd_among
    return several & (total > np.maximum(limit * count, SETTINGS.wild_deficit / 4)) & enough


def _deficits(at: Parameters, modes: Patches) -> Array:
    reading = at.joint.read(modes.unit, modes.mean[:, None], at.shared, described=True)
    return reading["deficit"][:, 0, :, : at.joint.measured.shape[2]].copy()


def _distances(points: Array, variances: Array) -> Array:
    """How far each subject is from the bulk, in its SDs, along the site where it is farthest."""
    offset = abs(points - np.median(points, 0))
    bulk = offset <= 6 * np.median(offset, 0)
    # Modes are shrunk, so their posteriors' variance counts as spread too.
    spread = ((offset**2 + variances) * bulk).sum(0) / (bulk.sum(0) - 1).clip(1)
    return (offset / np.sqrt(spread)).max(1, initial=0)
