"""The samplers as kernels for Pyro's ``MCMC``."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from .._process import default_device
from ..model.run import Model, Values
from .chains import Chains
from .events import BouncyChains, ForwardChains, ZigZagChains
from .leaping import LeapChains
from .metric import MetricChains
from .targets import ModelTarget, PotentialTarget, Target
from .underdamped import BIAS, UnderdampedChains

_PILOTS = 8
"""Chains in the warm-up of a model that takes a batch, where they cost little more than one."""
_CANDIDATES = 48
"""Places from which the best are chosen to start at."""
_STARTS = 384
"""Of a search for modes. They find one whose basin holds 1% of the prior, 9 times in 10."""


class Kernel(MCMCKernel):
    """A sampler that tunes itself in warm-up, and is made as ``NUTS`` is."""

    chains: ClassVar[type[Chains]]

    def __init__(
        self,
        model: Model | None = None,
        *,
        potential_fn: Callable[[Values], Tensor] | None = None,
        init_strategy: Callable[..., Tensor] | None = None,
    ) -> None:
        if (model is None) == (potential_fn is None):
            raise ValueError(f"{type(self).__name__} takes a model or a potential_fn: pass one.")
        self.model, self.potential_fn, self.init_strategy = model, potential_fn, init_strategy
        self.transforms: dict[str, Any] = {}  # draws are on their supports already
        self.options: dict[str, Any] = {}
        self.starts = _CANDIDATES
        self.cleanup()

    @property
    def initial_params(self) -> Values | None:
        return self._params

    @initial_params.setter
    def initial_params(self, params: Values | None) -> None:
        self._params = self._given = params

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        self._target = target = self._make_target(args, kwargs)
        with default_device("cpu"):
            self._chains, start = self._make_chains(target)
        self._divergences: list[int] = []
        self._warming: Iterator[None] | None = self._chains.warm_up(warmup_steps)
        self._left, self._params = warmup_steps, target.constrain(start)

    def sample(self, params: Values) -> Values:
        self._left -= 1
        with default_device("cpu"):
            if self._warming is not None:
                next(self._warming, None)
                if self._left >= 0:
                    return params
                for _ in self._warming:
                    pass
                self._chains.keep(torch.arange(1))
                self._warming, self._warm_gradients = None, self._target.gradients
            if self._chains.advance().any():
                self._divergences.append(-self._left - 1)
            return self._target.constrain(self._chains.point[0, 0])

    def logging(self) -> dict[str, Any]:
        return {"gradients": str(self._target.gradients)}

    def diagnostics(self) -> dict[str, Any]:
        doubts = self._chains.doubts()
        if self._divergences:
            doubts.append(
                f"{len(self._divergences)} of {-self._left} draws diverged, so a narrow part of "
                "the density may be under-sampled. Use a non-centred model, or MetricLangevin."
            )
        for message in doubts:
            warnings.warn(message, stacklevel=2)
        return self._chains.diagnostics() | {
            "divergences": self._divergences,
            "gradients": self._target.gradients - self._warm_gradients,
            "warm-up gradients": self._warm_gradients,
            "evaluations without gradient": self._target.values,
        }

    def cleanup(self) -> None:
        for name in ("_target", "_chains", "_warming"):
            vars(self).pop(name, None)
        self._params = self._given = None

    def _make_target(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target:
        if self.model is not None:
            return ModelTarget(self.model, args, kwargs)
        if not self._given or self.potential_fn is None:
            raise ValueError("A potential_fn has no prior to start from. Give MCMC initial_params.")
        return PotentialTarget(self.potential_fn, self._given)

    def _own_start(self, target: Target) -> Tensor | None:
        """``(1, d)``, if the user has chosen one."""
        if self._given is not None:
            shapes = [
                {k: tuple(x.shape) for k, x in values.items()}
                for values in (self._given, target.like)
            ]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"initial_params has {shapes[0]}, but the model's sites are {shapes[1]} in "
                    "unconstrained space."
                )
            return target.join(self._given)[None]
        if self.init_strategy is not None and isinstance(target, ModelTarget):
            return target.start_by(self.init_strategy)[None]
        return None

    def _make_chains(self, target: Target) -> tuple[Chains, Tensor]:
        """From the pilots' starts and the scouts. Also returns the chain's own start."""
        scouts, given = target.scatter(_CANDIDATES), self._own_start(target)
        start = _best_starts(target, scouts if given is None else given, _PILOTS)
        target.choose_way(start[:1] + 0.3 * torch.randn_like(start[:3]))
        if target.together is None:
            start, scouts = start[:1], scouts[: self.starts // 8]
        else:
            more = target.scatter(max(self.starts - _CANDIDATES, 0))
            scouts = torch.cat([scouts, more])[: self.starts]
        return self.chains(target.density, start[None], scouts[None], **self.options), start[0]


def _best_starts(target: Target, candidates: Tensor, count: int) -> Tensor:
    """``count`` from the better half, the best first, with repeats if too few are possible."""
    value, order = target.density.at(candidates[None]).value[0].sort(descending=True)
    if value[0].isinf():
        where = "the start" if len(value) == 1 else f"any of {len(value)} starts"
        raise ValueError(
            f"{target.culprit(candidates[0])} is not finite at {where}. Look for a NaN or an "
            "impossible value in the data and for a scale of 0, or give MCMC other initial_params."
        )
    return candidates[order[torch.arange(count) * int(value.isfinite().sum()) // (2 * count)]]


class UnderdampedLangevin(Kernel):
    """Underdamped Langevin dynamics, by the randomised midpoint. Its step has a small bias.

    There is no Metropolis test. The diagnostic ``bias`` estimates the relative excess of the
    worst variance, and a warning says when it is large.

    Args:
        model: A Pyro model whose latent sites are continuous.
        potential_fn: In its place, minus the log density of a dict of unconstrained tensors.
        init_strategy: As for ``NUTS``. By default the best of 48 draws, most from the priors.
        step_size: In SDs of the posterior. By default it is tuned for ``bias``.
        bias: The relative error of a variance to tune for. The cost grows as its cube root falls.
    """

    chains = UnderdampedChains

    def __init__(
        self,
        model: Model | None = None,
        *,
        potential_fn: Callable[[Values], Tensor] | None = None,
        init_strategy: Callable[..., Tensor] | None = None,
        step_size: float | None = None,
        bias: float = BIAS,
    ) -> None:
        if not bias > 0 or (step_size is not None and not step_size > 0):
            raise ValueError(f"step_size={step_size} and bias={bias} must be positive.")
        super().__init__(model, potential_fn=potential_fn, init_strategy=init_strategy)
        self.options = {"step_size": step_size, "bias": bias}


class BouncyParticle(Kernel):
    """Moves in straight lines and reflects off the gradient. It has no step size.

    The diagnostic ``violations`` counts the times that the rate of events exceeded its envelope.
    The arguments are the first three of `UnderdampedLangevin`.
    """

    chains = BouncyChains


class ZigZag(Kernel):
    """As `BouncyParticle`, but an event reverses one coordinate. It is slow in many dimensions."""

    chains = ZigZagChains


class ForwardEventChain(Kernel):
    """As `BouncyParticle`, but an event redraws the speed along the gradient."""

    chains = ForwardChains


class LeapPoint(Kernel):
    """Finds separated modes, and leaps between them at colder levels, where they are Gaussian.

    The diagnostics give the ``modes`` that were found, and the ``mode weights``.

    Args:
        starts: Of the search for modes; an eighth as many if the model cannot take a batch. A mode
            that none of them climbs to is missed. The rest are as for `UnderdampedLangevin`.
    """

    chains = LeapChains

    def __init__(
        self,
        model: Model | None = None,
        *,
        potential_fn: Callable[[Values], Tensor] | None = None,
        init_strategy: Callable[..., Tensor] | None = None,
        starts: int = _STARTS,
    ) -> None:
        if not isinstance(starts, int) or starts < 8:
            raise ValueError(f"starts={starts!r} must be an integer of at least 8.")
        super().__init__(model, potential_fn=potential_fn, init_strategy=init_strategy)
        self.starts = starts


class MetricLangevin(Kernel):
    """Langevin dynamics in a metric that is learned in warm-up, with a Metropolis test.

    The metric grows in heavy tails and between nearby modes. The arguments are the first three of
    `UnderdampedLangevin`.
    """

    chains = MetricChains


KERNELS: dict[str, type[Kernel]] = {
    "underdamped_langevin": UnderdampedLangevin,
    "bouncy_particle": BouncyParticle,
    "zig_zag": ZigZag,
    "forward_event_chain": ForwardEventChain,
    "leap_point": LeapPoint,
    "metric_langevin": MetricLangevin,
}
