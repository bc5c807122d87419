"""``solve_ode``: one adaptive solve for each subject."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._devices import device_memory
from ...compiler.operations import Untraceable
from ...compiler.recording import ACTIVE
from ...compiler.tracing import Tracer
from ...data import Doses
from ..eager import Function, notice
from ..gradients import attach, find_wanted, refuse_tangents, refuse_transforms
from ..occasions import each_of, spread
from ..problem import Problem, check_result, pose, require_positive, time_like
from ..solution import Solution, adrift, publish
from ..verify import trace_checked
from . import fallback, triggers
from .events import ByCompartment, Plan, by_compartment, schedule
from .settings import Settings


def solve_ode(
    rhs: Function,
    initial: Tensor | Sequence[Any],
    times: Tensor | Sequence[float],
    *,
    args: Sequence[Any] = (),
    t0: Tensor | float | None = None,
    doses: Doses | None = None,
    lag: ByCompartment = None,
    bioavailability: ByCompartment = None,
    onset: Tensor | float | None = None,
    stop: Function | None = None,
    rtol: float = 2e-6,
    atol: float = 0.0,
    max_step: float = math.inf,
    max_steps: int = 50_000,
    stiff: bool | None = None,
    adjoint: bool | None = None,
    compiled: bool | None = None,
    rate: ByCompartment = None,
    duration: ByCompartment = None,
    events: Sequence[tuple[Function, Function]] = (),
    delays: Sequence[Tensor | float] = (),
) -> Tensor:
    """Solve ``d state / dt = rhs(t, state, *args)`` for every subject.

    Args:
        rhs: For one subject, in torch operations. ``state`` has shape ``(S,)`` and each arg is a
            scalar. It returns ``S`` values, as a tensor or a sequence.
        initial: The state at ``t0``; broadcasts against ``(..., N, S)``.
        times: ``(T,)`` or ``(N, T)``, in order; repeats are allowed.
        args: Tensors and floats that broadcast against ``(..., N)``, or ``Stepwise`` covariates.
            Anything else is passed on as it is.
        t0: By default the data's ``start`` if ``times`` is ``data.times``, else each subject's
            first time; or an earlier dose or onset.
        doses: Boluses, infusions, steady states and resets.
        lag: Delays every dose, or as a dict those into the given compartments.
        bioavailability: Scales each dose's amount; given like ``lag``. An infusion keeps whichever
            of its rate and its duration is stated.
        onset: Before this time ``rhs`` does not act.
        stop: A function like ``rhs`` with one value. The state freezes where it changes sign.
        rtol: The error allowed in a step, relative to each state's own size.
        atol: An absolute error to allow on top of that. No scale of states needs it.
        max_step: The longest step, for a forcing too brief for error control to notice.
        max_steps: A subject that needs more steps fails.
        stiff: Force or forbid the stiff method. By default each subject switches by itself.
        adjoint: Force or forbid the adjoint gradient, by default used above 6 parameters.
        compiled: True makes an untraceable ``rhs`` an error; False goes straight to torchdiffeq.
        rate: Of the doses whose RATE is -1; given like ``lag``.
        duration: Of the doses whose RATE is -2; given like ``lag``.
        events: Pairs of functions like ``rhs``. Where the first, one comparison, turns true or
            holds at the start, the second gives the new state.
        delays: Each is given like an arg. Every function is then called with ``(t, state, past,
            *args)``, where ``past[k]`` is the state at ``t - delays[k]``, or else ``initial``.

    Returns:
        ``(..., N, T, S)``, in the widest dtype of ``initial`` and ``args``, and always finite. A
        subject that fails holds its last value, gets no gradient and is reported.

    >>> rate = torch.tensor([1.0, 2.0])
    >>> solve_ode(lambda t, y, k: -k * y, torch.ones(1), [0.0, 1.0], args=(rate,))[:, -1, 0]
    tensor([0.3679, 0.1353])
    """
    refuse_transforms("solve_ode")
    refuse_tangents(times, t0)
    require_positive(rtol=rtol, max_step=max_step, max_steps=max_steps, atol=atol or None)
    if doses is not None and not isinstance(doses, Doses):
        raise TypeError(f"doses must be a Doses, but got {type(doses).__name__}.")
    settings = Settings(float(rtol), float(atol), float(max_step), int(max_steps), stiff, adjoint)
    start, onset = time_like(t0, "t0"), time_like(onset, "onset")
    raw = {"lag": lag, "bioavailability": bioavailability, "rate": rate, "duration": duration}
    modifiers = {name: by_compartment(x, name) for name, x in raw.items()}
    others: dict[str, Any] = {"t0": start, "onset": onset, "doses": doses}
    for name, given in modifiers.items():
        for key, x in given.items():
            others[name if key is None else f"{name}[{key}]"] = each_of(x)[0]
    if not isinstance(delays, tuple | list):
        raise TypeError(f"delays must be a list, but got {type(delays).__name__}. Write [delay].")
    problem = pose(initial, times, args, others) if delays or events else None
    size = problem.size if problem else 0
    if problem and events:
        if stop is not None:
            raise ValueError("Pass stop or events, not both. An event can set a state that halts.")
        rhs, stop, initial = triggers.extended(rhs, events, problem.initial)
    if problem and delays:
        rhs, stop = (x and partial(_with_past, x, len(delays), size) for x in (rhs, stop))  # type: ignore[assignment]
    (rhs, stop), args = spread((rhs, stop), args, len(delays) * (1 + size))
    if delays:
        lengths = [x if torch.is_tensor(x) else float(x) for x in delays]
        args = [*lengths, *[1.0] * (len(delays) * size), *args]
    problem, plan = schedule(pose(initial, times, args, others), start, onset, doses, modifiers)
    if (delays and plan.restarts) or (events and plan.extras.steady):
        raise ValueError(
            "Steady states go with neither events nor delays, and resets not with delays."
        )
    if size:
        plan = replace(plan, extras=plan.extras._replace(events=len(events), delays=len(delays)))

    with device_memory("solving an ODE"):
        values, status, compiled = _solve(rhs, stop, problem, plan, settings, compiled)
    unplaced = adrift(problem.times, t0, onset, doses)
    values = values[..., :size] if events else values
    return publish(Solution(values, status, adrift=unplaced, compiled=compiled))


def _with_past(
    function: Function, count: int, size: int, time: Tensor, state: Tensor, *args: Any
) -> Any:
    """The first args are the delays, and then stand-ins for the state at each."""
    past = torch.stack(args[count : count * (1 + size)]).reshape(count, size)
    return function(time, state, past, *args[count * (1 + size) :])


def _solve(
    rhs: Function,
    stop: Function | None,
    problem: Problem,
    plan: Plan,
    settings: Settings,
    compiled: bool | None,
) -> tuple[Tensor, np.ndarray, bool]:
    """The values, the status, and whether it was compiled."""
    shape = (*problem.batch, problem.times.shape[-1], problem.size)
    if not problem.count:
        return torch.zeros(shape, dtype=problem.dtype, device=problem.device), np.zeros(0), True
    tracer = Tracer(problem.dtype, problem.device)
    try:
        if compiled is False:
            raise Untraceable("compiled=False")
        if problem.times.requires_grad and torch.is_grad_enabled():
            raise Untraceable("times requires a gradient (for a sampled shift, use onset=)")
        rates = trace_checked(tracer, rhs, problem)
        level = None if stop is None else trace_checked(tracer, stop, problem)
    except Exception as reason:  # a mistake in the function is raised again by the eager call
        if compiled and isinstance(reason, Untraceable):
            raise ValueError(f"compiled=True, but rhs cannot be compiled: {reason}.") from None
        if compiled:
            raise
        why = reason
    else:
        from .compiled import record, solve  # imports numba

        check_result("rhs", rates.array.shape, problem.size)
        check_result("stop", () if level is None or plan.extras.events else level.array.shape, 1)
        wanted, tensors = find_wanted(problem, plan.inputs, tracer)
        recording, traced = ACTIVE.get(), (rates, level, tracer.shared)
        with nullcontext() if recording is None else recording.looking_away():
            values, status, back = solve(*traced, wanted, problem, plan, settings)
            values = attach(values, problem, wanted, tensors, back)
            if recording is not None:
                record(recording, values, *traced, problem, plan, settings)
        return values, status, True

    _refuse_uncompiled(why, stop, plan, settings)
    values, status = fallback.solve(rhs, problem, plan, settings)
    if compiled is None:
        notice(rhs, why, "on torchdiffeq")
    return values.reshape(shape), status, False


def _refuse_uncompiled(
    why: Exception, stop: Function | None, plan: Plan, settings: Settings
) -> None:
    features = {
        "An event": plan.extras.events,
        "A delay": plan.extras.delays,
        "stop": stop is not None,
        "A steady-state dose": plan.extras.steady,
        "stiff=True": settings.stiff,
        "adjoint=True": settings.adjoint,
    }
    for feature in (name for name, used in features.items() if used):
        raise ValueError(
            f"{feature} needs the compiled solver, which cannot be used: {why}. Write the "
            "function in plain torch operations, with torch.where for a branch."
        ) from why
