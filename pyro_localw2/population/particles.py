"""A population of weighted particles, moved by a Wasserstein-Fisher-Rao gradient flow."""

import torch
from torch import Tensor

from .generator import Chart, Generator


class Particles(Generator):
    """Collects the loss's gradient at the particles that were drawn, and follows it."""

    position: Tensor
    logits: Tensor
    velocity: Tensor
    force: Tensor
    """Zeros that are added to the draws to collect their gradient, as ``potential`` is."""
    potential: Tensor
    size: Tensor
    """The running mean square of the force on each axis, and last of the potential."""

    def __init__(
        self,
        width: int,
        inputs: int,
        particles: int,
        step: float,
        momentum: float,
        entropy: float,
        moment: float,
        reweight: float,
    ) -> None:
        super().__init__()
        if inputs:
            raise ValueError(
                "AutoParticles cannot learn discrete sites jointly with continuous ones. Use "
                "AutoSNN, or name the discrete sites in keep_prior."
            )
        self.step, self.momentum, self.entropy, self.moment = step, momentum, entropy, moment
        self.reweight = 0.0 if entropy else reweight
        if entropy and step:
            # Diffusion across the prior is too slow to show as a drift.
            self.patience = int(min(24 / (step * entropy), 1e4))
        self.place(torch.randn(particles, width), torch.zeros(particles))

    def place(self, position: Tensor, logits: Tensor) -> None:
        """Start at rest from these particles."""
        self.register_buffer("position", position)
        self.register_buffer("logits", logits)
        for name, like in (("velocity", position), ("force", position), ("potential", logits)):
            self.register_buffer(name, torch.zeros_like(like))
        self.register_buffer("size", position.new_zeros(position.shape[1] + 1))

    def rsample(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        weights = self.logits.softmax(0)
        index = weights.multinomial(len(inputs), replacement=True)
        if not torch.is_grad_enabled():
            return self.position[index], None
        drawn = (self.position + self.force.requires_grad_())[index]
        log_weight = (weights.log() + self.potential.requires_grad_())[index]
        return drawn, log_weight if self.reweight else None

    def adjust(self, factor: Tensor, shift: Tensor, slope: Tensor) -> None:
        self.position.mul_(factor).add_(shift)

    @torch.no_grad()
    def advance(self, chart: Chart, rate: float) -> None:
        force, potential = self.force.grad, self.potential.grad
        self.force.grad = self.potential.grad = None
        if force is None or not force.any():
            return
        potential = torch.zeros_like(self.logits) if potential is None else potential
        # Dividing by a particle's weight gives the gradient of the loss's first variation there.
        weights = self.logits.softmax(0).clamp(min=0.2 / len(self.logits))
        force, potential = force / weights[:, None], potential.nan_to_num(0, 0, 0) / weights
        squares = torch.cat([weights @ force.square(), (weights @ potential.square())[None]])
        self.size.lerp_(squares, 0.05 if self.size.any() else 1.0)
        rms = self.size.sqrt().clamp(min=1e-3)
        force = force.clamp(-5 * rms[:-1], 5 * rms[:-1]) + self._regulariser(chart)
        # One step size per axis for all particles, which leaves the Langevin law as it is.
        step = rate * self.step / rms[:-1].clamp(min=1e-2 + self.entropy + self.moment)
        self.velocity.lerp_(force, 1 - self.momentum)
        self.position -= step * self.velocity
        if self.entropy:
            self.position += (2 * step * self.entropy).sqrt() * torch.randn_like(self.position)
        if self.reweight:
            self.logits -= rate * self.reweight * (potential / rms[-1]).clamp(-5, 5)
            self._resample()

    def _regulariser(self, chart: Chart) -> Tensor | float:
        if not (self.entropy or self.moment):
            return 0.0
        with torch.enable_grad():
            position = self.position.clone().requires_grad_()
            values, volume = chart(position)
            energy = self.moment * values.square().sum() - self.entropy * volume.sum()
            return torch.autograd.grad(energy, position)[0].nan_to_num(0, 0, 0)

    def _resample(self) -> None:
        weights, count = self.logits.softmax(0), len(self.logits)
        if 1 / weights.square().sum() < count / 2:
            levels = ((torch.arange(count) + torch.rand(())) / count).to(weights)
            index = torch.searchsorted(weights.cumsum(0), levels).clamp(max=count - 1)
            self.position.copy_(self.position[index])
            self.velocity.copy_(self.velocity[index])
            self.logits.zero_()
