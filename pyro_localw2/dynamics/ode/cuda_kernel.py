"""The adaptive loop on a CUDA device, one subject to a thread, for solves without events."""

import math
from typing import Any

import numba.cuda

from ...compiler import layout as L
from ...compiler.cuda_source import device_function
from ...compiler.layout import Layout
from ...compiler.program import Program

cuda: Any = numba.cuda  # its annotations describe the host's stubs, not device code


@cuda.jit(device=True)
def _write(out: Any, b: int, j: int, work: Any, first: int, degree: int, x: float) -> None:
    """Output ``j`` from the polynomial whose coefficients start at row ``first``."""
    size = out.shape[3]
    width = out.shape[0] * size
    for m in range(width):
        total = 0.0
        for power in range(degree, -1, -1):
            total = total * x + work[first + power * width + m]
        out[m // size, b, j, m % size] = total


@cuda.jit(device=True)
def _hold(out: Any, b: int, written: int, initial: Any, largest: float) -> None:
    """A failed subject repeats its last output, and has no gradient."""
    for i in range(out.shape[3]):
        held = initial[b, i] if abs(initial[b, i]) <= largest else 0.0
        for j in range(out.shape[2]):
            held = out[0, b, j, i] if j < written else held
            for c in range(out.shape[0]):
                out[c, b, j, i] = 0.0 if c else held


def build(at: Layout, attempt: Program, refresh: Program, seeded: bool, stiff: bool) -> Any:
    """A kernel that solves every subject whose status is STIFF, which also stands for "to do"."""
    take_step, restart = (device_function(p, cuda.jit(device=True)) for p in (attempt, refresh))
    size, width, state, peak, curve = at.size, at.width, at.state, at.peak, at.curve
    slopes = at.slopes

    @cuda.jit(device=True)
    def begin(work: Any, initial: Any, inputs: Any, b: int, largest: float) -> bool:
        finite = True
        for p in range(inputs.shape[1]):
            work[L.INPUTS + p] = inputs[b, p]
            finite = finite and inputs[b, p] == inputs[b, p]
        for m in range(width):
            unit = 1.0 if seeded and m // size == m % size + 1 else 0.0
            work[state + m] = initial[b, m] if m < size else unit
            work[peak + m] = abs(work[state + m])
            finite = finite and work[peak + m] <= largest
        work[L.GATE] = 1.0
        return finite

    @cuda.jit(device=True)
    def nudge(work: Any, shared: Any) -> bool:
        """Take a negligible Euler step. At a state of 0, stages dip below it at any step length."""
        for m in range(width):
            if not math.isfinite(work[slopes + m]):
                return False
        for m in range(width):
            work[state + m] += work[L.STEP] * work[slopes + m]
        work[L.TIME] += work[L.STEP]
        restart(work, shared)
        return True

    @cuda.jit(device=True)
    def march(work: Any, shared: Any, times: Any, out: Any, b: int, limits: Any) -> tuple[int, int]:
        max_step, max_fraction, max_steps = limits[0], limits[1], limits[2]
        now, last, j, strained, nudges = work[L.TIME], times[len(times) - 1], 0, 0, 0
        step, cap = (last - now) / 64, (last - now) * max_fraction
        cap = max_step if max_step < cap else cap
        restart(work, shared)
        for _ in range(int(max_steps) + 1):
            while j < len(times) and times[j] <= now:
                _write(out, b, j, work, state, 0, 0.0)
                j += 1
            if j == len(times):
                return L.SOLVED, j
            step, limit = cap if cap < step else step, times[j] if stiff else last
            end = limit if now + 1.01 * step >= limit else now + step
            tiny, rounding = 1e-8 * (times[j] - now), 1e-14 * abs(now)
            work[L.TIME], work[L.STEP] = now, end - now
            work[L.TINY] = tiny if tiny > rounding else rounding
            take_step(work, shared)
            taken, step = end - now, (end - now) * work[L.FACTOR]
            if not work[L.ERROR] <= 1:
                if taken <= 1e-15 * abs(now) or taken <= 1e-20 * work[L.TINY]:
                    return L.DIVERGED, j
                stuck = math.isnan(work[L.ERROR]) and taken <= work[L.TINY]
                if stuck and nudges < 64 and nudge(work, shared):
                    now, step, nudges = end, taken, nudges + 1
                continue
            if taken <= 0 or work[L.LARGEST] > limits[3]:
                return L.DIVERGED, j
            while times[j] < end:
                _write(out, b, j, work, curve, 4, (times[j] - now) / taken)
                j += 1
            now = end
            if limits[4] and work[L.PULL] * taken * taken > work[L.SPREAD]:
                strained += 1 if last - now > (1000 + 20 * (len(times) - j)) * taken else 0
                if strained > 50:
                    return L.STIFF, j
        return L.STEP_LIMIT, j

    @cuda.jit
    def solve(
        memory: Any,
        shared: Any,
        limits: Any,  # max_step, max_fraction, max_steps, largest, whether to watch for stiffness
        initial: Any,
        inputs: Any,
        times: Any,
        start: Any,
        out: Any,
        status: Any,
    ) -> None:
        thread = cuda.grid(1)
        if thread >= memory.shape[1]:
            return
        work = memory[:, thread]  # neighbouring threads then touch neighbouring addresses
        for b in range(thread, len(status), memory.shape[1]):
            if status[b] != L.STIFF:
                continue
            outcome, written = L.NOT_FINITE, 0
            work[L.TIME] = start[b % len(start)]
            if begin(work, initial, inputs, b, limits[3]):
                outcome, written = march(work, shared, times[b % len(times)], out, b, limits)
            status[b] = outcome
            if outcome != L.SOLVED:
                _hold(out, b, written, initial, limits[3])

    return solve
