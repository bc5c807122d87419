"""Weight-uncertain networks: every weight is Normal, and is redrawn for each subject."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

KNEE = 1.25
"""With this much room, ``tanh`` makes a standard Normal nearly uniform."""
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "elu": nn.functional.elu,
    "relu": torch.relu,
    "linear": torch.positive,
}
Chart = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a generator's output to the parameters, ``(count, P)``, and the map's log Jacobian."""


class Generator(nn.Module):
    """Maps ``(count, inputs)`` to ``(count, width)`` random parameters and their log weights."""

    patience = 0
    """The fewest steps at the full rate that it needs, whatever it seems to be doing."""

    def advance(self, chart: "Chart", rate: float) -> None:
        """Called before each training step, with the share of the full learning rate in force."""


class _Packed(Generator):
    """Keeps all weights in one tensor, since Pyro's cost per step grows with their number."""

    def pack(self, **initial: Tensor) -> None:
        self.shapes = {name: value.shape for name, value in initial.items()}
        ends = accumulate((shape.numel() for shape in self.shapes.values()), initial=0)
        self.starts = dict(zip(initial, ends, strict=False))
        self.weights = nn.Parameter(torch.cat([value.flatten() for value in initial.values()]))

    def unpack(self) -> dict[str, Tensor]:
        parts = self.weights.split([shape.numel() for shape in self.shapes.values()])
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: x if len(shape) == 1 else x.view(shape) for (name, shape), x in pairs}


def uncertain_linear(inputs: Tensor, mean: Tensor, sd: Tensor, bias: Tensor) -> Tensor:
    """``inputs @ W + bias`` with a fresh ``W ~ Normal(mean, sd)`` for each row.

    Drawing the outputs from their Gaussian has the same law as drawing every weight.
    """
    spread = (inputs.square() @ sd.square() + 1e-20).sqrt()
    return torch.addcmul(torch.addmm(bias, inputs, mean), spread, torch.randn_like(spread))


class Network(_Packed):
    """A Gaussian population, plus hidden layers that bend it.

    The first layer has standard Normal weights on the input 1, which gives ``z``. It reaches the
    output directly, so the network starts at the prior and has Gaussian tails, and through the
    hidden layers. Scales are learned as logarithms, so that a population far narrower than its
    prior is as easy to reach as any other, and so is the sharp step between two modes.
    """

    def __init__(
        self,
        width: int,
        inputs: int,
        hidden: list[int],
        activation: str = "tanh",
        residual: bool = False,
        correlated: bool = True,
    ) -> None:
        super().__init__()
        self.width, self.depth = width, len(hidden)
        self.activation, self.residual, self.correlated = activation, residual, correlated
        initial = {name: torch.zeros(width) for name in ("shift", "stretch", "direct", "bias")}
        initial["mix"] = torch.zeros(width, width)
        if inputs:
            initial |= {"slope": torch.zeros(inputs, width), "fan": torch.zeros(inputs, width)}
        for layer, (fan_in, fan_out) in enumerate(pairwise([width + inputs, *hidden])):
            initial[f"mean{layer}"] = nn.functional.normalize(torch.randn(fan_in, fan_out), dim=0)
            initial[f"sd{layer}"] = torch.full((fan_in, fan_out), 0.02 / math.sqrt(fan_in))
            initial[f"bias{layer}"] = torch.linspace(-1.6, 1.6, fan_out)
            initial[f"gain{layer}"] = torch.zeros(fan_out)
        if hidden:
            initial |= {"left": torch.zeros(width), "right": torch.zeros(width)}
            initial["mean"] = torch.zeros(hidden[-1], width)
            initial["sd"] = torch.full((hidden[-1], width), 0.02)
        self.pack(**initial)

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        # Drawing without a gradient stays in torch, so that sampling a saved fit compiles nothing.
        usual = self.depth == 1 and self.activation == "tanh" and not self.residual
        if usual and inputs.is_cpu and torch.is_grad_enabled():
            return _InKernels.apply(self.weights, self, inputs), None
        return self._in_torch(inputs), None

    def _in_torch(self, inputs: Tensor) -> Tensor:
        w = self.unpack()
        z = torch.randn(len(inputs), self.width, dtype=inputs.dtype, device=inputs.device)
        direct = z
        if self.depth:
            # Bounded units cannot shorten a tail, so each has a brake of its own. It cannot also
            # lengthen one, or a subgroup would be fitted by a tail that runs on past it.
            brake = torch.where(z < 0, w["left"], w["right"]).mul(4).sub(3).sigmoid()
            direct = z - brake * (z - KNEE * (z / KNEE).tanh())
        core = torch.addcmul(w["bias"], direct, w["direct"].exp())
        if self.depth:
            core = core + self._bend(torch.cat([z, inputs], 1) if inputs.shape[1] else z, w)
        shift = w["shift"]
        if inputs.shape[1]:
            core = core * (0.5 * inputs @ w["fan"]).exp()
            shift = torch.addmm(shift, inputs, w["slope"])
        if self.correlated and self.width > 1:
            core = torch.addmm(core, core, w["mix"].triu(1))
        return torch.addcmul(shift, core, w["stretch"].exp())

    def _bend(self, units: Tensor, w: dict[str, Tensor]) -> Tensor:
        for layer in range(self.depth):
            mean, sd, bias = (w[f"{part}{layer}"] for part in ("mean", "sd", "bias"))
            sharpness = 3 * (2 * w[f"gain{layer}"]).exp()
            output = ACTIVATIONS[self.activation](
                uncertain_linear(units, mean, sd, bias) * sharpness
            )
            output = output if self.activation == "tanh" else output / sharpness
            units = units + output if self.residual and output.shape == units.shape else output
        zero = torch.zeros_like(w["bias"])
        return uncertain_linear(units, w["mean"], w["sd"], zero) / math.sqrt(units.shape[1])


class _InKernels(torch.autograd.Function):
    """`Network._in_torch`, on the same random numbers."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, network: Network, inputs: Tensor) -> Tensor:
        from .network_kernels import PARTS, forward

        widths = network.width, network.shapes["bias0"][0], network.width
        z, *noise = (torch.randn(len(inputs), n, dtype=inputs.dtype).numpy().T for n in widths)
        ctx.w = weights.numpy(force=True).astype(float)
        ctx.at = np.array([network.starts.get(name, 0) for name in PARTS])
        rows = np.concatenate([z, inputs.numpy().T, *noise]).astype(float, order="C")
        first = network.width + inputs.shape[1]
        output, ctx.kept = forward(ctx.w, ctx.at, rows[:first], rows[first:], network.width, KNEE)
        return torch.from_numpy(output.T.astype(z.dtype, order="C"))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        from .network_kernels import backward

        given = grad.numpy()
        total = backward(ctx.w, ctx.at, ctx.kept, given.T.astype(float, order="C"))
        return torch.from_numpy(total).to(grad.dtype), None, None


class PublishedNetwork(_Packed):
    """The plain feed-forward network of Xia et al., whose output is the parameter itself."""

    def __init__(
        self,
        width: int,
        inputs: int,
        hidden: list[int],
        activation: str,
        residual: bool,
        weight_sd: float,
        bias: list[float],
        output_bias: list[Any],
    ) -> None:
        super().__init__()
        self.depth, self.activation, self.residual = len(hidden), activation, residual
        initial = {}
        for layer, shape in enumerate(pairwise([inputs or 1, *hidden, width])):
            mean, sd = output_bias if layer == self.depth else bias
            initial[f"mean{layer}"] = weight_sd * torch.randn(shape)
            initial[f"sd{layer}"] = weight_sd * torch.randn(shape)
            initial[f"bias{layer}"] = torch.tensor(mean) + sd * torch.randn(shape[1])
        self.pack(**initial)

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        w = self.unpack()
        constant = 0.1 if self.residual else 1.0
        units = inputs if inputs.shape[1] else inputs.new_full((len(inputs), 1), constant)
        for layer in range(self.depth + 1):
            output = uncertain_linear(units, *(w[f"{x}{layer}"] for x in ("mean", "sd", "bias")))
            if layer < self.depth:
                output = ACTIVATIONS[self.activation](output)
                output = units + output if self.residual and layer else output
            units = output
        return units, None
