"""Weight-uncertain networks: every weight is Normal, and is redrawn for each subject."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ..settings import SETTINGS
from .backward import Drawn
from .generator import Packed

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "elu": nn.functional.elu,
    "relu": torch.relu,
    "linear": torch.positive,
}


def uncertain_linear(inputs: Tensor, mean: Tensor, sd: Tensor, bias: Tensor) -> Tensor:
    """``inputs @ W + bias`` with a fresh ``W ~ Normal(mean, sd)`` for each row.

    Drawing the outputs from their Gaussian has the same law as drawing every weight.
    """
    spread = (inputs.square() @ sd.square() + 1e-20).sqrt()
    return torch.addcmul(torch.addmm(bias, inputs, mean), spread, torch.randn_like(spread))


class Network(Packed):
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
        self.width, self.depth, spread = width, len(hidden), SETTINGS.first_weight_sd
        self.activation, self.residual, self.correlated = activation, residual, correlated
        initial = {name: torch.zeros(width) for name in ("shift", "stretch", "direct", "bias")}
        initial["mix"] = torch.zeros(width, width)
        if inputs:
            initial |= {"slope": torch.zeros(inputs, width), "fan": torch.zeros(inputs, width)}
        for layer, (fan_in, fan_out) in enumerate(pairwise([width + inputs, *hidden])):
            initial[f"mean{layer}"] = nn.functional.normalize(torch.randn(fan_in, fan_out), dim=0)
            initial[f"sd{layer}"] = torch.full((fan_in, fan_out), spread / math.sqrt(fan_in))
            initial[f"bias{layer}"] = torch.linspace(-1.6, 1.6, fan_out)
            initial[f"gain{layer}"] = torch.zeros(fan_out)
        if hidden:
            initial |= {"left": torch.zeros(width), "right": torch.zeros(width)}
            initial["mean"] = torch.zeros(hidden[-1], width)
            initial["sd"] = torch.full((hidden[-1], width), spread)
        self.pack(**initial)

    def rsample(self, inputs: Tensor) -> tuple[Tensor, None]:
        usual = not self.depth or (self.depth, self.activation, self.residual) == (1, "tanh", False)
        if usual and inputs.is_cpu and inputs.itemsize >= 4 and inputs.dtype == self.weights.dtype:
            return Drawn.apply(self.weights, inputs.detach(), self), None
        return self.in_torch(inputs), None

    def in_torch(self, inputs: Tensor) -> Tensor:
        w = self.unpack()
        z = torch.randn(len(inputs), self.width, dtype=inputs.dtype, device=inputs.device)
        direct = z
        if self.depth:
            # Bounded units cannot shorten a tail, so each has a brake of its own. It cannot also
            # lengthen one, or a subgroup would be fitted by a tail that runs on past it.
            brake = torch.where(z < 0, w["left"], w["right"]).mul(4).sub(3).sigmoid()
            direct = z - brake * (z - SETTINGS.knee * (z / SETTINGS.knee).tanh())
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

    @torch.no_grad()
    def adjust(self, factor: Tensor, shift: Tensor, slope: Tensor) -> None:
        w = self.unpack()
        w["stretch"].add_(factor.log())
        w["shift"].mul_(factor).add_(shift)
        if len(slope):
            w["slope"].mul_(factor).add_(slope)

    def _bend(self, units: Tensor, w: dict[str, Tensor]) -> Tensor:
        for layer in range(self.depth):
            mean, sd, bias = (w[f"{part}{layer}"] for part in ("mean", "sd", "bias"))
            sharpness = SETTINGS.sharpness * (2 * w[f"gain{layer}"]).exp()
            sums = uncertain_linear(units, mean, sd, bias)
            output = ACTIVATIONS[self.activation](sums * sharpness)
            output = output if self.activation == "tanh" else output / sharpness
            units = units + output if self.residual and output.shape == units.shape else output
        zero = torch.zeros_like(w["bias"])
        return uncertain_linear(units, w["mean"], w["sd"], zero) / math.sqrt(units.shape[1])


class PublishedNetwork(Packed):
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
        variances: bool = False,
    ) -> None:
        super().__init__()
        self.depth, self.activation, self.residual = len(hidden), activation, residual
        initial = {}
        for layer, shape in enumerate(pairwise([inputs or 1, *hidden, width])):
            mean, sd = output_bias if layer == self.depth else bias
            initial[f"mean{layer}"] = weight_sd * torch.randn(shape)
            spread = weight_sd * torch.randn(shape)
            initial[f"sd{layer}"] = spread.abs().sqrt() if variances else spread
            initial[f"bias{layer}"] = torch.tensor(mean) + sd * torch.randn(shape[1])
        self.pack(**initial)

    def rsample(self, inputs: Tensor) -> tuple[Tensor, None]:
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
