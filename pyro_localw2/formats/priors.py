"""A prior that keeps a value within its bounds."""

import math
from typing import NamedTuple

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import ComposeTransform, biject_to, constraints

from .formulas import number


class _Onto(ComposeTransform):
    """Torch's own bijections onto a bounded support claim to reach every number."""

    def __init__(self, support: constraints.Constraint) -> None:
        super().__init__([biject_to(support)])
        self.support = support

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        return self.support


def support_of(low: float, high: float) -> constraints.Constraint:
    if math.isinf(high):
        return constraints.real if math.isinf(low) else constraints.greater_than(low)
    return constraints.less_than(high) if math.isinf(low) else constraints.interval(low, high)


class Prior(NamedTuple):
    """Normal in unconstrained space."""

    loc: float
    scale: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def median(self) -> float:
        return float(biject_to(support_of(self.low, self.high))(number(self.loc)))

    def like(self, tensor: Tensor) -> dist.Distribution:
        loc, support = tensor.new_tensor(self.loc), support_of(self.low, self.high)
        if support is constraints.real:
            return dist.Normal(loc, self.scale)
        if (self.low, self.high) == (0, math.inf):
            return dist.LogNormal(loc, self.scale)
        return dist.TransformedDistribution(dist.Normal(loc, self.scale), [_Onto(support)])
