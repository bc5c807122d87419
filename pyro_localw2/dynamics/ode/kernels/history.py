"""Kernels for delays: keep each step's polynomial, and give the next step its past as one more.

A jump of the state comes back one delay later, a derivative smoother each time. Steps end on these
*breaks* until they are too smooth to matter.
"""

import math

import numpy as np

from ....compiler import layout as L
from ....compiler.calling import inner, optional, run
from .desk import BREAKS, CAP, LIMIT, PIECES, PROPOSAL, REACH, RUNNING, Desk, Job

# A piece holds its start, its length and five terms of each row. A break holds its time, how many
# derivatives are continuous there, and how that time moves along each tangent.
_START, _LENGTH, _TERMS = range(3)
_SMOOTHNESS, _MOVES, _SMOOTH = 1, 1, 4
_NODES = (1 - np.cos((np.arange(5) + 0.5) * math.pi / 5)) / 2
_TO_TERMS = np.linalg.inv(np.vander(_NODES, increasing=True))
_CHECKS = np.array([1e-3, 0.345, 0.655, 1 - 1e-3])


@inner
def _piece_at(desk: Desk, lane: int, time: float) -> int:
    pieces, high = desk.pieces[lane], desk.counts[lane, PIECES]
    low = max(high - len(pieces), 0)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (
            (middle, high) if pieces[middle % len(pieces), _START] <= time else (low, middle)
        )
    return low % len(pieces)


@inner
def _past(job: Job, piece: np.ndarray, k: int, m: int, time: float) -> float:
    """Row ``m`` at a time. Along the tangent of delay ``k``, that time moves back."""
    width, x = job.at.width, (time - piece[_START]) / piece[_LENGTH]
    value, slope = 0.0, 0.0
    for power in range(4, -1, -1):
        value = value * x + piece[_TERMS + power * width + m]
        if power:
            slope = slope * x + power * piece[_TERMS + power * width + m % job.at.size]
    own = m >= job.at.size and m // job.at.size == job.columns[k]
    return value - slope / piece[_LENGTH] if own else value


@inner
def _row(job: Job, k: int, power: int, m: int) -> int:
    return L.INPUTS + job.past + 2 + (5 * k + power) * job.at.width + m


@inner
def _fit(job: Job, desk: Desk, lane: int, k: int, step: float) -> bool:
    """Write the polynomial of delay ``k`` over a step. Does it follow the past closely enough?"""
    at, work = job.at, desk.work
    first, close = work[L.TIME, lane] - work[L.INPUTS + k, lane], True
    for node in range(5):
        time = first + _NODES[node] * step
        piece = desk.pieces[lane, _piece_at(desk, lane, time)]
        for m in range(at.width):
            value = _past(job, piece, k, m, time)
            for power in range(5):
                so_far = work[_row(job, k, power, m), lane] if node else 0.0
                work[_row(job, k, power, m), lane] = so_far + _TO_TERMS[power, node] * value
    for x in _CHECKS:
        piece = desk.pieces[lane, _piece_at(desk, lane, first + x * step)]
        for m in range(at.size):
            value, fitted = _past(job, piece, k, m, first + x * step), 0.0
            for power in range(4, -1, -1):
                fitted = fitted * x + work[_row(job, k, power, m), lane]
            size = abs(value) + 1e-3 * work[at.peak + m, lane]
            close &= abs(fitted - value) <= 5 * work[L.RTOL, lane] * size + work[L.ATOL, lane]
    return close


@optional
def look_back(job: Job, desk: Desk, lane: int) -> int:
    """Give the next step its past, and shorten it until one polynomial serves."""
    work, value = desk.work, desk.values[lane]
    step, left = min(value[PROPOSAL], value[CAP]), value[LIMIT] - work[L.TIME, lane]
    step = left if 1.01 * step >= left else step
    for _ in range(12):
        close = True
        for k in range(job.delays):
            close &= _fit(job, desk, lane, k, step)
        work[L.INPUTS + job.past, lane] = work[L.TIME, lane]
        work[L.INPUTS + job.past + 1, lane] = 1 / step if step > 0 else 0.0
        if close:
            break
        step = value[PROPOSAL] = step / 2
    return RUNNING


@optional
def remember(job: Job, desk: Desk, lane: int) -> int:
    """Keep the step that was just taken. Fail if that overwrites one which is still needed."""
    work, pieces, count = desk.work, desk.pieces[lane], desk.counts[lane, PIECES]
    piece, oldest = pieces[count % len(pieces)], pieces[(count + 1) % len(pieces), _START]
    piece[_START], piece[_LENGTH] = work[L.TIME, lane], work[L.STEP, lane]
    for m in range(5 * job.at.width):
        piece[_TERMS + m] = work[job.at.curve + m, lane]
    desk.counts[lane, PIECES] += 1
    for k in range(job.delays if count >= len(pieces) else 0):
        if oldest > work[L.TIME, lane] - work[L.INPUTS + k, lane]:
            return L.STEP_LIMIT
    return RUNNING


@inner
def _hold(job: Job, desk: Desk, lane: int, k: int, time: float) -> None:
    piece = desk.pieces[lane, _piece_at(desk, lane, time)]
    for m in range(job.at.width):
        for power in range(5):
            desk.work[_row(job, k, power, m), lane] = 0 if power else _past(job, piece, k, m, time)


@optional
def pass_breaks(job: Job, desk: Desk, lane: int) -> int:
    """Begin a new break here. A jump that moves leaves the state ahead by the change of slope."""
    at, work, count, breaks = job.at, desk.work, desk.counts[lane], desk.breaks[lane]
    now, new = work[L.TIME, lane], breaks[count[BREAKS] % len(breaks)]
    margin = 1e-13 * (abs(now) + desk.values[lane, REACH])
    for i in range(len(new)):
        new[i] = 0.0
    new[_START], new[_SMOOTHNESS] = now, 1.0 if job.switches or not count[PIECES] else _SMOOTH
    if not count[PIECES]:  # before the start, the state was the initial one
        piece, count[PIECES] = desk.pieces[lane, 0], 1
        piece[_START], piece[_LENGTH] = -1e300, 1e300
        for m in range(5 * at.width):
            piece[_TERMS + m] = work[at.state + m, lane] if m < at.width else 0.0
        for k in range(job.delays):
            if not work[L.INPUTS + k, lane] > 0:
                return L.EARLY_DOSE
            desk.values[lane, CAP] = min(desk.values[lane, CAP], 0.99 * work[L.INPUTS + k, lane])
            _hold(job, desk, lane, k, now)
    for k in range(job.delays):
        for b in range(max(count[BREAKS] - len(breaks) + 1, 0), count[BREAKS]):
            old = breaks[b % len(breaks)]
            if abs(old[_START] + work[L.INPUTS + k, lane] - now) > margin:
                continue
            new[_SMOOTHNESS] = min(new[_SMOOTHNESS], old[_SMOOTHNESS] + 1)
            for sign in (1.0, -1.0):
                run(job.refresh, work, job.shared)
                for m in range(at.size, at.width if old[_SMOOTHNESS] == 0 else 0):
                    moves = old[_MOVES + m // at.size] + (m // at.size == job.columns[k])
                    work[at.state + m, lane] += sign * moves * work[at.slopes + m % at.size, lane]
                _hold(job, desk, lane, k, old[_START] + margin)
    return RUNNING


@inner
def note_jump(job: Job, desk: Desk, lane: int, column: int, moves: float) -> None:
    """The state jumps at the break that has begun, whose time ``moves`` along a tangent."""
    if job.delays:
        new = desk.breaks[lane, desk.counts[lane, BREAKS] % desk.breaks.shape[1]]
        new[_SMOOTHNESS] = 0.0
        if column:
            new[_MOVES + column] = moves


@optional
def limit_to_break(job: Job, desk: Desk, lane: int) -> int:
    """Keep the new break unless it is smooth, and end the lane's run where the next comes back."""
    work, count, breaks = desk.work, desk.counts[lane], desk.breaks[lane]
    count[BREAKS] += breaks[count[BREAKS] % len(breaks), _SMOOTHNESS] < _SMOOTH
    now = work[L.TIME, lane]
    for b in range(max(count[BREAKS] - len(breaks) + 1, 0), count[BREAKS]):
        for k in range(job.delays):
            back = breaks[b % len(breaks), _START] + work[L.INPUTS + k, lane]
            if back > now + 1e-13 * (abs(now) + desk.values[lane, REACH]):
                if b == count[BREAKS] - len(breaks) + 1:
                    return L.STEP_LIMIT
                desk.values[lane, LIMIT] = min(desk.values[lane, LIMIT], back)
    return RUNNING
