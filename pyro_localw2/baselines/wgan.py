"""A Wasserstein GAN with the guide as its generator."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..infer.losses.objective import Distance, Measure, Pilots, SimulationLoss
from ..infer.notices import Notices
from ..model.run import Simulation
from ..model.study import Study
from .applicability import require_one_grid
from .scores import channel_moments

_PENALTY = 10.0


class WGANLoss(SimulationLoss):
    """``E critic(observed) - E critic(simulated)`` on whole trajectories.

    The loss owns the critic and trains it before each step, with a gradient penalty, so ``SVI``
    sees an ordinary loss. The critic reads each channel in units of its SD in the data. The
    defaults are those of Xia et al.; ``options`` are those of `MMDLoss` but ``slices``.

    Args:
        hidden: The critic's ReLU units.
        critic_steps: Its steps for each step of the guide.
        critic_samples: The trajectories a side in each of those.
        critic_rate: Its Adam learning rate.
    """

    def __init__(
        self,
        *,
        hidden: int = 32,
        critic_steps: int = 4,
        critic_samples: int = 256,
        critic_rate: float = 1e-5,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if min(hidden, critic_steps, critic_samples) < 1 or not critic_rate > 0:
            raise ValueError(
                f"hidden={hidden}, critic_steps={critic_steps}, critic_samples={critic_samples} "
                f"and critic_rate={critic_rate} must all be positive."
            )
        self.hidden, self.critic_rate = hidden, critic_rate
        self.critic_steps, self.critic_samples = critic_steps, critic_samples

    def measure(
        self, study: Study, pilots: Pilots, earlier: Measure | None, notices: Notices
    ) -> Measure:
        require_one_grid(study, type(self).__name__)
        if isinstance(earlier, Contest):
            return replace(earlier, study=study)
        critic = Critic(study.observed, study.mask, self.hidden)
        optim = torch.optim.Adam(critic.parameters(), self.critic_rate, (0.0, 0.9), fused=True)
        return Contest(study, critic, optim, self.critic_steps, self.critic_samples)


@dataclass(frozen=True)
class Contest:
    """Trains the critic on each simulation, and then gives its verdict."""

    study: Study
    critic: "Critic"
    optim: torch.optim.Adam
    steps: int
    samples: int

    def __call__(self, simulation: Simulation) -> Distance:
        real = self.critic.inputs(self.study.observed, self.study.mask)
        fake = self.critic.inputs(simulation.recorded(self.study), self.study.mask)
        for _ in range(self.steps if torch.is_grad_enabled() else 0):
            batches = (x[torch.randint(len(x), (self.samples,))] for x in (real, fake))
            self.optim.zero_grad()
            self.critic.objective(*(batch.detach() for batch in batches)).backward()
            self.optim.step()
        # A copy of the weights, since a later call trains them in place.
        frozen = {name: x.detach().clone() for name, x in self.critic.named_parameters()}
        scores = torch.func.functional_call(self.critic, frozen, torch.cat([real, fake]))
        return Distance(scores[: len(real)].mean() - scores[len(real) :].mean())


class Critic(nn.Module):
    """One hidden ReLU layer, on a standardised and flattened trajectory."""

    def __init__(self, observed: Tensor, mask: Tensor, hidden: int) -> None:
        super().__init__()
        self.centre, self.scale = channel_moments(observed, mask)
        self.first = nn.Linear(observed[0].numel(), hidden).to(observed)
        self.last = nn.Linear(hidden, 1, bias=False).to(observed)

    def inputs(self, values: Tensor, mask: Tensor) -> Tensor:
        return ((values - self.centre) / self.scale * mask).reshape(-1, self.first.in_features)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.last(self.first(inputs).relu())[:, 0]

    def objective(self, real: Tensor, fake: Tensor) -> Tensor:
        """``E f(fake) - E f(real) + 10 E (|grad f(between)| - 1)²``."""
        between = torch.lerp(real, fake, torch.rand_like(real[:, :1]))
        slopes = ((self.first(between) > 0) * self.last.weight) @ self.first.weight
        penalty = (slopes.norm(dim=1) - 1).square().mean()
        return self(fake).mean() - self(real).mean() + _PENALTY * penalty
