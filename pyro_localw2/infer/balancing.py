"""Even out the gradient over directions in parameter space."""

import torch
from torch import Tensor, nn

_MEMORY = 0.95
_EVERY = 5
_DAMPING = 0.01
"""No direction gains more than ten times on another."""


class Balance:
    """A forward hook for a generator, which whitens the gradient of its draws.

    Where parameters trade with each other, the pull across their ridge drowns the pull along it.
    Adam rescales each weight alone and cannot part the two. The truth stays stationary, since
    every draw's gradient passes through the same matrix, which earlier steps have set.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.moments: Tensor | None = None
        self.matrix: Tensor | None = None

    def __call__(self, generator: nn.Module, inputs: object, output: tuple[Tensor, None]) -> None:
        if output[0].requires_grad:
            output[0].register_hook(self._whiten)

    def _whiten(self, grad: Tensor) -> Tensor:
        whitened = grad if self.matrix is None else grad @ self.matrix
        wide = grad.double()
        if self.moments is None:
            self.moments = wide.new_zeros(wide.shape[1], wide.shape[1])
        self.moments.addmm_(wide.T, wide, beta=_MEMORY)
        if self.steps % _EVERY == 0:
            variances, axes = torch.linalg.eigh(self.moments.nan_to_num_(0, 0, 0))
            variances = variances / variances[-1].clamp(min=1e-300) + _DAMPING
            # Scaled to keep the gradient's length, on which its clipping depends.
            self.matrix = (axes * (variances.mean() / variances).sqrt() @ axes.T).to(grad)
        self.steps += 1
        return whitened
