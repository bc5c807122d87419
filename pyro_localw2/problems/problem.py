"""A benchmark problem: a model, a way to make its data, and the population that made them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuideList
from pyro.optim import PyroOptim
from torch import Tensor

from .._process import seeded
from ..data import Trajectories
from ..infer import AutoSNN, LocalW2Loss

Parameters = dict[str, Tensor]


@dataclass(frozen=True)
class Published:
    """The training settings of Xia et al., Neural Networks 193 (2026) 107893.

    ``network`` holds arguments of `AutoSNN.published`. Each name in ``separate`` gets its own.
    ``decoupled`` reads the weight decay as AdamW's. Where the paper can be read in several ways,
    each problem has the reading that comes nearest to its results.
    """

    radius: float
    steps: int
    learning_rate: float
    weight_decay: float
    network: dict[str, Any]
    separate: tuple[str, ...] = ()
    decoupled: bool = False

    def arguments(self, model: Callable[..., Any], **loss_options: Any) -> dict[str, Any]:
        """The keywords that make `fit` follow the published recipe."""
        guide: Any = AutoSNN.published(model, **self.network)
        if self.separate:
            guide = AutoGuideList(model)
            for name in self.separate:
                guide.append(AutoSNN.published(poutine.block(model, expose=[name]), **self.network))
        adam = torch.optim.AdamW if self.decoupled else torch.optim.Adam
        return {
            "guide": guide,
            "loss": LocalW2Loss.published(self.radius, **loss_options),
            "optim": PyroOptim(adam, {"lr": self.learning_rate, "weight_decay": self.weight_decay}),
            "steps": self.steps,
        }


@dataclass(frozen=True)
class Problem:
    """A model whose priors are broad and off-centre, with its true population.

    Attributes:
        model: The Pyro model, a function of `Trajectories`, with one observed site.
        subjects: The usual number of subjects.
        population: Draws the true parameters of so many subjects.
        design: Draws the design of so many subjects.
        shared: The true values of the shared sites.
        published: The published training settings, if there are any.
        source: The model that makes the data, if it is not ``model``.
    """

    model: Callable[[Trajectories], Any]
    subjects: int
    population: Callable[[int], Parameters]
    design: Callable[[int], Trajectories]
    shared: dict[str, float] = field(default_factory=dict)
    published: Published | None = None
    source: Callable[[Trajectories], Any] | None = None

    def truth(self, n: int = 20_000, seed: int | None = 0) -> Parameters:
        """``n`` draws of the true population."""
        with seeded(seed):
            return self.population(n)

    def generate(self, seed: int, subjects: int | None = None) -> tuple[Trajectories, Parameters]:
        """Simulated data, and the parameters that its subjects really have."""
        count = subjects or self.subjects
        # The offset keeps the data's random numbers apart from those of a fit with this seed.
        with seeded(seed + 2**32 - 1_000_003), torch.no_grad():
            actual, design = self.population(count), self.design(count)
            fixed = actual | {name: torch.tensor(value) for name, value in self.shared.items()}
            values = poutine.condition(self.source or self.model, fixed)(design)
        return design.replace(values=values), actual
