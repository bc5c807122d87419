"""`SMC` and `SimulatedTempering`: from a model's prior to its posterior, through powers between."""

import math
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, get_args

import pyro
import torch
from torch import Tensor

from .._process import default_device
from ..model.run import Model, Values
from .annealing import Annealed, Level, anneal, between, jump, walk
from .chains import Chains
from .density import Density
from .flows import First, follow
from .frame import Frame
from .kernels import Kernel
from .mixtures import Mixture, drawn
from .peaks import NEGLIGIBLE
from .targets import ModelTarget, Target

Flow = Literal["tempering", "wasserstein-fisher-rao"]

_MOST_TRIES, _FEWEST = 20, 10
"""Prior draws for each particle, where many are impossible; and the possible ones that will do."""
_PARTICLES, _CHAINS, _SWEEPS = 1000, 48, 32
"""Of simulated tempering: for its ladder, on it, and the steps between two handfuls of draws."""
_ALONE = 6
"""A model that cannot take a batch gets so many times fewer of both."""
_AT_THE_TOP = 0.4
"""The share of its time that a chain spends at the posterior."""


class Tempered(NamedTuple):
    annealed: Annealed
    reference: Density
    stages: int
    """Of the flow."""


def temper(
    target: Target,
    count: int | None,
    flow: Flow = "tempering",
    first: First = "wasserstein",
    given: Tensor | None = None,
) -> Tempered:
    """Scouts first follow the flow, from the prior and from the ``(n, d)`` ``given`` points."""
    prior = target.prior()
    points = prior.scatter(count or _PARTICLES)
    finite = (x for x in points if target.density.value(x[None, None]).isfinite())
    if len(probes := list(islice(finite, 3))) == 3:
        prior.choose_way(torch.stack(probes))
        target.choose_way(torch.stack(probes))
    count = count or (_PARTICLES if target.together else _PARTICLES // _ALONE)
    reference, density = _lenient(prior.density), _lenient(target.density)
    points, log_share = _possible(points[:count], prior.scatter, reference, target)
    scouts = points
    if given is not None:
        copies = given[torch.arange(scouts.shape[1]) % len(given)]
        scouts = torch.stack([scouts[0], copies], 1).flatten(0, 1)[None]
    mixture, stages = follow(density, scouts, first)
    # Far out in the priors, one huge term can hide that a batch is summed wrongly.
    value, order = density.value(near := mixture.draw(16))[0].topk(3)
    if value.isfinite().all():
        target.choose_way(near[0, order])
    if flow != "tempering":
        reference, draw = Density.by_autograd(mixture.log_prob), lambda n: mixture.draw(n)[0]
        points, log_share = _possible(draw(count), draw, reference, target)
    annealed = anneal(reference, density, points, log_share, mixture)
    return Tempered(annealed, reference, stages)


def _possible(
    points: Tensor, draw: Callable[[int], Tensor], reference: Density, target: Target
) -> tuple[Tensor, float]:
    """As many draws at which both densities are finite, and the log of the share of such draws."""
    count, kept = len(points), points[:0]
    for tries in range(count, (_MOST_TRIES + 1) * count, count):  # noqa: B007
        ratio = (target.density.value(points[None]) - reference.value(points[None]))[0]
        ratio = ratio.nan_to_num(-math.inf, -math.inf, -math.inf)
        # Draws that underflow, as most of Gamma(0.001, 0.001) do, pile up at one value.
        lowest = points == points.nan_to_num(math.inf).amin(0)
        piled = (lowest & (lowest.sum(0) > 2)).any(1) & (ratio < ratio.max() - NEGLIGIBLE)
        kept = torch.cat([kept, points[ratio.isfinite() & points.isfinite().all(1) & ~piled]])
        if not 0 < len(kept) < count / 2:
            break
        points = draw(count)
    if len(kept) < _FEWEST:
        raise ValueError(
            f"{target.culprit(points[0])} is not finite at {tries - len(kept)} of {tries} draws "
            "from the priors. Look for a NaN or an impossible value in the data and for a scale of "
            "0, or use priors that are nearer the data."
        )
    return kept[None, torch.arange(count) * len(kept) // count], math.log(len(kept) / tries)


def _lenient(density: Density) -> Density:
    """A gradient that is not finite counts as 0, since every move has a Metropolis test."""

    def with_gradient(points: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = density.with_gradient(points)
        return value, gradient.nan_to_num(0, 0, 0)

    return Density(density.log_prob, with_gradient)


class SMC:
    """Sequential Monte Carlo: draws of a posterior that may have several modes, and its evidence.

    Args:
        model: A Pyro model whose latent sites are continuous.
        particles: Their number, which is also that of the draws.
        flow: How they get from the prior to the posterior: by powers of the likelihood, or along
            the Wasserstein-Fisher-Rao flow, which takes fewer steps from a vague prior.
        first: Which part of that flow comes first in each step.

    Attributes:
        log_evidence: After `run`, the log of the joint density's integral over the latent sites.
    """

    log_evidence: float

    def __init__(
        self,
        model: Model,
        particles: int = 1000,
        flow: Flow = "tempering",
        *,
        first: First = "wasserstein",
    ) -> None:
        if not isinstance(particles, int) or particles < 50:
            raise ValueError(f"particles={particles!r} must be an integer of at least 50.")
        for name, value, kind in (("flow", flow, Flow), ("first", first, First)):
            if value not in get_args(kind):
                raise ValueError(f"{name}={value!r} is not one of {get_args(kind)}.")
        self.model, self.particles, self.flow, self.first = model, particles, flow, first
        self._result: tuple[Values, dict[str, Any]] | None = None

    def run(self, *args: Any, **kwargs: Any) -> None:
        """With the model's arguments."""
        with pyro.validation_enabled(False):  # as in MCMC: a particle may stray where all is NaN
            target = ModelTarget(self.model, args, kwargs)
            with default_device("cpu"):
                tempered = temper(target, self.particles, self.flow, self.first)
                levels, error, doubts = tempered.annealed
                points = levels[-1].points[0, torch.randperm(self.particles)]
            rows = [*map(target.prior().constrain, points)]
        self.log_evidence = levels[-1].log_evidence
        diagnostics = {
            "log evidence error": error,
            "levels": len(levels) - 1,
            "flow stages": tempered.stages,
        }
        diagnostics |= {
            "gradients": target.gradients,
            "evaluations without gradient": target.values,
        }
        self._result = {name: torch.stack([x[name] for x in rows]) for name in rows[0]}, diagnostics
        for message in doubts:
            warnings.warn(message, stacklevel=2)

    def get_samples(self) -> Values:
        """By site, ``(particles, ...)`` draws of equal weight."""
        return dict(self._finished()[0])

    def diagnostics(self) -> dict[str, Any]:
        """The Monte Carlo SD of `log_evidence`, and what the run cost."""
        return dict(self._finished()[1])

    def _finished(self) -> tuple[Values, dict[str, Any]]:
        if self._result is None:
            raise RuntimeError("There are no draws yet. Call run(*args) first.")
        return self._result


class Ladder:
    """Chains on pairs of a point and a level. Each level counts in proportion to its weight."""

    def __init__(
        self, reference: Density, target: Density, levels: list[Level], count: int
    ) -> None:
        self.reference, self.target, self.top = reference, target, len(levels) - 1
        power, evidence, points, mixtures, step = zip(*levels, strict=True)
        self.power, self.step = (torch.tensor(x, dtype=torch.float64) for x in (power, step))
        shares = torch.tensor([(1 - _AT_THE_TOP) / self.top] * self.top + [_AT_THE_TOP])
        self.log_weight = shares.log() - torch.tensor(evidence, dtype=torch.float64)
        self.mixture = Mixture(
            torch.block_diag(*(x.pooled().log_weight.exp() for x in mixtures)).log(),
            torch.cat([x.mean for x in mixtures]),
            torch.cat([x.root for x in mixtures]),
        )
        self.level = shares.multinomial(count, True)
        particle = torch.randperm(points[0].shape[1])[:count]
        self.points = torch.cat(points)[self.level, particle][None]

    def sweep(self, jumps: bool = True) -> None:
        """Move each point at its level, and then draw the level given the point."""
        density = between(self.reference, self.target, self.power[self.level][None])
        mixture = self.mixture.columns(self.level)
        self.points = walk(density, mixture, self.points, self.step[self.level][None])[0]
        if jumps:
            self.points = jump(density, mixture, self.points)
        ratio = self.target.value(self.points) - self.reference.value(self.points)
        self.level = drawn(self.log_weight[:, None] + self.power[:, None] * ratio)[0]


class TemperingChains(Chains):
    """The draws are each chain's visits to the top level, one chain after another."""

    def __init__(self, target: Target, given: Tensor | None) -> None:
        tempered = temper(target, None, given=given)
        levels, _, self.messages = tempered.annealed
        count = _CHAINS if target.together else _CHAINS // _ALONE
        self.ladder = Ladder(tempered.reference, _lenient(target.density), levels, count)
        self.waiting, self.log_evidence = list[Tensor](), levels[-1].log_evidence
        self.draw = levels[-1].points[:, :1]

    def warm_up(self, steps: int, frame: Frame | None = None) -> Iterator[None]:
        for _ in range(min(steps, _SWEEPS)):
            self.ladder.sweep()
            yield

    def keep(self, index: Tensor) -> None:
        """All the chains go on."""

    def advance(self) -> Tensor:
        while not self.waiting:
            visits = []
            for _ in range(_SWEEPS):
                self.ladder.sweep()
                visits.append((self.ladder.points[0], self.ladder.level == self.ladder.top))
            points, on_top = (torch.stack(x, 1) for x in zip(*visits, strict=True))
            self.waiting = list(points[on_top].flip(0))
        self.draw = self.waiting.pop()[None, None]
        return torch.zeros(1, 1, dtype=torch.bool)

    @property
    def point(self) -> Tensor:
        return self.draw

    def diagnostics(self) -> dict[str, Any]:
        return {"levels": self.ladder.top, "log evidence": self.log_evidence}

    def doubts(self) -> list[str]:
        return [x.replace("more particles", "LeapPoint") for x in self.messages]


class SimulatedTempering(Kernel):
    """Chains that climb and descend a ladder of powers of the likelihood, and so change modes.

    A run of `SMC` sets the ladder, and its weights. The diagnostics give the ``levels`` and the
    ``log evidence``.

    Args:
        draws: By site, a few ``(n, ...)`` values from the posterior or near its modes. Chains start
            there too, which finds a mode that no draw of the prior leads to. The rest are as for
            `UnderdampedLangevin`.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        potential_fn: Callable[[Values], Tensor] | None = None,
        init_strategy: Callable[..., Tensor] | None = None,
        draws: Values | None = None,
    ) -> None:
        super().__init__(model, potential_fn=potential_fn, init_strategy=init_strategy)
        self.draws = draws

    def _make_chains(self, target: Target) -> tuple[Chains, Tensor]:
        starts = [] if (start := self._own_start(target)) is None else [*start]
        if self.draws is not None:
            example = target.constrain(target.join(target.like))
            wanted = {name: tuple(x.shape) for name, x in example.items()}
            draws = {k: torch.as_tensor(x) for k, x in self.draws.items() if k in wanted}
            sizes = {x.shape[:1] for x in draws.values()} - {(), (0,)}
            if {k: tuple(x.shape[1:]) for k, x in draws.items()} != wanted or len(sizes) != 1:
                raise ValueError(
                    f"draws must have as many values of each site, along one more axis on the left "
                    f"of {wanted}. Give them as get_samples() does."
                )
            rows = zip(*(x.to(target.like[k]) for k, x in draws.items()), strict=True)
            starts += [target.locate(dict(zip(draws, row, strict=True))) for row in rows]
        given = torch.stack(starts) if starts else None
        if given is not None and (bad := target.density.value(given[None])[0].isinf()).any():
            raise ValueError(
                f"{target.culprit(given[bad][0])} is not finite at a given start. Give draws and "
                "initial_params that are possible under the model."
            )
        chains = TemperingChains(target, given)
        return chains, chains.point[0, 0]
