"""Solve a traced ODE: choose the method and the kind of gradient, and run the kernels."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from threading import Event
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels import run_in_chunks
from ...compiler import layout as L
from ...compiler.calling import address_of
from ...compiler.expression import Expr, rows
from ...compiler.operations import Untraceable, as_array
from ...compiler.recording import Recording
from ...compiler.tracing import Node
from ..gradients import PullBack, Wanted, gather
from ..problem import Problem, to_numpy
from . import cuda, events
from .kernels import adjoint, breaks, history, lanes, steady
from .kernels.desk import Desk, Job, Options, make_desk
from .model import Code, Model, find_model
from .settings import Settings

# An adjoint costs about as much as this many tangents; from a GPU, it also costs the copying.
_MOST_TANGENTS, _MOST_TANGENTS_ON_DEVICE = 6, 32
_MOST_EXACT_TANGENTS = 16
_NO_TAPE = np.empty((0, 0, 0))


def _make_job(
    model: Model, problem: Problem, plan: events.Plan, shared: list[float], settings: Settings
) -> Job:
    count, system = problem.count, model.system
    initial, inputs = gather(problem, plan.inputs, system.inputs - model.given)
    kept = 1 if model.probing else 1 + len(system.directions)
    return Job(
        at=system.layout,
        attempt=0,
        refresh=0,
        stopped=int(model.stop is not None),
        locate=0,
        switches=len(model.switches),
        curved=any(switch.curved for switch in model.switches),
        moving=model.moving,
        options=Options(),
        given=model.given,
        origin=model.extras.origin,
        valves=system.valves,
        feeds=system.feeds,
        delays=model.extras.delays,
        past=system.inputs - model.past_rows(len(system.directions)),
        gates=plan.gates,
        seeded=-model.wanted.initial if model.probing else int(model.wanted.initial),
        probing=model.probing,
        max_steps=settings.max_steps,
        watch=settings.stiff is None,
        onto_outputs=False,
        exact=False,
        max_step=settings.max_step,
        max_fraction=model.max_fraction,
        largest=problem.largest,
        resolution=events.resolution(problem),
        shared=np.array(shared, np.float64),
        initial=initial,
        inputs=inputs,
        columns=model.columns,
        rows=np.arange(count),
        times=problem.cyclic(to_numpy(problem.times), 1),
        start=problem.cyclic(plan.start),
        events=np.ascontiguousarray(plan.table),
        out=np.empty((kept, count, problem.times.shape[-1], problem.size)),
        status=np.full(count, L.STIFF),
        steps=np.zeros(count, np.int64),
        tape=_NO_TAPE,
    )


def _bind(job: Job, code: Code, **changes: object) -> Job:
    attempt, refresh, stopped, locate = code.library.addresses
    return job._replace(
        attempt=attempt,
        refresh=refresh,
        stopped=job.stopped and stopped,
        locate=locate,
        **changes,  # type: ignore[arg-type]
    )


def _with_options(job: Job, desk: Desk, model: Model) -> Job:
    """With the kernels that this model needs beyond the loop, each compiled on first use."""
    needed = [steady.cycle] if model.extras.steady else []
    if model.stop is not None:
        needed += [lanes.find_stop, lanes.fire] if model.jump else [lanes.find_stop]
    if job.switches:
        needed += [breaks.pass_switches, breaks.face_ahead, breaks.limit_to_switch]
    if model.breaks.singular:
        needed += [breaks.leave_singularity]
    if job.delays:
        needed += [history.look_back, history.remember, history.pass_breaks, history.limit_to_break]
    if not needed:
        return job
    addresses = zip(needed, address_of(needed, job, desk), strict=True)
    return job._replace(options=Options(**{kernel.__name__: x for kernel, x in addresses}))


def _in_chunks(work: Callable[[int, int], Iterator[None]], count: int, grain: int) -> None:
    """``work`` yields often, so that Python sees a Ctrl-C and every thread then gives up."""
    abandoned = Event()

    def chunk(first: int, stop: int) -> None:
        try:
            for _ in work(first, stop):
                if abandoned.is_set():
                    return
        except BaseException:
            abandoned.set()
            raise

    try:
        run_in_chunks(chunk, count, grain=grain)
    finally:
        abandoned.set()


def _integrate(
    job: Job,
    model: Model,
    code: Code,
    settings: Settings,
    subjects: np.ndarray,
    first: int,
    stop: int,
) -> Iterator[None]:
    desk = make_desk(code.height, job.at, job.events.shape[1], model.extras.steady, job.delays > 0)
    desk.work[L.RTOL], desk.work[L.ATOL] = settings.rtol, settings.atol
    job = _with_options(job, desk, model)
    while (first := lanes.integrate(job, desk, subjects, first, stop, model.budget)) >= 0:
        yield


def _run(job: Job, model: Model, code: Code, settings: Settings, subjects: np.ndarray) -> None:
    # Waking a thread costs as much as a few hundred steps of a small system.
    grain = max(L.LANES, 1024 // job.at.width)
    work = partial(_integrate, _bind(job, code), model, code, settings, subjects)
    _in_chunks(work, len(subjects), grain)


def _solve_forward(model: Model, job: Job, settings: Settings) -> None:
    """Try the exact method, the explicit one and the stiff one, each on the subjects left."""
    left = np.arange(len(job.status))
    if settings.stiff is None and model.exact:
        _run(job._replace(exact=True), model, model.exact, settings, left)
        left = np.flatnonzero(job.status)
    if len(left) and not settings.stiff:
        _run(job, model, model.explicit, settings, left)
    if settings.stiff is False or not job.status.any():
        return
    hard = np.flatnonzero((job.status == L.STIFF) | (job.status == L.STEP_LIMIT))
    if len(hard):
        code = model.stiff or model.explicit
        # RODAS4's interpolant is not as accurate as its steps.
        _run(job._replace(watch=False, onto_outputs=bool(model.stiff)), model, code, settings, hard)


def _contract(job: Job, gradient: Tensor) -> Tensor:
    count = len(gradient)
    weights = np.asarray(to_numpy(gradient), np.float64).reshape(count, -1)
    columns = np.einsum("cbk,bk->cb", job.out[1:].reshape(-1, *weights.shape), weights)
    columns[:, job.status != L.SOLVED] = 0  # even if the gradient that reaches them is NaN
    return torch.from_numpy(columns)


def _pull_back(model: Model, job: Job, settings: Settings, gradient: Tensor) -> Tensor:
    """Solve again, a few subjects at a time, so that only their steps are ever held in memory."""
    (code, at), weights = model.reverse, np.array(to_numpy(gradient), np.float64, order="C")
    columns = np.zeros((at.size + len(model.wanted.leaves), len(weights)))
    solved = np.flatnonzero(job.status == L.SOLVED)
    solved = solved[np.argsort(job.steps[solved], kind="stable")]  # lanes then finish together

    def work(first: int, stop: int) -> Iterator[None]:
        memory, unwound = L.aligned_workspace(code.height), np.zeros(L.LANES, np.int64)
        for block in range(first, stop):
            subjects = solved[block * L.LANES : (block + 1) * L.LANES]
            tape = np.empty((len(subjects), job.steps[subjects[-1]] + 1, at.state + at.size + 1))
            again = _bind(job, model.explicit, tape=tape, out=job.out[:0])
            yield from _integrate(
                again, model, model.explicit, settings, subjects, 0, len(subjects)
            )
            adjoint.pull_back(
                at, code.library.addresses[0], memory, job.shared, tape, subjects,
                job.steps, job.times, weights, columns, unwound,
            )  # fmt: skip
            yield

    _in_chunks(work, -(-len(solved) // L.LANES), 4)
    return torch.from_numpy(columns[0 if model.wanted.initial else at.size :])


def _use_adjoint(problem: Problem, plan: events.Plan, model: Model, settings: Settings) -> bool:
    wanted, columns = model.wanted, model.wanted.columns(problem.size)
    moves_events = any(i >= len(problem.tensors) for i in wanted.inputs)
    remembers = model.stop or plan.restarts or plan.extras.delays
    possible = not (remembers or moves_events or settings.stiff)
    if settings.adjoint and not possible:
        raise ValueError(
            "adjoint=True does not cover stiff=True, stop, events, delays, resets, steady states, "
            "or a gradient for lag, bioavailability, rate, duration, onset or t0. Leave adjoint "
            "out to have it chosen."
        )
    least = _MOST_TANGENTS if problem.is_cpu else _MOST_TANGENTS_ON_DEVICE
    least = 0 if settings.adjoint else least
    if not possible or settings.adjoint is False or columns <= least:
        return False
    few = columns <= _MOST_EXACT_TANGENTS and settings.stiff is None and settings.adjoint is None
    return not (few and model.exact)


def solve(
    rates: Node,
    stop: Node | None,
    shared: list[float],
    wanted: Wanted,
    problem: Problem,
    plan: events.Plan,
    settings: Settings,
) -> tuple[Tensor, np.ndarray, PullBack]:
    """The values ``(B, T, S)``, each subject's status, and the way back for gradients."""
    key = (rates, stop, len(plan.inputs), wanted)
    model = find_model(*key, False, plan.extras)
    # Only tangents follow a jump that moves.
    adjoint_suits = _use_adjoint(problem, plan, model, settings)
    if adjoint_suits and not (model.moving or model.breaks.thresholds):
        probe = find_model(*key, True, plan.extras)
        job = _make_job(probe, problem, plan, shared, settings)
        _run(job, probe, probe.explicit, settings, np.arange(problem.count))
        if not (job.status == L.STIFF).any():  # the stiff method has tangents only
            pull_back = partial(_pull_back, probe, job, settings)
            return torch.from_numpy(job.out[0]), job.status, pull_back
    if problem.device.type == "cuda" and not model.breaks.singular and cuda.covers(model, plan):
        with suppress(Untraceable):  # a large stiff system is factorised on the CPU alone
            return cuda.solve(model, shared, problem, plan, settings)
    job = _make_job(model, problem, plan, shared, settings)
    _solve_forward(model, job, settings)
    return torch.from_numpy(job.out[0]), job.status, partial(_contract, job)


class Replay(NamedTuple):
    """A recorded solve, which can be run again for other draws of its subjects."""

    prepare: Callable[[Wanted], tuple[Model, Job]]
    settings: Settings
    size: int
    inputs: tuple[Expr, ...]
    """The ``size`` initial states, and then the inputs."""

    def __call__(
        self, values: np.ndarray, subjects: np.ndarray, moving: tuple[int, ...] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """The states, their tangents along the ``moving`` inputs, and the status.

        ``values`` are ``(B, len(inputs))``, for these subjects. The initial states move together.
        """
        count, size = len(values), self.size
        wanted = Wanted(0 in moving, tuple(i - size for i in moving if i >= size), ())
        model, job = self.prepare(wanted)
        inputs = np.zeros((count, job.inputs.shape[1]))
        inputs[:, : values.shape[1] - size] = values[:, size:]
        job = job._replace(
            initial=np.ascontiguousarray(values[:, :size]),
            inputs=inputs,
            rows=subjects,
            out=np.empty((1 + len(moving), count, *job.out.shape[2:])),
            status=np.full(count, L.STIFF),
            steps=np.zeros(count, np.int64),
        )
        _solve_forward(model, job, self.settings)
        return job.out, job.status


def record(
    recording: Recording,
    values: Tensor,
    rates: Node,
    stop: Node | None,
    shared: list[float],
    problem: Problem,
    plan: events.Plan,
    settings: Settings,
) -> None:
    """Add the solve that gave ``values`` to a recording."""
    count, size = recording.subjects, problem.size
    if values.shape != (count, recording.times, size):
        raise Untraceable("a solve has other subjects or times than the data")
    initial = recording.expressions(problem.initial, (count, size), unrolled=(size,))
    arguments = [recording.expressions(x, (count,)) for x in plan.inputs]
    if initial.size not in (1, size) or any(x.size != 1 for x in arguments):
        raise Untraceable("its subjects are taken one by one")
    inputs = [*np.broadcast_to(initial.ravel(), size), *(x.item() for x in arguments)]
    used = sum(replay.size for replay in recording.solves)
    recording.mark(values, as_array(rows("state", used, size)).reshape(1, 1, size))

    @cache
    def prepare(wanted: Wanted) -> tuple[Model, Job]:
        model = find_model(rates, stop, len(plan.inputs), wanted, False, plan.extras)
        return model, _make_job(model, problem, plan, shared, settings)

    recording.solves.append(Replay(prepare, settings, size, tuple(inputs)))
