"""The learning rate of a fit, and when to stop."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._process import seeded
from ..population.population import Population
from ..settings import SETTINGS

_EVERY = 10


@dataclass
class Schedule:
    """Hold the full rate while the population drifts, then anneal it along a cosine."""

    anneal: int
    hold: int | None = None
    """The number of steps at the full rate, once it is known."""
    settled: bool | None = None
    snapshots: list[Tensor] = field(default_factory=list)

    @staticmethod
    def of(steps: int | None, per_pass: int) -> "Schedule":
        """A study that takes many minibatches can tell more, and is annealed for longer."""
        if steps is not None:
            return Schedule(steps, hold=0)
        fewest, most = SETTINGS.anneal
        return Schedule(min(max(fewest, SETTINGS.passes * per_pass), most))

    @property
    def steps(self) -> int | None:
        return None if self.hold is None else self.hold + self.anneal

    def rate(self, step: int) -> float:
        if self.hold is None or step < self.hold:
            return 1.0
        return 0.5 * (1 + math.cos(math.pi * (step - self.hold) / self.anneal))

    def watch(self, losses: list[float], populations: list[Population]) -> None:
        """Call after each step."""
        step, window = len(losses), SETTINGS.drift_window // _EVERY
        if self.hold is not None or step % _EVERY:
            return
        self.snapshots = [*self.snapshots[-window:], _snapshot(populations)]
        if len(self.snapshots) > window and step % (2 * _EVERY) == 0:
            waiting = any(p.generator and step < p.generator.patience for p in populations)
            self.settled = not (waiting or _drifts(torch.stack(self.snapshots)) or _falls(losses))
            if self.settled or step >= SETTINGS.longest_hold:
                self.hold = step


def _snapshot(populations: list[Population]) -> Tensor:
    """Rows of (value, the change in it that matters), from the same random numbers each time."""
    rows = [torch.zeros(0, 2)]
    with seeded(0), torch.no_grad():
        for population in populations:
            draws = population.standard(512).points.cpu().double()
            if draws.shape[1]:
                covariance = torch.atleast_2d(draws.T.cov()) + 1e-12 * torch.eye(draws.shape[1])
                sd = covariance.diag().sqrt()
                widths = torch.cat([sd.log(), torch.linalg.eigvalsh(covariance).abs().log() / 2])
                rows.append(torch.stack([draws.mean(0), 0.2 * sd.clamp(min=0.02)], 1))
                # A spread that has shrunk to nothing keeps shrinking, to no effect.
                widths = widths.clamp(min=math.log(0.005))
                rows.append(torch.stack([widths, torch.full_like(widths, SETTINGS.drift)], 1))
            for weight in population.shared, *population.classes.parameters():
                if weight is not None:
                    values = weight.flatten().cpu().clamp(-6, 6)
                    rows.append(torch.stack([values, torch.full_like(values, SETTINGS.drift)], 1))
    return torch.cat(rows)


def _drifts(snapshots: Tensor) -> bool:
    """Whether anything moved far, and mostly in one direction."""
    values, matters = snapshots[..., 0], snapshots[-1, :, 1]
    net, travelled = (values[-1] - values[0]).abs(), values.diff(dim=0).abs().sum(0)
    return bool(((net > matters) & (net > 0.7 * travelled)).any())


def _falls(losses: list[float]) -> bool:
    earlier, later = torch.tensor(losses[-SETTINGS.drift_window :], dtype=torch.float64).chunk(2)
    error = ((earlier.var() + later.var()) / len(later)).sqrt()
    return bool(earlier.mean() - later.mean() > max(4 * error, 0.02 * later.mean().abs()))
