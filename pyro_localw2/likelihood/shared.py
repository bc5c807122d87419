"""Every shared value of a model, sites and params alike, as one unconstrained vector."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import constraints

from ..model.columns import labels
from ..model.plates import Nodes
from ..model.run import Values
from ..model.supports import describe_support, is_logarithmic
from ..population.population import Population


class Shared:
    """In SDs of the priors. A param has none: its unit is 1, or its size if it is unbounded.

    The ``units`` of a value whose prior is too vague for differences are made smaller, in place.

    Attributes:
        sites: How many of the elements, the first, belong to sites.
        leaves: The tensors behind the values, which an optimiser would train.
        names, logs, scales: Each element's label, whether it is a logarithm, and its unit.
    """

    def __init__(self, populations: list[Population], nodes: Nodes) -> None:
        self.populations, state = populations, pyro.get_param_store().get_state()
        self.leaves: list[Tensor] = [x.shared for x in populations if x.shared is not None]
        sites = [site for population in populations for site in population.common]
        self.names = [label for x in sites for label in labels(x.name, x.free_shape)]
        self.logs = [is_logarithmic(site.support) for site in sites for _ in site.loc]
        self.scales = [x for site in sites for x in site.scale]
        self.sites, units = len(self.names), [1.0] * len(self.names)
        for name in (name for name, x in nodes.items() if x["type"] == "param"):
            leaf, constraint = state["params"].get(name), state["constraints"].get(name)
            if leaf is None or not leaf.requires_grad:
                continue
            sizes = leaf.abs().flatten().clamp(1, None if constraint is constraints.real else 1)
            self.leaves.append(leaf)
            self.names += labels(name, leaf.shape)
            self.logs += [is_logarithmic(describe_support(constraint))] * leaf.numel()
            units += sizes.tolist()
        self.scales += units[len(self.scales) :]
        self.units = np.array(units, np.float64)

    def __len__(self) -> int:
        return len(self.names)

    def read(self) -> np.ndarray:
        parts = [leaf.detach().flatten().cpu().double().numpy() for leaf in self.leaves]
        return np.concatenate([self.units[:0], *parts]) / self.units

    def write(self, vector: np.ndarray) -> None:
        parts = torch.from_numpy(vector * self.units).split([x.numel() for x in self.leaves] or [0])
        for leaf, part in zip(self.leaves, parts, strict=False):
            leaf.data.copy_(part.view(leaf.shape))

    def gradient(self, total: Tensor) -> np.ndarray:
        slopes = torch.autograd.grad(total, self.leaves, retain_graph=True, materialize_grads=True)
        return torch.cat([x.flatten().cpu().double() for x in slopes]).numpy() * self.units

    @contextmanager
    def at(self, vector: np.ndarray, gradient: bool = False) -> Iterator[Values]:
        """The shared sites' values, with the params at theirs until the block ends."""
        before = [leaf.detach().clone() for leaf in self.leaves]
        try:
            self.write(vector)
            with torch.set_grad_enabled(gradient):
                values = {
                    k: x for each in self.populations for k, x in each.shared_values().items()
                }
            yield values
        finally:
            for leaf, value in zip(self.leaves, before, strict=True):
                leaf.data.copy_(value)
