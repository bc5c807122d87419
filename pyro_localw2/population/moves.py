"""Move a population's draws, or a shared value, to see by simulation what that changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..data import Trajectories
from ..model.columns import labels
from ..model.params import belongs_to_module, param_state
from ..model.plates import Nodes
from ..model.run import Draw, Source, Values
from ..model.supports import describe_support, is_logarithmic
from .population import Population, Standard

_LARGEST_PARAM = 64


class Scalar(NamedTuple):
    """One element of a tensor that an optimiser trains."""

    site: str
    label: str
    leaf: Tensor
    position: int
    unit: float = 1.0
    """How far the leaf moves for one SD of the prior. A param has none, and takes 1 or its size."""
    scale: float = 1.0
    """That SD in unconstrained space."""
    log: bool = False


def shared_values(populations: Sequence[Population]) -> Values:
    return {k: x for population in populations for k, x in population.shared_values().items()}


def shared_scalars(populations: Sequence[Population], nodes: Nodes) -> list[Scalar]:
    """Those of the shared sites, and of the params in a run that are no module's weights."""
    scalars = []
    for population in populations:
        start = 0
        for site in population.common:
            assert population.shared is not None
            log, names = is_logarithmic(site.support), labels(site.name, site.free_shape)
            for i, (label, scale) in enumerate(zip(names, site.scale, strict=True), start):
                scalars.append(Scalar(site.name, label, population.shared, i, 1.0, scale, log))
            start += len(names)
    store = param_state()
    for name in (name for name, site in nodes.items() if site["type"] == "param"):
        leaf, constraint = store["params"].get(name), store["constraints"].get(name)
        if leaf is None or not leaf.requires_grad or leaf.numel() > _LARGEST_PARAM:
            continue
        if not belongs_to_module(name, leaf):
            log = is_logarithmic(describe_support(constraint))
            sizes = leaf.abs().flatten().clamp(1, None if constraint is constraints.real else 1)
            pairs = enumerate(zip(labels(name, leaf.shape), sizes.tolist(), strict=True))
            scalars += [Scalar(name, label, leaf, i, x, x, log) for i, (label, x) in pairs]
    return scalars


def has_modules(nodes: Nodes) -> bool:
    """Whether a run has a module's weights to train, which only a gradient can."""
    pairs = [x for x in param_state()["params"].items() if x[0] in nodes]
    return any(x.requires_grad and belongs_to_module(name, x) for name, x in pairs)


@contextmanager
def nudged(scalars: Sequence[Scalar], steps: Sequence[float]) -> Iterator[None]:
    """Move each by its step, in SDs of its prior, until the block ends."""
    before = {x.leaf: x.leaf.detach().clone() for x in scalars}
    try:
        for x, step in zip(scalars, steps, strict=True):
            index = np.unravel_index(x.position, x.leaf.shape)
            x.leaf.data[index] += step * x.unit
        yield
    finally:
        for leaf, value in before.items():
            leaf.data.copy_(value)


def moved_source(
    populations: Sequence[Population],
    data: Trajectories | None,
    move: Callable[[int, Standard], Tensor],
) -> tuple[Values, Source]:
    """The shared values, and fresh draws whose points are ``move(population's index, draws)``."""
    inputs = [x.encoding.of_values(data, 0 if data is None else len(data)) for x in populations]

    def source(rows: Tensor, copies: int) -> Draw:
        values, weights = Values(), []
        for index, (population, given) in enumerate(zip(populations, inputs, strict=True)):
            given = given if given is None else given[rows.cpu() % len(given)].repeat(copies, 1)
            drawn = population.standard(copies * len(rows), given)
            values |= drawn.classes | population.constrain(move(index, drawn))
            weights += [] if drawn.log_weight is None else [drawn.log_weight]
        return Draw(values, torch.stack(weights).sum(0) if weights else None)

    return shared_values(populations), source
