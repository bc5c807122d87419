"""One population from published summaries, in several arms and beside individual data."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...data import Trajectories
from ...data.summaries import Summaries
from ...model.run import Simulation
from ...model.study import Study
from ...population.networks import Network
from ...population.population import Population
from ..moments.published import Statistics
from ..moments.settings import SIMULATED
from ..notices import Notices
from .objective import Distance, LossState, Measure, Pilots, SimulationLoss
from .terms import gradient_only

_OF_ALL_ARMS = ("idle", "confounded")
"""What one arm cannot tell, another may."""


def arms_among(args: tuple[Any, ...]) -> list[Summaries | Trajectories]:
    """The first argument, if it is `Summaries` or a list that has some."""
    arms = [*args[0]] if args and isinstance(args[0], list | tuple) else [*args[:1]]
    if not any(isinstance(arm, Summaries) for arm in arms):
        return []
    if odd := [x for x in arms if not isinstance(x, Summaries | Trajectories)]:
        raise TypeError(f"An arm is a {type(odd[0]).__name__}. Pass Summaries or Trajectories.")
    return arms


class ArmsLoss(SimulationLoss):
    """The mean of the arms' losses, by their numbers of subjects. It ignores its first argument."""

    has_potential = True

    def __init__(self, arms: Sequence[Summaries | Trajectories], loss: SimulationLoss) -> None:
        options: dict[str, Any] = {"plate": loss.plate, "num_particles": loss.num_particles}
        super().__init__(**options)
        self.arms = arms
        self.data = [x.stand_ins if isinstance(x, Summaries) else x for x in arms]
        options["prior_weight"] = loss.prior_weight
        self.losses = [
            _SummaryLoss(x, **options) if isinstance(x, Summaries) else loss for x in arms
        ]

    def measure(self, *_: Any) -> Measure:
        raise NotImplementedError("Each arm has its own.")

    def whitens(self, population: Population) -> bool:
        return isinstance(population.generator, Network)

    def evaluate(self, state: LossState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Distance:
        if not state.arms:
            state.bind((self.data[0], *args[1:]), kwargs)
            state.subjects = sum(map(len, self.arms))
            for arm in self.arms:
                part = LossState(state.model, state.guide, state.plate, None, Notices(held=True))
                part.gates, part.hooks = state.gates, state.hooks
                part.summaries = arm if isinstance(arm, Summaries) else None
                state.arms.append(part)
        shares = [len(arm) / state.subjects for arm in self.arms]
        triples = zip(self.losses, state.arms, self.data, strict=True)
        distances = [loss.evaluate(part, (data, *args[1:]), kwargs) for loss, part, data in triples]
        said = [part.notices for part in state.arms]
        for kind, text in ((kind, x[kind]) for x in said for kind in x.by_kind):
            unanimous = all(x.by_kind.get(kind) == text for x in said)
            if unanimous or kind not in _OF_ALL_ARMS:
                state.notices.say(kind, text)
        state.failed = sum(part.failed for part in state.arms)
        state.drawn = sum(part.drawn for part in state.arms)
        state.weights = state.arms[-1].weights
        pairs = [*zip(shares, distances, strict=True)]
        value = reduce(operator.add, [w * x.value for w, x in pairs] + state.holding())
        return Distance(value, chance=sum(w * x.chance for w, x in pairs))


class _SummaryLoss(SimulationLoss):
    simulations, has_potential = 2, True

    def __init__(self, summaries: Summaries, **options: Any) -> None:
        super().__init__(**options)
        self.summaries = summaries

    def measure(
        self, study: Study, pilots: Pilots, earlier: Measure | None, notices: Notices
    ) -> Measure:
        return _Gaps(Statistics(self.summaries, study), pilots(1))


class _Gaps:
    """The product of two simulations' gaps from the summaries, in units of one subject's spread.

    For quantiles that is the squared Wasserstein distance on a coarse grid. As the two are
    independent, their noise adds nothing to it.
    """

    def __init__(self, statistics: Statistics, pilot: Simulation) -> None:
        self.statistics = statistics
        self.covariance = _covariance(statistics.influence(statistics.values(pilot)[0]))

    def __call__(self, simulation: Simulation) -> Distance:
        statistics, pairs = self.statistics, len(simulation.values) // 2
        scale, whitening = statistics.whitening(self.covariance, SIMULATED.summary_shrinkage)
        values = statistics.values(simulation)
        gaps = (torch.stack([*map(statistics.expected, values)]) - statistics.published) / scale
        # A gap of many SDs counts by its logarithm, as a residual does.
        tamed, slope = (gaps.asinh() @ whitening).view(pairs, 2, -1), (1 + gaps.square()).rsqrt()
        pulls = tamed.flip(1).flatten(0, 1) @ whitening * slope / scale / pairs
        influence = torch.stack([*map(statistics.influence, values)])
        failed = simulation.failed.double() / pairs
        potential = ((influence @ pulls[..., None])[..., 0] + failed) / values.shape[1]
        shares = tamed.prod(1).sum(1) / pairs + failed.view(pairs, -1).mean(1)
        chance = float((whitening * (self.covariance / scale / scale[:, None] @ whitening)).sum())
        if torch.is_grad_enabled():
            self.covariance = self.covariance.lerp(_covariance(influence[0]), 0.2)
        value = (shares.sum() + gradient_only(potential.sum())).to(simulation.values.dtype)
        subjects = min(len(statistics.summaries), values.shape[1])
        return Distance(value, potential.detach, chance / subjects, shares.tolist())


def _covariance(influence: Tensor) -> Tensor:
    return torch.atleast_2d(influence.detach().T.cov()).nan_to_num(0, 1e200, -1e200)
