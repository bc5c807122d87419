"""What one subject's measurements say of its parameters and its present state, given its inputs.

The inputs have changed over time, which `solve_sde` cannot be told. So a bootstrap particle filter
replays them through the steps of the control problem.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import Stepwise, Trajectories
from ..likelihood.filters.sensing import Sensor
from ..model.run import Values
from .costates import Control
from .sweeps import steps_for

_FEWEST = 20
"""Different particles that must survive all the measurements."""


class Posed(NamedTuple):
    control: Control
    span: tuple[float, float]
    guess: Tensor
    sensor: Sensor


class Belief(NamedTuple):
    """Draws of equal weight."""

    own: Values
    states: Tensor | None = None

    def take(self, index: Tensor) -> "Belief":
        own = {name: x[index] for name, x in self.own.items()}
        return Belief(own, None if self.states is None else self.states[index])


def past_inputs(given: Trajectories, names: list[str]) -> list[Stepwise]:
    if len(given) != 1:
        raise ValueError(f"given has {len(given)} subjects. Pass one, as in data[3].")
    if missing := [x for x in names if x not in given.varying | given.covariates]:
        raise ValueError(
            f"given does not say what {missing} have been so far. Give it a covariate of that "
            f"name, or varying={{{missing[0]!r}: Stepwise(times, values)}}."
        )
    return [given.varying.get(x) or Stepwise([0.0], given.covariates[x]) for x in names]


def filtered(
    pose: Callable[[Belief], Posed], belief: Belief, times: Tensor, inputs: list[Stepwise]
) -> Belief:
    """From the population's draws to the subject's, at the last of its ``(T,)`` times."""
    posed = pose(belief)
    now, count = posed.span[0], len(posed.control.initial)
    changes = torch.cat([x.times.flatten().double() for x in inputs]).unique().tolist()
    origin = torch.arange(count // 2)
    for column, time in enumerate(times.tolist()):
        states = posed.control.initial
        for start, end in pairwise([now, *(x for x in changes if now < x < time), time]):
            held = torch.cat([x.at((start + end) / 2).flatten() for x in inputs]).double()
            states = _held(posed.control, states, held, start, end) if end > start else states
        weights = posed.sensor.run(states[:, None], column).log_likelihood()[0].softmax(0)
        if not (effective := 1 / weights.square().sum()) > _FEWEST:
            raise ValueError(_too_few(time, effective.nan_to_num()))
        index, now = weights.multinomial(count // 2, True), time
        belief = Belief(belief.take(index % (count // 2)).own, states[index])
        origin, posed = origin[index % (count // 2)], pose(belief)
    if belief.own and len(origin.unique()) < _FEWEST:
        raise ValueError(_too_few(now, len(origin.unique())))
    return belief


def _held(control: Control, states: Tensor, held: Tensor, start: float, end: float) -> Tensor:
    def rule(time: float, states: Tensor) -> Tensor:
        return held.expand(len(states), -1)

    steps = steps_for(control, rule, torch.linspace(start, end, 9, dtype=torch.float64))
    dt = (end - start) / (steps := min(max(steps, 8), 1000))
    for time in (start + dt * index for index in range(steps)):
        states = control.step(time, dt, states, rule(time, states), control.draw(dt))[0]
    return states


def _too_few(time: float, left: float | Tensor) -> str:
    return (
        f"Only {left:.0f} particles explain the measurements up to time {time:g}. Look for a "
        "mistyped value or input, or a model without measurement noise; or raise particles."
    )
