"""What every sampler is: chains for a batch of densities, which advance together."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .density import Density, State
from .frame import Frame
from .warmup import Pilot, run_pilot

_LEAST_PILOT, _LEAST_TUNING = 30, 20
"""Steps that are taken however short a warm-up was asked for, since no default step is safe."""
_UNEXPLAINED = 0.25
"""Nats between two draws that the gradient may fail to account for, as rounding can."""
_APART = 8.0
"""Pilots whose means differ by so many of their SDs are in different modes."""
_LINES = 96
"""Between pilot draws, along which that is checked. They cross a jump that parts off 2% of them."""


class Chains:
    """Chains from ``(B, C, d)`` starts. A subclass moves ``state``, which is inside ``frame``.

    ``scouts`` are more points, spread as widely as is plausible, for a sampler that searches.
    """

    state: State
    frame: Frame

    def __init__(self, density: Density, start: Tensor, scouts: Tensor | None = None) -> None:
        self.density, self.start = density, start
        self.scouts = start if scouts is None else scouts

    def warm_up(self, steps: int, frame: Frame | None = None) -> Iterator[None]:
        """Yields about ``steps`` times. ``frame`` is a first guess."""
        pilot = yield from run_pilot(self.density, self.start, max(steps // 2, _LEAST_PILOT), frame)
        self.frame, self.state = pilot.frame, pilot.state
        self.parted = _parted(pilot.draws)
        self.density = pilot.frame.inside(self.density)
        yield from self.tune(pilot, max(steps - steps // 2, _LEAST_TUNING))

    def tune(self, pilot: Pilot, steps: int) -> Iterator[None]:
        raise NotImplementedError

    def keep(self, index: Tensor) -> None:
        """Go on with these chains, of which any may be repeated."""
        self.state = self.state.columns(index)

    def advance(self) -> Tensor:
        """Move on by one draw, and tell which ``(B, C)`` chains diverged."""
        raise NotImplementedError

    @property
    def point(self) -> Tensor:
        return self.frame.place(self.state.point)

    def diagnostics(self) -> dict[str, Any]:
        """Plain numbers since the warm-up, for the worst of the densities."""
        raise NotImplementedError

    def doubts(self) -> list[str]:
        """Why the draws may be wrong."""
        message = (
            "The warm-up's chains settled far apart, so the density has separated modes, and this "
            "sampler stays in one. Use LeapPoint; or, if there is only one, a longer warm-up."
        )
        return [message] if self.parted else []


def _parted(draws: Tensor) -> bool:
    means, within = draws.mean(2), draws.var(2).mean(1).sqrt()
    return bool((means.amax(1) - means.amin(1) > _APART * within).any())


def require_smooth(density: Density, pilot: Pilot) -> None:
    """Refuse a density that its gradient does not describe, for samplers that see only that."""
    (densities, chains, length, _), rows = pilot.draws.shape, torch.arange(len(pilot.draws))
    count = max(_LINES // densities, _LINES // 8)
    chain, when = torch.randint(chains, (count,)), torch.randint(length, (2, count))
    ends = pilot.draws[:, chain, when].transpose(0, 1)  # within a chain, and so within a mode
    worst = _unexplained(density, ends, 4).argmax(1)
    if (_unexplained(density, ends[:, rows, worst, None], 64) > 0).any():
        raise ValueError(
            "The log density changes by more than its gradient accounts for: it jumps, or a part "
            "of it is computed outside autograd. This sampler follows only the gradient, so its "
            "draws would be wrong. Use MetricLangevin or LeapPoint, which test every move."
        )


def _unexplained(density: Density, ends: Tensor, pieces: int) -> Tensor:
    """Along ``(2, B, K, d)`` lines, beyond what the trapezoid rule itself may miss."""
    step = ((ends[1] - ends[0]) / pieces)[:, :, None]
    points = ends[0][:, :, None] + step * torch.arange(pieces + 1)[:, None]
    state = density.at(points.flatten(1, 2))
    value = state.value.view(points.shape[:3])
    slope = (state.gradient.view(points.shape) * step).sum(3)
    gap = (value[..., -1] - value[..., 0] - torch.trapezoid(slope)).abs()
    slack = _UNEXPLAINED + slope.diff(2).abs().sum(2) + 1e-6 * value.abs().amax(2)
    return (gap - slack).nan_to_num(-torch.inf)
