"""Many starts at once, for shared values whose priors are vague and that no subject's site aids.

A reaction network with only bounds has many maxima, and few starts reach the highest (Raue et al.
2013). All climb together, by Levenberg and Marquardt's steps, so that each step is one solve.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from ...likelihood.parameters import Parameters
from ...likelihood.rules import sobol
from ...likelihood.running import Reading
from ...settings import SETTINGS

_VAGUE = 2.0
"""The SD of a prior, on the unconstrained scale, from which its centre is no guess."""
_STARTS, _STEPS, _HALVING = 128, 80, 16
"""After each ``_HALVING`` steps the lower half is given up."""
_DIFFERENCE = 1e-3
_DAMPINGS = np.geomspace(1e-3, 1e30, 200)[:, None, None]


def best_of_many(priors: Parameters) -> Parameters | None:
    """None where this search does not apply."""
    joint = priors.joint
    used = priors.used[priors.used < joint.shared.sites]
    vague = (np.array(joint.shared.scales)[used] > _VAGUE).any()
    count = min(_STARTS, SETTINGS.work // (len(joint) * max(joint.cost, 1) * (len(used) + 1)))
    if joint.layout.size or joint.classes > 1 or joint.runner.filter or not vague or count < 4:
        return None

    def read(points: Array) -> Reading:
        shared = np.tile(priors.shared, (len(points), 1))
        shared[:, used] = points
        return joint.runner.across(shared)

    starts = sobol(len(used), _STARTS).nodes[:count].clip(-2, 2)
    if not joint.runner.batches(priors.shared):
        starts = starts[:4]
    shared = priors.shared.copy()
    shared[used] = _climbed(read, starts)
    return replace(priors, shared=shared)


@np.errstate(all="ignore")
def _surface(read: Callable[[Array], Reading], points: Array) -> tuple[Array, Array, Array]:
    """Each point's log-likelihood, score and expected information, by forward differences."""
    count, size = points.shape
    moved = points[:, None] + _DIFFERENCE * np.eye(size + 1, size, -1)
    reading = {k: x.reshape(count, size + 1, -1) for k, x in read(moved.reshape(-1, size)).items()}
    value, scale = reading["density"].sum(2), reading["scale"]
    changes = (reading["gap"] - reading["gap"][:, :1]) / scale[:, :1], np.log(scale / scale[:, :1])
    weight = reading["weight"][:, :1]
    roots = np.concatenate([changes[0] * np.sqrt(weight), changes[1] * np.sqrt(2 * weight)], 2)
    roots = np.nan_to_num(roots[:, 1:], posinf=0, neginf=0) / _DIFFERENCE
    information = roots @ roots.swapaxes(1, 2)
    score = (value[:, 1:] - value[:, :1]) / _DIFFERENCE
    score += _DIFFERENCE / 2 * information.diagonal(0, 1, 2)
    sound = np.isfinite(score).all(1) & np.isfinite(information).all((1, 2))
    score[~sound], information[~sound] = 0, 0
    return np.where(sound, value[:, 0], -np.inf), score, information


@np.errstate(all="ignore")
def _climbed(read: Callable[[Array], Reading], points: Array) -> Array:
    """The highest point that is reached. Distances are in SDs of the priors."""
    here: tuple[Array, ...] = points, *_surface(read, points)
    radius = np.full(len(points), 0.3)
    for step in range(1, _STEPS + 1):
        points, value, score, information = here
        sizes, axes = np.linalg.eigh(information)
        along = (score[:, None] @ axes)[:, 0]
        moves = along / (sizes.clip(0) + _DAMPINGS)
        move = moves[(np.linalg.norm(moves, axis=2) <= radius).argmax(0), np.arange(len(points))]
        promised = (move * (along - sizes * move / 2)).sum(1)
        going = np.flatnonzero((promised > 0.01) & np.isfinite(value))
        if not len(going):
            break
        trial = (points + (axes @ move[..., None])[..., 0])[going].clip(-4, 4)
        there = trial, *_surface(read, trial)
        ratio = (there[1] - value[going]) / promised[going]
        length = np.linalg.norm(move[going], axis=1)
        radius[going] = np.where(ratio > 0.25, (2 * length).clip(radius[going], 0.5), length / 3)
        for own, new in zip(here, there, strict=True):
            own[going[ratio > 0]] = new[ratio > 0]
        if not step % _HALVING:
            kept = np.argsort(-value)[: max(len(value) // 2, 4)]
            here, radius = tuple(x[kept] for x in here), radius[kept]
    return here[0][here[1].argmax()]
