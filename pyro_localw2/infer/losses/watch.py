"""The care that `fit` takes, for a loss under plain ``SVI``, which is never told of the end."""

from collections import deque
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field

import torch
from pyro import poutine
from torch import Tensor

from ..._process import seeded
from ...model.run import Simulation
from ...population.moves import shared_scalars
from ..moments.flat import flat_directions
from ..moments.linearising import Unreachable, linearise
from .matching import Matching
from .noise import Noise
from .objective import Distance, LossState, clip
from .signs import name_misfit, name_piles

_FIRST_REVIEW, _EVERY = 250, 50


@dataclass
class Watch:
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_EVERY))
    """The last losses, and those of chance."""
    steps: int = 0
    simulation: Simulation | None = None
    noise: Noise | None = None

    def see(self, state: LossState, distance: Distance) -> None:
        self.recent.append((distance.value.item(), distance.chance))
        self.simulation = distance.simulation
        self.steps += 1
        if self.steps < _FIRST_REVIEW or self.steps % _EVERY:
            return
        losses, chances = zip(*self.recent, strict=True)
        name_misfit([*losses], [*chances], state.notices)
        for blind in (x.blind for x in (state, *state.arms) if x.blind):
            blind.name_failures(state.notices)
        if self.noise is not None:
            self.noise.name_misfit(state.subjects, state.notices)
        if self.steps in (_FIRST_REVIEW, 4 * _FIRST_REVIEW) and state.direct:
            populations = deepcopy(state.populations)
            state.name_adapted_doses(state.notices)
            name_piles(populations, state.notices)
            with suppress(Unreachable), seeded(0), poutine.block(), torch.no_grad():
                linearised = linearise(state.as_arms(populations, state.latest[0]), populations)
                if (flat := flat_directions(linearised.information)).notices:
                    state.held = flat.sites
                    state.notices.say("flat", " ".join(flat.notices))

    def backward(self, value: Tensor, state: LossState, retain_graph: bool | None) -> None:
        simulation, self.simulation = self.simulation, None
        slopes = []
        if simulation and isinstance(state.measure, Matching) and state.direct and self.steps > 1:
            if self.noise is None:
                scalars = shared_scalars(state.populations, simulation.runs[0].nodes)
                blind = state.blind.sites if state.blind else []
                self.noise = Noise.of([x for x in scalars if x.site not in blind], simulation)
            scores = self.noise.slopes(simulation, state.measure)
            slopes = [*zip(self.noise.scalars, scores, strict=False)]
        value.backward(retain_graph=retain_graph)
        for x, slope in slopes:
            if x.leaf.grad is not None and x.label not in state.held:
                x.leaf.grad.view(-1)[x.position] = slope
        clip(state.weights)
