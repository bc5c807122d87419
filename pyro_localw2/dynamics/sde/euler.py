"""Solve a traced SDE in fixed steps. Gradients come from walking the same steps backwards."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels import run_in_chunks
from ...compiler import layout as L
from ...compiler.calling import entry, inner, run
from ...compiler.derivatives import cotangents, tangents
from ...compiler.expression import ONE, ZERO, Expr, apply, dot, rows, where
from ...compiler.layout import LANES, aligned_workspace
from ...compiler.native import Library
from ...compiler.program import Call, assign
from ...compiler.tracing import Node
from ..control import step
from ..gradients import PullBack, Wanted, gather
from ..problem import Problem, to_numpy
from ..system import input_leaf
from .increments import Grid


class _Rows(NamedTuple):
    noise: int
    state: int
    pull: int  # the gradient of the state, followed by those of the wanted leaves


class _Job(NamedTuple):
    at: _Rows
    advance: int
    reverse: int
    largest: float
    shared: np.ndarray
    initial: np.ndarray
    inputs: np.ndarray
    clock: np.ndarray
    ends: np.ndarray
    noise: np.ndarray
    status: np.ndarray


def _relative_growth(z: Expr) -> Expr:
    """``(exp(z) - 1) / z``."""
    return where(abs(z) < 1e-5, 1 + z / 2, apply("expm1", z) / z)


def _next_state(
    terms: Sequence[Node | None], size: int, noise: Sequence[Expr], rate: Expr, exponential: bool
) -> list[Expr]:
    drift, diffusion, jump, jump_sd = (
        np.array(ZERO) if term is None else term.array for term in terms
    )
    noises = len(noise) - sum(term is not None for term in terms[2:])
    count, mark, *_ = [*noise[noises:], ZERO, ZERO]
    fixed = apply("detach", rate)
    # To first order this is sqrt(rate / fixed): jumps then add the right mean and variance.
    surrogate = 1 + where(fixed > 0, (rate - fixed) / (2 * fixed), 0)
    state, result = rows("a", 0, size), []
    for i, y in enumerate(state):
        f, mean, sd = (np.broadcast_to(x, size)[i] for x in (drift, jump, jump_sd))
        if diffusion.ndim == 2:
            shock = dot(diffusion[i], noise)
        else:
            shock = np.broadcast_to(diffusion, size)[i] * noise[i] if noises else ZERO
        shock = shock * step**0.5 + surrogate * (
            mean * (count - fixed * step) + sd * count**0.5 * mark
        )
        if exponential:
            z = tangents([f], {y: ONE})[0] * step
            f, shock = f * _relative_growth(z), shock * _relative_growth(2 * z) ** 0.5
        result.append(y + step * f + shock)
    return result


@lru_cache(maxsize=256)
def _build(
    terms: tuple[Node | None, ...],
    size: int,
    inputs: int,
    channels: int,
    wanted: Wanted,
    exponential: bool,
) -> tuple[Library, _Rows]:
    first = L.INPUTS + inputs
    at = _Rows(first, first + channels, first + channels + size)
    noise, state, leaves = rows("work", at.noise, channels), rows("a", 0, size), wanted.leaves
    new = _next_state(terms, size, noise, input_leaf(inputs - 1), exponential)
    pulls = rows("work", at.pull, size + len(leaves))
    shares = cotangents(new, pulls[:size], state + leaves) if wanted.columns(size) else []
    totals = shares[:size] + [a + b for a, b in zip(pulls[size:], shares[size:], strict=True)]
    programs = {
        "advance": [Call(assign(dict(zip(state, new, strict=True))).block, at.state)],
        "reverse": [Call(assign(dict(zip(pulls, totals, strict=False))).block, at.state)],
    }
    return Library(programs), at


@inner
def _load_step(job: _Job, work: np.ndarray, first: int, lanes: int, n: int) -> None:
    row = first % len(job.clock)
    for lane in range(lanes):
        work[L.CLOCK, lane] = job.clock[row, n]
        work[L.STEP, lane] = job.clock[row, n + 1] - job.clock[row, n]
        row = row + 1 if row + 1 < len(job.clock) else 0
    for channel in range(len(job.noise)):
        for lane in range(lanes):
            work[job.at.noise + channel, lane] = job.noise[channel, n, first + lane]


@inner
def _march(job: _Job, work: np.ndarray, path: np.ndarray, first: int, lanes: int) -> None:
    """Fill ``path``, ``(steps + 1, S, LANES)``, for the subjects from ``first``."""
    for lane in range(lanes):
        for p in range(job.inputs.shape[1]):
            work[L.INPUTS + p, lane] = job.inputs[first + lane, p]
        for i in range(path.shape[1]):
            work[job.at.state + i, lane] = job.initial[first + lane, i]
    for n in range(len(path)):
        if n:
            _load_step(job, work, first, lanes, n - 1)
            run(job.advance, work, job.shared)
        for i in range(path.shape[1]):
            for lane in range(LANES):
                path[n, i, lane] = work[job.at.state + i, lane]


@entry
def _forward(
    job: _Job, out: np.ndarray, work: np.ndarray, path: np.ndarray, start: int, stop: int
) -> None:
    for first in range(start, stop, LANES):
        lanes = min(LANES, stop - first)
        _march(job, work, path, first, lanes)
        for lane in range(lanes):
            b = first + lane
            for j in range(len(job.ends)):
                for i in range(path.shape[1]):
                    if not abs(path[job.ends[j], i, lane]) <= job.largest and not job.status[b]:
                        job.status[b] = L.DIVERGED
                for i in range(path.shape[1]):
                    held = out[b, j - 1, i] if j else job.initial[b, i]
                    held = held if abs(held) <= job.largest else 0.0
                    out[b, j, i] = held if job.status[b] else path[job.ends[j], i, lane]


@entry
def _backward(
    job: _Job,
    weights: np.ndarray,
    columns: np.ndarray,
    work: np.ndarray,
    path: np.ndarray,
    start: int,
    stop: int,
) -> None:
    for first in range(start, stop, LANES):
        lanes, j = min(LANES, stop - first), len(job.ends) - 1
        _march(job, work, path, first, lanes)
        for row in range(len(columns)):
            for lane in range(LANES):
                work[job.at.pull + row, lane] = 0.0
        for n in range(len(path) - 1, -1, -1):
            if n < len(path) - 1:
                _load_step(job, work, first, lanes, n)
                for i in range(path.shape[1]):
                    for lane in range(LANES):
                        work[job.at.state + i, lane] = path[n, i, lane]
                run(job.reverse, work, job.shared)
            while j >= 0 and job.ends[j] == n:
                for i in range(path.shape[1]):
                    for lane in range(lanes):
                        work[job.at.pull + i, lane] += weights[first + lane, j, i]
                j -= 1
        for row in range(len(columns)):
            for lane in range(lanes):
                columns[row, first + lane] = work[job.at.pull + row, lane]


def solve(
    terms: tuple[Node | None, ...],
    shared: list[float],
    wanted: Wanted,
    problem: Problem,
    inputs: list[Tensor],
    grid: Grid,
    noise: Tensor,
    status: np.ndarray,
    exponential: bool,
) -> tuple[Tensor, PullBack]:
    """The values ``(B, T, S)`` and the way back. The last input is the jump rate."""
    size, count = problem.size, problem.count
    library, at = _build(terms, size, len(inputs), len(noise), wanted, exponential)
    advance, reverse = library.addresses
    initial, values = gather(problem, inputs)
    job = _Job(
        at, advance, reverse, problem.largest, np.array(shared, np.float64), initial, values,
        grid.clock, grid.ends, to_numpy(noise), status,
    )  # fmt: skip
    width = size + len(wanted.leaves)

    def launch(kernel: partial[None], _alive: Library = library) -> None:
        def work(start: int, stop: int) -> None:
            path = np.empty((grid.clock.shape[1], size, LANES))
            kernel(aligned_workspace(at.pull + width), path, start, stop)

        run_in_chunks(work, count, grain=max(LANES, 50_000 // (size * grid.clock.shape[1])))

    def pull_back(gradient: Tensor) -> Tensor:
        columns = np.empty((width, count))
        launch(partial(_backward, job, np.array(to_numpy(gradient), float, order="C"), columns))
        columns[:, (status != L.SOLVED) | ~(abs(columns) <= problem.largest).all(0)] = 0
        return torch.from_numpy(columns[0 if wanted.initial else size :])

    out = np.empty((count, len(grid.ends), size))
    launch(partial(_forward, job, out))
    return torch.from_numpy(out), pull_back
