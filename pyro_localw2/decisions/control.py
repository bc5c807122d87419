"""A feedback policy for a fitted stochastic population."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._process import seeded
from ..analysis.arguments import check_count
from ..analysis.running import Fitted, running
from ..data import Trajectories
from ..data.clocks import last_measured
from ..dynamics.eager import Batched
from ..dynamics.sde.increments import count_noises
from ..infer.result import Fit
from ..likelihood.applicability import OutOfReach
from ..likelihood.filters.sensing import Sensor
from ..model.subjects import Data
from .costates import Control, Law, Rule
from .receding import Belief, Posed, filtered, past_inputs
from .sweeps import check_finite, solve

Running = Callable[[float, Tensor, Tensor], Tensor]
_POOL = 10
"""A subject's measurements weigh so many times more particles than its policy is made with."""


class Rollout(NamedTuple):
    """``(T + 1,)`` times, ``(n, T + 1, S)`` states, ``(n, T, U)`` inputs and ``(n,)`` costs."""

    times: Tensor
    states: Tensor
    inputs: Tensor
    costs: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """What `feedback_policy` returns. ``policy(t, states)`` maps ``(..., S)`` to ``(..., U)``.

    Attributes:
        cost: The expected cost, from subjects that it was not made with.
        error: The Monte Carlo SD of that.
    """

    cost: float
    error: float
    _law: Law = field(repr=False)
    _problem: Callable[[int, int | None], Posed] = field(repr=False)
    _planned: Tensor = field(repr=False)
    """``(steps, U)`` mean inputs."""

    def __call__(self, t: float, states: Any) -> Tensor:
        states, clock = torch.as_tensor(states), self._law.clock
        size = len(self._law.pieces[0].centre)
        if not clock[0] - 1e-6 <= t <= clock[-1] + 1e-6 or states.shape[-1:] != (size,):
            raise ValueError(
                f"The policy takes a time from {clock[0]:g} to {clock[-1]:g} and states of shape "
                f"(..., {size}), but got {float(t):g} and {tuple(states.shape)}."
            )
        inputs = self._law(float(t), states.reshape(-1, size).double())
        return inputs.reshape(*states.shape[:-1], -1).to(torch.result_type(states, 1.0))

    def mean_input(self, until: float) -> Tensor:
        """``(U,)`` inputs to hold from the plan's start until the next measurement."""
        clock = self._law.clock
        if not clock[0] < until <= clock[-1] + 1e-6:
            raise ValueError(
                f"until={until:g} must be after {clock[0]:g}, and {clock[-1]:g} at most."
            )
        shares = clock.clamp(max=until).diff()
        return (shares @ self._planned / shares.sum()).to(torch.get_default_dtype())

    @torch.no_grad()
    def simulate(
        self, n: int = 1000, *, rule: Rule | None = None, seed: int | None = None
    ) -> Rollout:
        """New subjects under the policy, or under another ``rule(t, states)`` to compare with."""
        check_count("n", n, 1)
        with seeded(seed):
            problem, clock = self._problem(n + n % 2, None).control, self._law.clock
            states, inputs, costs = problem.forward(rule or self._law, clock, problem.initial)
        return Rollout(clock, states.transpose(0, 1)[:n], inputs.transpose(0, 1)[:n], costs[:n])

    def __repr__(self) -> str:
        return f"Policy({len(self._law.pieces)} steps, cost {self.cost:.4g} ± {self.error:.2g})"


def feedback_policy(
    fit: Fit,
    design: Data,
    inputs: str | Sequence[str],
    running_cost: Running,
    final_cost: Callable[[Tensor], Tensor] | None = None,
    *,
    given: Trajectories | None = None,
    bounds: tuple[Any, Any] = (-torch.inf, torch.inf),
    particles: int = 2000,
    seed: int | None = 0,
) -> Policy:
    """The input, as a function of the time and the state, with the least expected cost.

    The policy sees the SDE's whole state, but not the subject's parameters.

    Args:
        fit: A fit whose model calls `solve_sde`.
        design: `Trajectories`. The policy runs from their start to their last time.
        inputs: The covariates that become the ``U`` inputs. The model passes them to the solver in
            ``args``, alone or times a parameter. Their values in the design are the first guess.
        running_cost: From a time, ``(n, S)`` states and ``(n, U)`` inputs to ``(n,)`` rates.
        final_cost: From the last states to ``(n,)`` costs.
        given: One subject's measurements so far, with its past inputs as covariates or as
            ``varying`` ones. The policy is then that subject's, from its last measurement on.
        bounds: The least and the greatest input, or ``(U,)`` of each.
        particles: The subjects that the policy is made with.
        seed: Of those subjects.
    """
    check_count("particles", particles, 200)
    names = [inputs] if isinstance(inputs, str) else list(inputs)
    low, high = (torch.as_tensor(x, dtype=torch.float64).expand(len(names)) for x in bounds)
    if not (low < high).all():
        raise ValueError(f"bounds={bounds!r} must be the least and then the greatest input.")

    data, belief, span = design, None, None

    def problem(count: int, seed: int | None) -> Posed:
        with running(fit, data, seed, design=True) as fitted:
            if belief is None:
                return pose(fitted, count, _population(fitted, count // 2))
            index = torch.randint(_POOL * particles // 2, (count // 2,))
            return pose(fitted, count, belief.take(index))

    def pose(fitted: Fitted, count: int, own: Belief) -> Posed:
        return _pose(fitted, names, count, running_cost, final_cost, (low, high), own)

    with seeded(seed), torch.no_grad():
        if given is not None:
            past, (data, span) = past_inputs(given, names), _so_far(given, design, names)
            with running(fit, data, None) as fitted:
                pool, times = _POOL * particles // 2 * 2, data.times.flatten()
                start = _population(fitted, pool // 2)
                belief = filtered(partial(pose, fitted, pool), start, times[times <= span[0]], past)
        first = problem(particles // 2 * 2, None)
        span = span or first.span
        if not span[0] < span[1]:
            raise ValueError(
                f"The design has no time after {span[0]:g}, where the plan begins. Give it the "
                "last time, and start= for a new subject."
            )
        law, fresh = solve(first.control, span, first.guess), problem(4 * (particles // 2), None)
        _, planned, costs = fresh.control.forward(law, law.clock, fresh.control.initial)
    check_finite(costs := costs.view(2, -1).mean(0))
    error = float(costs.std()) / len(costs) ** 0.5
    return Policy(float(costs.mean()), error, law, problem, planned.mean(1))


def _so_far(
    given: Trajectories, design: Data, names: list[str]
) -> tuple[Trajectories, tuple[float, float]]:
    """The subject with the design's inputs in place of its own, and the span that is left."""
    if not isinstance(design, Trajectories) or not set(names) <= set(design.covariates):
        raise ValueError(
            f"design must be Trajectories, with a first guess of {names} as covariates."
        )
    covariates = {k: x for k, x in given.covariates.items() if k not in names}
    data = given.replace(
        covariates=design[0].covariates | covariates,
        varying={k: x for k, x in given.varying.items() if k not in names},
    )
    return data, (float(last_measured(given)), float(design.times.max()))


def _population(fitted: Fitted, count: int) -> Belief:
    some = fitted.on(torch.arange(count) % len(fitted.bound))
    run = some.bound.run(some.shared, some.own)
    if some.bound.subjects.table is None or not run.stochastic:
        raise ValueError("A policy needs a model that calls solve_sde, and Trajectories as design.")
    return Belief({x["name"]: run.value_of(x)[0] for x in run.latent(True)})


def _pose(
    fitted: Fitted,
    names: list[str],
    count: int,
    running_cost: Running,
    final_cost: Callable[[Tensor], Tensor] | None,
    bounds: tuple[Tensor, Tensor],
    belief: Belief,
) -> Posed:
    """The problem for ``count`` subjects: the belief's draws, twice."""
    some = fitted.on(torch.arange(count // 2) % len(fitted.bound))
    data = cast(Trajectories, some.bound.subjects.table)
    own = {name: x.expand(2, *x.shape) for name, x in belief.own.items()}
    planned = torch.stack([data.covariates[name] for name in names], 1)
    guess = planned.double().mean(0).clamp(*bounds)

    def at(values: Tensor) -> Sensor:
        given = {name: x.expand(len(data)) for name, x in zip(names, values, strict=True)}
        subjects = some.bound.subjects.with_table(data.replace(covariates=data.covariates | given))
        return Sensor.of(some.bound.given(subjects.args, some.bound.kwargs), some.shared, own, 2)

    try:
        sde, units = (sensor := at(guess)).posed[0], torch.eye(len(names), dtype=torch.float64)
    except OutOfReach as error:
        raise ValueError(f"This model cannot be controlled: {error}.") from None
    problem, terms, base = sde.problem, sde.terms, sde.problem.flat_args()
    *moved, far = (at(guess + x).posed[0].problem.flat_args() for x in (*units, 3 * units.sum(0)))
    slopes = [torch.stack([x[i] - arg for x in moved], 1) for i, arg in enumerate(base)]
    straight = all(
        torch.allclose(a + 3 * b.sum(1), c, 1e-4) for a, b, c in zip(base, slopes, far, strict=True)
    )
    if not (slopes and straight and torch.cat(slopes).any(0).all()):
        raise ValueError(
            f"The inputs {names} must reach solve_sde through args, alone or times a parameter. "
            "Pass each as an arg of its own, and use it inside the drift."
        )
    functions = [None if x is None else Batched(x, problem.args) for x in terms]
    initial = problem.flat(problem.initial.double(), problem.size)
    rate = problem.flat(sde.rate.double())
    initial = initial if belief.states is None else belief.states.repeat(2, 1)
    clock = initial.new_zeros(count)
    shapes = [None if x is None else x(clock, initial, base).shape[1:] for x in functions]
    noises = count_noises(shapes, problem.size)

    def draw(dt: float) -> Tensor:
        normal = torch.randn(count // 2, noises + 1, dtype=torch.float64)
        jumps = torch.poisson(rate[: count // 2, None] * dt * (terms.jump is not None))
        return torch.cat([torch.cat([x * normal, jumps], 1) for x in (1, -1)])

    def step(
        time: float, dt: float, state: Tensor, given: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        args = [
            a + (b * (given - guess)).sum(1) if b.any() else a
            for a, b in zip(base, slopes, strict=True)
        ]
        normal, mark, jumps = noise.split([noises, 1, 1], 1)
        compensated = jumps - rate[:, None] * dt
        drivers = state.new_tensor(dt), normal * dt**0.5, compensated, jumps.sqrt() * mark
        after = state
        for function, driver in zip(functions, drivers, strict=True):
            if function is None:
                continue
            if (value := function(clock + time, state, args)).dim() == 3:
                after = after + (value @ driver[..., None])[..., 0]
            else:
                after = after + value.reshape(count, -1) * driver
        return after, _per_subject(running_cost(time, state, given), count) * dt

    def final(state: Tensor) -> Tensor:
        return _per_subject(final_cost(state), count) if final_cost else state.new_zeros(count)

    traits = torch.stack([*base, *(x for slope in slopes for x in slope.T), rate], 1).double()
    traits = traits[:, traits.std(0) > 1e-9 * traits.abs().mean(0)].unique(dim=1)
    traits = torch.where((traits > 0).all(0), traits.log(), traits)
    span = float(sde.start.min()), float(problem.times.max())
    return Posed(Control(step, final, draw, initial, traits, bounds), span, guess, sensor)


def _per_subject(cost: Tensor, count: int) -> Tensor:
    if not isinstance(cost, Tensor) or cost.numel() != count:
        raise ValueError(
            "A cost must return one number for each subject, as in "
            "lambda t, x, u: (x[:, 0] - 1) ** 2 + 0.1 * u[:, 0] ** 2."
        )
    return cost.flatten()
