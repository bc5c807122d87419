"""The losses that Xia et al., Neural Networks 193 (2026) 107893, set beside local W2.

Each is a mean over the measured times, in the data's units.
"""

import math
from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor

from ..infer.losses.objective import Distance, Measure, Pilots, SimulationLoss
from ..infer.losses.terms import gradient_only
from ..infer.notices import Notices
from ..model.run import Simulation
from ..model.study import Study
from ..transport import local_w2
from .applicability import require_one_grid

_KERNELS = 5


class _PerTimeLoss(SimulationLoss):
    _needs_one_grid = True

    def __init__(
        self,
        *,
        slices: int | None = None,
        times: Tensor | None = None,
        plate: str | None = None,
        num_particles: int = 1,
        prior_weight: float = 0.0,
    ) -> None:
        super().__init__(
            times=times, plate=plate, num_particles=num_particles, prior_weight=prior_weight
        )
        if slices is not None and (not isinstance(slices, int) or slices < 1):
            raise ValueError(f"slices={slices!r} must be a positive integer, or None for all.")
        self.slices = slices

    @abstractmethod
    def _between(self, observed: Tensor, simulated: Tensor, measured: Tensor) -> Tensor:
        """The mean over times for ``(T, N, D)`` values, zero where ``measured`` is false."""

    def measure(
        self, study: Study, pilots: Pilots, earlier: Measure | None, notices: Notices
    ) -> Measure:
        if self._needs_one_grid:
            require_one_grid(study, type(self).__name__)
        return partial(self._distance, study)

    def _distance(self, study: Study, simulation: Simulation) -> Distance:
        times = study.mask.any(2).any(0).nonzero()[:, 0]
        if self.slices is not None:
            times = times[torch.randperm(len(times))[: self.slices]]
        observed, mask = (x.transpose(0, 1)[times] for x in (study.observed, study.mask))
        draws = simulation.recorded(study).transpose(1, 2)[:, times]
        return Distance(torch.stack([self._between(observed, x, mask) for x in draws]).mean())


class TimeDecoupledW2Loss(_PerTimeLoss):
    """``W2²`` between all observed and all simulated subjects, at each time on its own.

    Args:
        slices: Use this many random times in a step, which is unbiased. By default all.
        times, plate, num_particles, prior_weight: As for `LocalW2Loss`.
    """

    def _between(self, observed: Tensor, simulated: Tensor, measured: Tensor) -> Tensor:
        x, y, mask = (values.transpose(0, 1) for values in (observed, simulated, measured))
        return local_w2(x, y, None, math.inf, mask=mask)


class MMDLoss(_PerTimeLoss):
    """The maximum mean discrepancy ``E k(x, x) - 2 E k(x, y) + E k(y, y)`` at each time.

    ``k`` is the sum of ``exp(-|x - y|² / (c b))`` over ``c = 1/4, 1/2, 1, 2, 4``, where ``b`` is
    the mean squared distance between the pooled points at that time, held constant.

    Args:
        slices: Use this many random times in a step, which is unbiased. By default all.
        times, plate, num_particles, prior_weight: As for `LocalW2Loss`.
    """

    def _between(self, observed: Tensor, simulated: Tensor, measured: Tensor) -> Tensor:
        values = []
        for x, y, present in zip(observed, simulated, measured.any(2), strict=True):
            points = torch.cat([x[present], y[present]])
            points = points - points.detach().mean(0)
            bandwidth = 2 * points.detach().var(0).sum().clamp(min=1e-30)
            values.append(_discrepancy(points / (bandwidth * 2 ** (_KERNELS // 2)).sqrt()))
        return torch.stack(values).mean()


def _discrepancy(points: Tensor) -> Tensor:
    """Between the two halves of ``points``, which are in units of the widest bandwidth.

    Each narrower kernel is the last one squared. The gradient is written out, so that no
    ``(N, N)`` matrix is kept for a backward pass.
    """
    fixed, count = points.detach(), len(points) // 2
    signs = fixed.new_tensor([1 / count, -1 / count]).repeat_interleave(count)
    lengths = fixed.square().sum(1)
    kernel = (lengths[:, None] + lengths).addmm_(fixed, fixed.T, beta=-1, alpha=2).exp_()
    value, slopes = signs @ (kernel @ signs), kernel.clone()
    for index in range(1, _KERNELS):
        slopes.add_(kernel.square_(), alpha=2**index)
        value += signs @ (kernel @ signs)
    towards = slopes @ (signs[:, None] * fixed) - (slopes @ signs)[:, None] * fixed
    return value + gradient_only((4 * signs[:, None] * towards * points).sum())


class MSELoss(_PerTimeLoss):
    """The squared distance of each subject from its own simulation.

    It is least for a population with no spread, and is here to show that. Its arguments are
    those of `MMDLoss`.
    """

    _needs_one_grid = False

    def _between(self, observed: Tensor, simulated: Tensor, measured: Tensor) -> Tensor:
        return ((observed - simulated).square().sum((1, 2)) / measured.any(2).sum(1)).mean()


class MeanVarianceLoss(MSELoss):
    """Mean²+Var: `MSELoss` plus ``|Var(observed) - Var(simulated)|`` at each time.

    As published, ``Var`` is the sum over subjects of squared deviations, not their mean.
    """

    _needs_one_grid = True

    def _between(self, observed: Tensor, simulated: Tensor, measured: Tensor) -> Tensor:
        def scatter(values: Tensor) -> Tensor:
            mean = values.sum(1, keepdim=True) / measured.sum(1, keepdim=True).clamp(min=1)
            return ((values - mean) * measured).square().sum((1, 2))

        gap = (scatter(observed) - scatter(simulated)).abs().mean()
        return super()._between(observed, simulated, measured) + gap
