"""The contract of every family of populations, in units of the priors."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

Chart = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a generator's output to the parameters, ``(count, P)``, and the map's log Jacobian."""


class Generator(nn.Module):
    """Draws ``(count, width)`` unconstrained values, in which the prior is a standard Normal."""

    patience = 0
    """The fewest steps at the full rate that it needs, whatever it seems to be doing."""

    def rsample(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """A draw for each row of inputs, and the log probability of any discrete choice in it."""
        raise NotImplementedError

    def adjust(self, factor: Tensor, shift: Tensor, slope: Tensor) -> None:
        """From now on draw ``factor * x + shift + inputs @ slope`` in place of ``x``."""
        raise NotImplementedError

    def hold(self, held: bool) -> None:
        """Keep the weights from optimisers while another generator draws, or give them back."""

    def advance(self, chart: Chart, rate: float) -> None:
        """Follow a step's gradient without an optimiser, at this share of the full rate."""


class Packed(Generator):
    """Keeps all weights in one tensor, since Pyro's cost per step grows with their number."""

    def pack(self, **initial: Tensor) -> None:
        self.shapes = {name: value.shape for name, value in initial.items()}
        self.weights = nn.Parameter(torch.cat([value.flatten() for value in initial.values()]))

    @cached_property
    def places(self) -> dict[str, tuple[slice, tuple[int, ...]]]:
        """Where each weight is in the one tensor, and its shape."""
        ends = pairwise(accumulate((x.numel() for x in self.shapes.values()), initial=0))
        return {
            k: (slice(*at), (*x,)) for (k, x), at in zip(self.shapes.items(), ends, strict=True)
        }

    def hold(self, held: bool) -> None:
        weights = self.weights
        if held == isinstance(weights, nn.Parameter):
            del self.weights
            if held:
                self.register_buffer("weights", weights.data)
            else:
                self.weights = nn.Parameter(weights)

    def unpack(self, weights: Tensor | None = None) -> dict[str, Tensor]:
        """Views of its own weights, or of ``(..., size)`` others."""
        weights = self.weights if weights is None else weights
        parts = weights.split([shape.numel() for shape in self.shapes.values()], -1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {
            name: x if len(shape) == 1 else x.view(*x.shape[:-1], *shape)
            for (name, shape), x in pairs
        }
