"""Shared values that only shift or stretch a site, as in ``mu + sd * z`` or ``theta * exp(eta)``.

A population could take their place, so they are not identified beside its own centre and spread.
Then the shared value is the estimate, and the site stays standard. They are found from what the
model does and not from how it is written: their effect on every prediction is that of such a move.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from ...likelihood.joint import Joint
from ...likelihood.marginal import Marginal
from ...likelihood.moves import with_moves
from ...likelihood.parameters import Parameters, Pins
from ...model.decentring import eta_of
from ..levels.models import levels_of
from .probing import STEP, Probe

_SAME = 2e-3
"""Two effects are one if they differ by less than this share, which differences can just tell."""
_MOST_PAIRED = 8


@dataclass(frozen=True, eq=False)
class Spelling:
    """``seen`` are the shared values that the data depend on, and ``moving`` those of them that
    take part in a move of a site. Without the ``spare`` ones, no pin is needed."""

    pins: Pins
    seen: Array
    moving: Array
    spare: Array

    @staticmethod
    def of(at: Parameters) -> "Spelling":
        joint, width = at.joint, at.joint.layout.width
        seen = counted = seen_by_data(at)
        if joint.knowledge and joint.knowledge.known.priors:  # these see every shared site
            counted = np.union1d(
                seen, [x for x in of_the_model(joint) if x < joint.shared.sites]
            ).astype(int)
        plain = Spelling(Pins.none(width), counted, seen[:0], seen[:0])
        if not (width and len(seen)):
            return plain
        probe, axes = Probe.of(at, 1024), np.eye(joint.layout.size)
        pairs = [(i, j) for i, j in np.ndindex(width, width) if i == j or width <= _MOST_PAIRED]
        shared = np.stack([probe.slope(0.0, step) for step in np.eye(len(at.shared))[seen]], 1)
        shifts = np.stack([probe.slope(axis, 0.0) for axis in axes[:width]], 1)
        place = _places(probe)[:, :width]
        # A prior that is not centred on 0 guesses at a centre, which no shared value stands for.
        sites = [site for each in joint.populations for site in each.varying]
        zero = np.array(
            [abs(m) < 0.05 * s for x in sites for m, s in zip(x.loc, x.scale, strict=True)]
        )
        moves = np.hstack(
            [shifts * zero, *((shifts[:, i] * place[:, j])[:, None] for i, j in pairs)]
        )
        of_moves, of_shared = _common(moves, shared)
        if not of_moves.shape[1]:
            return plain
        from scipy.linalg import qr

        (pinned, moving), pair = map(_taking_part, (of_moves, of_shared)), plain.pins.pair
        pair[tuple(np.transpose(pairs))] = pinned[width:]
        pins = Pins(pinned[:width], pair.diagonal().copy(), pair | pair.T)
        spare = qr(of_shared.T, mode="r", pivoting=True)[1][: of_shared.shape[1]]
        return Spelling(pins, counted, seen[moving], seen[spare])

    def loosened(self, at: Parameters) -> Parameters:
        """The same point, with the populations free to move in place of the spare values."""
        free = at.with_parts(at.parts(), Pins.none(len(self.pins.centre)))
        return replace(free, used=np.setdiff1d(self.seen, self.spare))

    def pinned(self, at: Parameters) -> Parameters:
        """The same model, with each site standard that shared values stand for."""
        pinned = replace(at.with_parts(at.parts(), self.pins), used=self.seen)
        if not len(self.spare):
            return pinned
        shift, stretch = np.zeros(at.joint.layout.size), np.ones(at.joint.layout.size)
        each = zip(at.family.parts, at.family.places, at.family.coordinates, strict=False)
        for part, places, own in each:
            mean, sd = part.moments({name: at.placed[x][None] for name, x in places.items()})
            shift[own], stretch[own] = (
                mean[0] * self.pins.centre[own],
                sd[0] ** self.pins.spread[own],
            )
        return replace(pinned, shared=absorbed(at, shift, stretch, self.moving))


def is_redundant(marginal: Marginal) -> bool:
    """Whether some of the scores follow from the others, so that a pin may have been missed."""
    scores = marginal.scores / np.linalg.norm(marginal.scores, axis=0).clip(1e-30)
    both = len(marginal.at.free) and len(marginal.at.used)
    return bool(both and np.linalg.eigvalsh(scores.T @ scores)[0] < 1e-2)


def above(joint: Joint) -> tuple[Array, Array]:
    """The shared values of an upper level: its ``(groups, q)`` etas, and those that were added."""
    levels, names = levels_of(joint.bound.model), [x.partition("[")[0] for x in joint.shared.names]
    etas = [
        np.flatnonzero(np.isin(names, eta_of(k))).reshape(n, -1) for k, n in levels.upper.items()
    ]
    added = np.isin(names, [f"{k}_{x}" for k in levels.free for x in ("sd", "median")])
    return np.hstack(etas) if etas else np.zeros((0, 0), np.int64), np.flatnonzero(added)


def of_the_model(joint: Joint) -> Array:
    """The shared values that are not `above`."""
    return np.setdiff1d(np.arange(len(joint.shared)), np.append(*above(joint)))


def seen_by_data(at: Parameters) -> Array:
    every, probe = of_the_model(at.joint), Probe.of(at, len(at.joint))
    return every[at.joint.scored(probe.units, probe.points, at.shared, every)[1].any((0, 1))]


def knowing_moves(at: Parameters, seen: Array) -> Parameters:
    """With a joint that knows which shared values are moves around here."""
    probe = Probe.of(at, 1024)
    return at.with_joint(with_moves(at.joint, probe.units, probe.points[:, 0], at.shared, seen))


def _places(probe: Probe) -> Array:
    """The point behind each row of a change."""
    weight = probe.joint.read(probe.units, probe.points, probe.shared, described=True)["weight"]
    units, nodes, *_ = np.nonzero(weight > 0)
    flat = probe.points.reshape(-1, probe.points.shape[2])
    return np.vstack([probe.points[units, nodes]] * 2 + [flat] * probe.joint.irregular)


def _common(first: Array, second: Array) -> tuple[Array, Array]:
    """The combinations of unit columns of each matrix that those of the other can make too."""
    size = np.sqrt(np.square(first).sum(1) + np.square(second).sum(1))
    least = 0.3 * np.median(size[size > 0]) if size.any() else 0  # far below it is rounding
    first, second = (x[size > 0] / size[size > 0, None].clip(least) for x in (first, second))
    for _ in range(2):
        (one, into_one), (other, into_other) = _basis(first), _basis(second)
        left, cosines, right = np.linalg.svd(one.T @ other, full_matrices=False)
        near = cosines > 0.99
        # A difference across a kink is wrong, so the worst rows do not count.
        misfit = np.square(one @ left[:, near] - other @ right[near].T).sum(1)
        if not near.any():
            break
        first, second = (x[misfit <= np.quantile(misfit, 0.98)] for x in (first, second))
    same = 1 - cosines**2 < _SAME**2
    return into_one @ left[:, same], into_other @ right[same].T


def _basis(matrix: Array) -> tuple[Array, Array]:
    """Orthonormal, and how to make it from the columns once each has length 1."""
    left, values, right = np.linalg.svd(
        matrix / np.linalg.norm(matrix, axis=0).clip(1e-30), full_matrices=False
    )
    kept = values > 1e-4 * values[0]
    return left[:, kept], right[kept].T / values[kept]


def _taking_part(combinations: Array) -> Array:
    return np.linalg.norm(np.linalg.qr(combinations)[0], axis=1) > 0.03


def absorbed(at: Parameters, shift: Array, stretch: Array, movable: Array) -> Array:
    """The shared values that do to a point ``x`` what the present ones do to ``shift + stretch x``.

    Gauss-Newton steps keep the predictions as they are, while the points go there in stages.
    """
    probe, shared = Probe.of(at, 48), at.shared.copy()
    stages = min(12, math.ceil(2 * np.maximum(abs(shift), abs(np.log(stretch))).max()))
    for share in [*np.linspace(0, 1, stages + 1)[1:].repeat(2), 1.0]:
        scale = stretch**share
        way = np.where(abs(stretch - 1) > 1e-6, (scale - 1) / (stretch - 1 + 1e-30), share)
        points = (probe.points - shift * way) / scale
        off, steps = probe.change(points, shared), STEP * np.eye(len(shared))[movable]
        slopes = np.stack([probe.change(points, shared + x) - off for x in steps], 1) / STEP
        size = np.linalg.norm(slopes, axis=1).clip(1e-9)
        step = np.linalg.lstsq(slopes / size[:, None], off / size, rcond=1e-6)[0]
        shared[movable] -= step / max(1, abs(step).max() / 2)
    return shared
