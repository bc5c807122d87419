"""The distributions that a stream states: likelihoods, correlated errors and priors."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

from ..formulas import stacked


class _Broadcasting(TorchDistribution):
    """Its parameters broadcast against its batch shape."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support: Any = constraints.real

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        twin = copy(self)
        TorchDistribution.__init__(twin, torch.Size(batch_shape), validate_args=False)
        return twin


class Penalised(TorchDistribution):
    """The density of ``$PRIOR``, which may be flat or vast. So draws are those of the ``start``."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, start: Any, log: Callable[[Tensor], Tensor]) -> None:
        self.start, self.log = start, log
        super().__init__(start.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.start.support

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.start.rsample(sample_shape)

    def icdf(self, value: Tensor) -> Tensor:
        return self.start.icdf(value)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log(value.double()).to(value.dtype) + 0 * value


class Stated(_Broadcasting):
    """A likelihood as the stream writes it. Without ``outcomes``, its draws are NaN."""

    support = constraints.nonnegative_integer  # so that an OFV has no ln 2π to leave out
    has_rsample = True

    def __init__(
        self, log: Callable[[Tensor], Tensor], outcomes: Tensor, shape: Sequence[int]
    ) -> None:
        self.log, self.outcomes, self.likelihood_only = log, outcomes, not len(outcomes)
        super().__init__(torch.Size(shape), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log(value.double()).to(value.dtype)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The probability of each outcome, along a first axis; the mean; and the variance."""
        if self.likelihood_only:
            raise NotImplementedError(
                "The stream's likelihood is no distribution of DV over grades or counts, so it can "
                "be fitted, but not simulated."
            )
        grid = self.outcomes.reshape(-1, *[1] * len(self.batch_shape))
        probs = self.log_prob(grid).nan_to_num(-1e30).softmax(0)
        mean = (probs * grid).sum(0)
        return probs, mean, (probs * (grid - mean).square()).sum(0).clamp(min=1e-12)

    @property
    def mean(self) -> Tensor:
        return self._moments[1].expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self._moments[2].expand(self.batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """An exact outcome, which moves with the mean and SD as a continuous draw would."""
        shape = (*sample_shape, *self.batch_shape)
        if self.likelihood_only:
            return self.outcomes.new_full(shape, math.nan)
        probs, mean, variance = self._moments
        below = probs.detach().cumsum(0)[:-1].movedim(0, -1)
        drawn = self.outcomes[(below < below.new_empty(*shape, 1).uniform_()).sum(-1)]
        smooth = mean + variance.sqrt() * ((drawn - mean) / variance.sqrt()).detach()
        return drawn + (smooth - smooth.detach())


class Correlated(_Broadcasting):
    """Normal channels with a lower Cholesky ``root``. Each term is given the channels before it."""

    has_rsample = True

    def __init__(self, means: list[Tensor], root: list[list[Tensor]]) -> None:
        self.means, self.root = means, root
        self.loc = stacked(means)
        self.scale = stacked([sum(x * x for x in row) ** 0.5 for row in root])
        self.loc, self.scale = torch.broadcast_tensors(self.loc, self.scale)
        super().__init__(self.loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expand(self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        scores, terms = list[Tensor](), []
        for x, mean, (*others, sd) in zip(value.unbind(-1), self.means, self.root, strict=True):
            scores.append((x - mean - sum(a * z for a, z in zip(others, scores, strict=True))) / sd)
            terms.append(-0.5 * scores[-1] ** 2 - sd.log() - 0.5 * math.log(2 * math.pi))
        return stacked(terms)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.loc.new_empty(*sample_shape, *self.batch_shape).normal_()
        noises = [(stacked(row) * draws[..., : len(row)]).sum(-1) for row in self.root]
        return self.loc + stacked(noises)
