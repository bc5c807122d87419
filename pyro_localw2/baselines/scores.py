"""How well a population predicts subjects, and how close it is to a known truth."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._process import seeded
from ..model.bound import bind
from ..model.columns import columns
from ..model.run import Model, Run, Simulation
from ..model.study import Study
from ..model.subjects import Subjects
from ..model.survey import Survey
from ..transport import scaled_error

_SIMULATIONS, _SHARING = 200, 4
"""So many simulations in all, and so many with each draw of the shared sites."""
_SUBJECTS_AT_ONCE = 256


def channel_moments(observed: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and SD over its measurements; an SD of 0 counts as 1."""
    counts = mask.sum((0, 1)).clamp(min=1)
    mean = (observed * mask).sum((0, 1)) / counts
    sd = (((observed - mean) * mask).square().sum((0, 1)) / counts).sqrt()
    return mean, torch.where(sd > 0, sd, 1.0)


def energy_score(observed: Tensor, simulated: Tensor) -> Tensor:
    """``E|X - y| - E|X - X'| / 2`` for ``(N, F)`` values ``y`` and ``(K, N, F)`` draws ``X``.

    It is strictly proper, lower is better, and this estimate is unbiased for any ``K >= 2``.
    """
    errors = (simulated - observed).transpose(0, 1).double()
    count = len(simulated)
    spread = torch.stack([torch.pdist(subject).sum() for subject in errors])
    return errors.norm(dim=2).mean(1) - spread / (count * (count - 1))


class Scorer:
    """The energy score of whole trajectories, each simulated under its subject's own design.

    Distances are root mean squares, with each channel in units of its SD in the training data.
    """

    def __init__(self, model: Model, training: Any, surveyed: Survey) -> None:
        self.bound = bind(model, Subjects.among((training,)), {}, surveyed.plate, {}, None)
        self.varies = {site.name: site.per_subject for site in surveyed.sites}
        study = Study(self.bound.plain.sites)
        self.scale = channel_moments(study.observed, study.mask)[1]

    def __call__(self, draws: Mapping[str, Tensor], data: Any, seed: int) -> Tensor:
        """One score for each subject that has a measurement."""
        scores = []
        # With the draws in order, one seed gives every method the same quantiles, and so less
        # of the gap between two methods is chance.
        first = draws[max(draws, key=lambda name: self.varies.get(name, False))]
        order = first.reshape(len(first), -1)[:, 0].argsort()
        draws = {name: x[order] for name, x in draws.items()}
        with seeded(seed):
            for start in range(0, len(data), _SUBJECTS_AT_ONCE):
                part = data[start : start + _SUBJECTS_AT_ONCE]
                study, simulation = self._simulate(draws, part)
                values = (study.observed, simulation.recorded(study))
                score = energy_score(*((x / self.scale).flatten(-2) for x in values))
                counts = study.mask.sum((1, 2))
                scores.append((score / counts.sqrt())[counts > 0])
        return torch.cat(scores).cpu()

    def _simulate(self, draws: Mapping[str, Tensor], data: Any) -> tuple[Study, Simulation]:
        """Each subject gets one random row of the draws, and the shared sites another."""
        bound, size = self.bound.given((data,), {}), min(map(len, draws.values()), default=1)
        own = {name: x for name, x in draws.items() if self.varies.get(name)}
        common = {name: x for name, x in draws.items() if self.varies.get(name) is False}
        parts = []
        for _ in range(_SIMULATIONS // _SHARING):
            row, index = torch.randint(size, ()), torch.randint(size, (_SHARING, len(data)))
            given = {k: x[row] for k, x in common.items()}, {k: x[index] for k, x in own.items()}
            parts.append(bound.map(Run.outcomes, *given, _SHARING))
        outcomes = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        with torch.no_grad():
            run = bound.run({}, None)
        return Study(run.sites), Simulation.of(outcomes, [run])


def errors(truth: Mapping[str, Tensor], draws: Mapping[str, Tensor]) -> dict[str, float]:
    """Over the components that vary in ``truth``: the scaled error, and mean absolute errors."""
    true = {name: x for name, x in columns(truth, most=None).items() if np.ptp(x) > 0}
    fitted = columns({name: draws[name] for name in truth}, most=None)
    a, b = (np.stack([table[name] for name in true], 1) for table in (true, fitted))
    return {
        "scaled_error": scaled_error(a, b),
        "mean_error": float(np.abs(a.mean(0) - b.mean(0)).mean()),
        "variance_error": float(np.abs(a.var(0) - b.var(0)).mean()),
    }
