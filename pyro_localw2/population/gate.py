"""What the gradient of a population's draws passes through on its way to the weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..settings import SETTINGS

_EVERY = 5


@dataclass
class Gate:
    """Leaves out, and counts, the draws whose gradient is not finite. It may whiten the rest.

    Where parameters trade with each other, the pull across their ridge drowns the pull along it.
    Adam rescales each weight alone and cannot part the two. The truth stays stationary, since
    every draw's gradient passes through the same matrix, which earlier steps have set.
    """

    whitens: bool = False
    broken: int = 0
    steps: int = 0
    moments: Tensor | None = None
    matrix: Tensor | None = None

    def __call__(self, draws: Tensor) -> Tensor:
        return _Through.apply(draws, self) if draws.requires_grad else draws

    def backward(self, grad: Tensor) -> Tensor:
        if not math.isfinite(grad.sum()):
            self.broken += int((~grad.isfinite()).any(1).sum())
            grad = grad.nan_to_num(0, 0, 0)
        if not self.whitens or grad.shape[1] < 2:
            return grad
        whitened, wide = grad if self.matrix is None else grad @ self.matrix, grad.double()
        if self.moments is None:
            self.moments = wide.new_zeros(wide.shape[1], wide.shape[1])
        self.moments.addmm_(wide.T, wide, beta=SETTINGS.balance_memory)
        if self.steps % _EVERY == 0:
            variances, axes = torch.linalg.eigh(self.moments.nan_to_num_(0, 0, 0))
            variances = variances / variances[-1].clamp(min=1e-300) + SETTINGS.balance_damping
            # Scaled to keep the gradient's length, on which its clipping depends.
            self.matrix = (axes * (variances.mean() / variances).sqrt() @ axes.T).to(grad)
        self.steps += 1
        return whitened


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, draws: Tensor, gate: Gate) -> Tensor:
        ctx.gate = gate
        return draws.view_as(draws)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.gate.backward(grad), None
