"""The package's own samplers on a derived model, with all chains in one call of the solver."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._process import default_device
from ..samplers.running import chains_of, run_chains
from ..samplers.targets import ModelTarget, Target
from .models import SUBJECTS
from .nuts import Whitening


class _Whitened(Target):
    def __init__(self, whitening: Whitening, args: tuple[Any, ...]) -> None:
        super().__init__({"point": whitening.factors.new_zeros(whitening.size)})
        self.whitening, self.args = whitening, args

    def one(self, point: Tensor) -> Tensor:
        return -self.whitening.potential(self.args, self.split(point)["point"])

    def ways(self) -> Iterator[Callable[[Tensor], Tensor]]:
        guide, model = self.whitening.guide, ModelTarget(self.whitening.bayesian, self.args, {})

        def unconstrained(point: Tensor) -> tuple[Tensor, Tensor]:
            shared, own, _, volume = self.whitening(point)
            parts = guide.shared.split(guide.shared.free(shared))
            free = {site.name: x for site, x in zip(guide.shared.sites, parts, strict=True)}
            free[SUBJECTS] = guide.own.free(own)
            # The model's own target counts the Jacobian of the shared sites.
            volume = volume - guide.shared_values(shared)[1]
            return torch.cat([free[name].flatten() for name in model.like]), volume

        def together(points: Tensor) -> Tensor:
            free, volume = torch.func.vmap(unconstrained)(self.split(points)["point"])
            return model.broadcast(free) + volume

        yield together


def run_sampler(
    sampler: Any, whitening: Whitening, args: tuple[Any, ...], chains: int, warmup: int, draws: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `run_chain`, with a first axis for the chains."""
    target = _Whitened(whitening, args)
    with default_device("cpu"):
        # Twice as wide as the variational fit, so that R-hat has a disagreement to detect.
        start = 2 * torch.randn(1, chains, whitening.size, dtype=torch.float64)
        start = start * target.density.at(start).value.isfinite()[..., None]
        target.choose_way(0.5 * torch.randn_like(start[0, [0, 0, 0]]))
        drawn = run_chains(chains_of(sampler)(target.density, start), warmup, chains, draws)
    for message in drawn.doubts:
        warnings.warn(message, stacklevel=3)
    with torch.no_grad():
        points = drawn.points[0].flatten(0, 1).to(whitening.factors)
        placed = [whitening(point)[:2] for point in points]
    shared, own = (torch.stack(x).unflatten(0, (chains, draws)) for x in zip(*placed, strict=True))
    return shared, own, drawn.diverged[0]
