"""The Wasserstein-Fisher-Rao flow by particles (Crucinio and Pathiraja, arXiv 2506.05905).

The flow is split in two. Its Wasserstein part is Langevin dynamics. Its Fisher-Rao part takes a
density ``rho`` to ``rho (target / rho)^(1 - exp(-t))``, by resampling. Here ``rho`` is a mixture
that is fitted to the particles.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from .annealing import largest_power, resampled
from .density import Density, State, accepted, squared
from .mixtures import Mixture, chosen, fit_mixture

First = Literal["wasserstein", "fisher-rao"]

_MOVES, _MOST_STAGES, _PATIENCE = 10, 40, 6
"""Langevin steps in a stage; stages; and stages for which stragglers are waited for."""
_EVEN = 0.3
"""The share of the particles that the components get evenly, since one may still be descending."""


def wasserstein(
    density: Density, state: State, mixture: Mixture | None, step: Tensor | float, moves: int
) -> tuple[State, Tensor]:
    """Langevin steps, each of time ``step² / 2``. Also tells which particles are unsettled.

    With a mixture, each particle moves in its component's frame, and tunes its own step.
    """
    size = state.point.shape[2]
    if mixture is None:
        label, root = torch.zeros_like(state.value).long(), torch.eye(size).double()[None]
    else:
        label, root = mixture.terms(state.point).max(0, keepdim=True).indices, mixture.root
    pull = chosen(state.gradient @ root, label)
    if mixture is not None:
        step = (step * (size / squared(pull)) ** 0.25).clamp(max=1)
    step, moved = step * torch.ones_like(state.value), torch.zeros_like(label).bool()
    falling = moved
    for _ in range(moves):
        noise, wide = torch.randn_like(pull), step[..., None]
        momentum = noise + wide / 2 * pull
        new = density.at(state.point + chosen(wide * momentum @ root.mT, label))
        there, gain = chosen(new.gradient @ root, label), new.value - state.value
        # Far from equilibrium the Metropolis test would refuse nearly every step down.
        descent = gain > size + 5
        log_ratio = gain + (squared(noise) - squared(momentum + wide / 2 * there)) / 2
        take = descent | accepted(log_ratio)[0]
        state, pull = new.where(take, state), there.where(take[..., None], pull)
        moved, falling = moved | take, falling | descent
        if mixture is not None:
            step = step * torch.where(take, 1.5, 0.5)
    return state, falling | ~moved


def fisher_rao(state: State, mixture: Mixture, time: float | None = None) -> tuple[Tensor, float]:
    """The survivors, and the free energy of the components at their best weights.

    By default the time is as long as leaves enough particles within the components.
    """
    terms = mixture.terms(state.point, gaussian=True)
    ratio = (state.value[0] - terms.logsumexp(0)).clamp(min=-1e300)
    label = terms.argmax(0).unique(return_inverse=True)[1]
    member = (label == torch.arange(int(label.max()) + 1)[:, None]).double()
    sizes, outside = member.sum(1), member.log()

    def within(power: float) -> Tensor:
        return power * ratio - ((power * ratio + outside).logsumexp(1) - sizes.log())[label]

    power = largest_power(within, 1.0) if time is None else 1 - math.exp(-time)
    shares = (power * ratio + outside).logsumexp(1).softmax(0)
    if time is None:
        shares = shares.lerp(sizes.sqrt() / sizes.sqrt().sum(), _EVEN)
    middles = ratio.where(member > 0, math.nan).nanmedian(1).values
    energy = float((middles + sizes.log()).logsumexp(0))
    return resampled(within(power).exp() * (shares / sizes)[label]), energy


def follow(density: Density, points: Tensor, first: First = "wasserstein") -> tuple[Mixture, int]:
    """Until the free energy stops rising. Returns the particles' mixture, and the stages."""
    state, best = density.at(points), -math.inf
    mixture = fit_mixture(state)
    if first == "fisher-rao":
        state = state.columns(index := fisher_rao(state, mixture)[0])
        mixture = mixture.columns(index)
    for stage in range(1, _MOST_STAGES + 1):
        state, unsettled = wasserstein(density, state, mixture, 1.0, _MOVES)
        mixture = fit_mixture(state)
        index, energy = fisher_rao(state, mixture)
        state, mixture = state.columns(index), mixture.columns(index)
        if energy < best + 0.2 and (stage >= _PATIENCE or unsettled.double().mean() < 0.02):
            break
        best = max(best, energy)
    return fit_mixture(state).pooled(), stage
