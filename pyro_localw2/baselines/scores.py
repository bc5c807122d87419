"""How well a population predicts subjects, and how close it is to a known truth."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..infer.columns import columns
from ..infer.plates import Message, frame_of, is_latent
from ..infer.process import seeded
from ..infer.simulation import Model, Simulation, Simulator
from ..infer.sites import Site, Survey
from ..infer.study import Study
from ..transport import scaled_error

_SIMULATIONS = 200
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

    def __init__(self, model: Model, training: Any, found: Survey) -> None:
        self.model, self.plate = model, found.plate
        self.sites = {site.name: site for site in found.sites}
        study, _ = self._simulate({}, training, 1)
        self.scale = channel_moments(study.observed, study.mask)[1]

    def __call__(self, draws: Mapping[str, Tensor], data: Any, seed: int) -> Tensor:
        """One score for each subject that has a measurement."""
        scores = []
        # With the draws in order, one seed gives every method the same quantiles, and so less
        # of the gap between two methods is chance.
        first = draws[max(draws, key=self._varies)]
        order = first.reshape(len(first), -1)[:, 0].argsort()
        draws = {name: x[order] for name, x in draws.items()}
        with seeded(seed):
            for start in range(0, len(data), _SUBJECTS_AT_ONCE):
                part = data[start : start + _SUBJECTS_AT_ONCE]
                study, simulation = self._simulate(draws, part, _SIMULATIONS)
                values = (study.observed, simulation.recorded(study))
                score = energy_score(*((x / self.scale).flatten(-2) for x in values))
                counts = study.mask.sum((1, 2))
                scores.append((score / counts.sqrt())[counts > 0])
        return torch.cat(scores).cpu()

    def _varies(self, name: str) -> bool:
        return name in self.sites and self.sites[name].per_subject

    @torch.no_grad()
    def _simulate(
        self, draws: Mapping[str, Tensor], data: Any, count: int
    ) -> tuple[Study, Simulation]:
        def predict(data: Any) -> None:
            with _Resample(draws, self.sites, self.plate):
                self.model(data)

        runs = Simulator(predict, lambda data: None, self.plate).runs(count, (data,), {})
        study = Study(runs[0].sites)
        return study, Simulation.of(runs, study.mask)


class _Resample(Messenger):
    """Give each subject one random row of the draws, and the shared sites another."""

    def __init__(self, draws: Mapping[str, Tensor], sites: dict[str, Site], plate: str) -> None:
        super().__init__()
        self.draws, self.sites, self.plate = draws, sites, plate
        self.count = min(map(len, draws.values()), default=1)
        self.rows: Tensor | None = None
        self.row = int(torch.randint(self.count, ()))

    def _pyro_sample(self, msg: Message) -> None:
        if not is_latent(msg) or msg["name"] not in self.draws:
            return
        site, values = self.sites[msg["name"]], self.draws[msg["name"]]
        if (frame := frame_of(msg, self.plate)) is None:
            msg["value"] = values[self.row].reshape(site.layout)
            return
        if self.rows is None:
            self.rows = torch.randint(self.count, (frame.size,))
        msg["value"] = site.arrange(values[self.rows], (), frame.size)


def errors(truth: Mapping[str, Tensor], draws: Mapping[str, Tensor]) -> dict[str, float]:
    """Over the components that vary in ``truth``: the scaled error, and mean absolute errors."""
    true = {name: x for name, x in columns(truth, most=None).items() if np.ptp(x) > 0}
    fitted = columns({name: draws[name] for name in truth}, most=None)
    a, b = (np.stack([each[name] for name in true], 1) for each in (true, fitted))
    return {
        "scaled_error": scaled_error(a, b),
        "mean_error": float(np.abs(a.mean(0) - b.mean(0)).mean()),
        "variance_error": float(np.abs(a.var(0) - b.var(0)).mean()),
    }
