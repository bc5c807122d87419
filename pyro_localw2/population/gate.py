"""What the gradient of a population's draws passes through on its way to the weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Gate:
    """Leaves out, and counts, the draws whose gradient is not finite."""

    broken: int = 0

    def __call__(self, draws: Tensor) -> Tensor:
        return _Through.apply(draws, self) if draws.requires_grad else draws

    def backward(self, grad: Tensor) -> Tensor:
        if not grad.sum().isfinite():
            self.broken += int((~grad.isfinite()).any(1).sum())
            grad = grad.nan_to_num(0, 0, 0)
        return grad


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, draws: Tensor, gate: Gate) -> Tensor:
        ctx.gate = gate
        return draws.view_as(draws)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gate.backward(grad), None
