"""The adaptive loop. Each lane has its own subject, clock and step, and takes the next when done.

The arithmetic of a step is generated code that serves all lanes at once. What differs between
subjects is here: outputs, events and failures. Nothing here depends on the model.
"""

import math
from typing import NamedTuple

import numpy as np

from ...compiler import layout as L
from ...compiler.calling import entry, inlined, inner, run
from ...compiler.layout import LANES, Layout, aligned_workspace

# What is kept about each lane, besides its column of the workspace.
_SLOT, _SUBJECT, _ROW, _OUTPUT, _CURSOR, _EPOCH, _TRIES, _STEPS, _STRAINED, _NUDGES = range(10)
_VERDICT = 10
_PROPOSAL, _LIMIT, _CAP, _SIDE, _CHANGE, _CYCLING, _MEMORY = range(7)
_RUNNING, _IDLE = -1, -1


class Job(NamedTuple):
    """Subject ``b`` reads row ``b % len(x)`` of ``times``, ``start`` and ``events``."""

    at: Layout
    attempt: int
    refresh: int
    stopped: int  # 0 without a stop function
    switches: int  # 0 without switch times
    given: int  # how many inputs come before the switch times
    gates: int
    seeded: int  # how many tangents start as a unit vector; -1 for one probe in all directions
    max_steps: int
    watch: bool  # give up on a subject that turns out stiff
    onto_outputs: bool
    max_step: float
    max_fraction: float  # of a subject's span, for one step
    largest: float
    shared: np.ndarray
    initial: np.ndarray  # (B, S)
    inputs: np.ndarray  # (B, P)
    columns: np.ndarray  # (P,): the tangent of each input, from 1, or 0
    times: np.ndarray
    start: np.ndarray
    events: np.ndarray  # (R, E, EVENT_COLUMNS)
    out: np.ndarray  # (1 + tangents, B, T, S); tangents may be left off
    status: np.ndarray
    steps: np.ndarray
    tape: np.ndarray  # (subjects, steps, rows + 1), or empty


class Desk(NamedTuple):
    """One thread's memory."""

    work: np.ndarray
    counts: np.ndarray
    values: np.ndarray
    queue: np.ndarray
    keys: np.ndarray


def make_desk(height: int, size: int, events: int) -> Desk:
    return Desk(
        aligned_workspace(height),
        np.full((LANES, _VERDICT + 1), _IDLE),
        np.zeros((LANES, _MEMORY + size)),
        np.zeros((LANES, events), np.int64),
        np.zeros(events),
    )


@inner
def _input(work: np.ndarray, lane: int, index: float, default: float) -> float:
    return work[L.INPUTS + int(index), lane] if index >= 0 else default


@inner
def _due(event: np.ndarray, work: np.ndarray, lane: int) -> float:
    """When the event happens, not counting the rewinding for a steady state."""
    due = event[L.AT] + _input(work, lane, event[L.SHIFT], 0.0)
    return due + event[L.DURATION] * _input(work, lane, event[L.SCALE], 1.0)


@inner
def _restart(job: Job, work: np.ndarray, lane: int, subject: int) -> None:
    """Return to the initial state, with no infusion running."""
    at = job.at
    for m in range(at.width):
        work[at.state + m, lane] = 0.0
    for i in range(at.size):
        work[at.infusion + i, lane] = 0.0
        work[at.state + i, lane] = job.initial[subject, i]
        if job.seeded > 0:
            work[at.state + (i + 1) * at.size + i, lane] = 1.0
        elif job.seeded < 0:
            work[at.state + at.size + i, lane] = 1.0 / (1.0 + 0.618 * i)


@inner
def _write_until(job: Job, desk: Desk, lane: int, until: float, source: int) -> None:
    """Give the outputs up to and including ``until`` the state in the rows from ``source``."""
    count, size = desk.counts[lane], job.at.size
    j = count[_OUTPUT]
    while j < job.times.shape[1] and job.times[count[_ROW], j] <= until:
        for c in range(len(job.out)):
            for i in range(size):
                job.out[c, count[_SUBJECT], j, i] = desk.work[source + c * size + i, lane]
        j += 1
    count[_OUTPUT] = j


@inner
def _sort_events(events: np.ndarray, desk: Desk, lane: int) -> None:
    """An insertion sort: it is stable, and only lags and durations disturb the table's order."""
    queue, keys = desk.queue[lane], desk.keys
    for e in range(len(events)):
        key = events[e, L.AT] if events[e, L.PERIOD] > 0 else _due(events[e], desk.work, lane)
        key = key if key == key else math.inf
        i = e
        while i > 0 and keys[i - 1] > key:
            keys[i], queue[i] = keys[i - 1], queue[i - 1]
            i -= 1
        keys[i], queue[i] = key, e


@inner
def _begin(job: Job, desk: Desk, lane: int, slot: int, subject: int) -> int:
    at, work, count, value = job.at, desk.work, desk.counts[lane], desk.values[lane]
    for i in range(len(count)):
        count[i] = 0
    count[_SLOT], count[_SUBJECT], count[_ROW] = slot, subject, subject % len(job.times)
    start = job.start[subject % len(job.start)]
    work[L.TIME, lane], work[L.GATE, lane] = start, 1 - job.gates
    span = job.times[count[_ROW], job.times.shape[1] - 1] - start
    value[_PROPOSAL], value[_SIDE], value[_CYCLING] = span / 64, 0.0, 0.0
    value[_CAP] = min(job.max_step, job.max_fraction * span) if span > 0 else job.max_step
    _restart(job, work, lane, subject)
    for m in range(at.width):
        work[at.peak + m, lane] = abs(work[at.state + m, lane])
    finite = math.isfinite(start)
    for i in range(at.size):
        finite &= abs(job.initial[subject, i]) <= job.largest
    for p in range(job.inputs.shape[1]):
        work[L.INPUTS + p, lane] = job.inputs[subject, p]
        finite &= not math.isnan(job.inputs[subject, p])
    if not finite:
        return L.NOT_FINITE
    if job.switches:
        run(job.switches, work, job.shared)
        for p in range(job.given, job.inputs.shape[1]):
            work[L.INPUTS + p, lane] = work[at.scratch + p - job.given, lane]
    _sort_events(job.events[subject % len(job.events)], desk, lane)
    return _RUNNING


@inner
def _add_delay(job: Job, work: np.ndarray, lane: int, event: np.ndarray, sign: float) -> None:
    """An event that comes later by dt leaves the state ahead by (slope before - after) dt."""
    at = job.at
    for index, speed in ((event[L.SHIFT], 1.0), (event[L.SCALE], event[L.DURATION])):
        column = job.columns[int(index)] if index >= 0 and speed != 0 else 0
        if column:
            run(job.refresh, work, job.shared)
            for i in range(at.size):
                shift = sign * speed * work[at.slopes + i, lane]
                work[at.state + column * at.size + i, lane] += shift


@inner
def _cycle(job: Job, desk: Desk, lane: int, event: np.ndarray) -> None:
    """Go back one dosing interval, unless the last one ended where it began."""
    at, work, count, value = job.at, desk.work, desk.counts[lane], desk.values[lane]
    change = 0.0
    for i in range(at.size):
        y = work[at.state + i, lane]
        scale = abs(y) + 1e-3 * work[at.peak + i, lane] + 1e-300
        change = max(change, abs(y - value[_MEMORY + i]) / scale)
        value[_MEMORY + i] = y
    if event[L.KIND] == L.CYCLE:
        # The changes fall geometrically, so all that is still to come can be summed.
        if change <= max(1e-13, work[L.RTOL, lane] * (1 - change / value[_CHANGE])):
            value[_CYCLING] = 0.0
            return
        count[_CURSOR] -= int(event[L.TARGET])
    value[_CHANGE] = change if event[L.KIND] == L.CYCLE else math.inf
    value[_CYCLING], value[_PROPOSAL] = 1.0, event[L.PERIOD] / 64
    value[_CAP] = max(value[_CAP], min(job.max_step, job.max_fraction * event[L.PERIOD]))
    work[L.TIME, lane] = event[L.AT] - event[L.PERIOD]


@inner
def _apply(job: Job, desk: Desk, lane: int, event: np.ndarray) -> None:
    at, work, count = job.at, desk.work, desk.counts[lane]
    kind, target, amount = event[L.KIND], int(event[L.TARGET]), event[L.AMOUNT]
    if kind == L.BOLUS:
        work[at.state + target, lane] += amount * _input(work, lane, event[L.SCALE], 1.0)
        column = job.columns[int(event[L.SCALE])] if event[L.SCALE] >= 0 else 0
        if column:
            work[at.state + column * at.size + target, lane] += amount
    elif kind == L.INFUSE:
        rate = work[at.infusion + target, lane] + amount
        work[at.infusion + target, lane] = rate if abs(rate) > 1e-12 * abs(amount) else 0.0
    elif kind == L.SET:
        work[L.INPUTS + target, lane] = amount
    elif kind == L.START:
        work[L.GATE, lane] += 1
    elif kind == L.RESET or kind == L.REWIND:
        count[_EPOCH] = int(event[L.DOSE])
        _restart(job, work, lane, count[_SUBJECT])
    if kind >= L.REWIND:
        _cycle(job, desk, lane, event)


@inner
def _crossed(job: Job, desk: Desk, lane: int) -> bool:
    """Has the stop function changed sign? If it starts at 0, its first sign counts."""
    level, value = desk.work[L.LEVEL, lane], desk.values[lane]
    if not job.stopped or value[_CYCLING]:
        return False
    if value[_SIDE] != 0 and level * value[_SIDE] <= 0:
        return True
    value[_SIDE] = level
    return False


@inner
def _stops_here(job: Job, desk: Desk, lane: int) -> bool:
    if job.stopped:
        run(job.refresh, desk.work, job.shared)
    return _crossed(job, desk, lane)


@inner
def _arrive(job: Job, desk: Desk, lane: int) -> int:
    """Handle all that is due now, and set how far the lane may run from here."""
    work, count, value = desk.work, desk.counts[lane], desk.values[lane]
    events, last = job.events[count[_SUBJECT] % len(job.events)], job.times.shape[1] - 1
    due, stop = math.inf, _stops_here(job, desk, lane)
    while count[_CURSOR] < len(events) and not stop:
        event, now = events[desk.queue[lane, count[_CURSOR]]], work[L.TIME, lane]
        dosing = event[L.KIND] == L.BOLUS or event[L.KIND] == L.INFUSE
        due = _due(event, work, lane)
        if dosing and event[L.PERIOD] > 0:
            if due > event[L.AT] + event[L.PERIOD] * (1 + 1e-9):
                return L.OVERLAP
            due = min(due - event[L.PERIOD], event[L.AT])
        if due > now:
            break
        count[_CURSOR] += 1
        if dosing and event[L.DOSE] < count[_EPOCH]:  # a reset has cancelled it
            continue
        if dosing and (due < now or _input(work, lane, event[L.SCALE], 1.0) < 0):
            return L.EARLY_DOSE
        if event[L.OBSERVED_FIRST]:
            _write_until(job, desk, lane, now, job.at.state)
        moves = due == now and event[L.KIND] != L.NOTHING
        if moves:
            _add_delay(job, work, lane, event, 1.0)
        _apply(job, desk, lane, event)
        stop = _stops_here(job, desk, lane)
        if moves and not stop:
            _add_delay(job, work, lane, event, -1.0)
    _write_until(job, desk, lane, math.inf if stop else work[L.TIME, lane], job.at.state)
    if count[_OUTPUT] > last:
        return L.SOLVED
    end = job.times[count[_ROW], count[_OUTPUT] if job.onto_outputs else last]
    value[_LIMIT] = min(end, due) if count[_CURSOR] < len(events) else end
    return _RUNNING


@inlined
def _curve(work: np.ndarray, lane: int, row: int, width: int, x: float) -> float:
    r, w, k = np.uint64(row), np.uint64(width), np.uint64(lane)  # no checks for negative indices
    high = work[r + w + w + w, k] + x * work[r + w + w + w + w, k]
    return work[r, k] + x * (work[r + w, k] + x * (work[r + w + w, k] + x * high))


@inner
def _find_stop(job: Job, desk: Desk, lane: int) -> float:
    """The time of the crossing, by the Illinois method. The frozen state is left in scratch."""
    at, work = job.at, desk.work
    a, b, at_a, at_b = 0.0, 1.0, desk.values[lane, _SIDE], work[L.LEVEL, lane]
    for _ in range(60):
        x = b - at_b * (b - a) / (at_b - at_a)
        x = x if math.isfinite(x) else (a + b) / 2
        for m in range(at.width):
            work[at.stage + m, lane] = _curve(work, lane, at.curve + m, at.width, x)
        work[L.CLOCK, lane] = work[L.TIME, lane] + x * work[L.STEP, lane]
        run(job.stopped, work, job.shared)
        level = work[at.scratch, lane]
        if level == 0 or abs(a - b) < 1e-13:
            break
        a, at_a = (b, at_b) if level * at_b < 0 else (a, at_a / 2)
        b, at_b = x, level
    return work[L.CLOCK, lane]


@inner
def _nudge(job: Job, desk: Desk, lane: int) -> None:
    """Take a negligible Euler step. At a state of 0, stages dip below it at any step length."""
    at, work = job.at, desk.work
    for m in range(at.width):
        if not math.isfinite(work[at.slopes + m, lane]):
            return
    for m in range(at.width):
        work[at.state + m, lane] += work[L.STEP, lane] * work[at.slopes + m, lane]
    work[L.TIME, lane] = min(work[L.TIME, lane] + work[L.STEP, lane], desk.values[lane, _LIMIT])
    desk.counts[lane, _NUDGES] += 1
    desk.values[lane, _PROPOSAL] = work[L.STEP, lane]


@inlined
def _interpolate(job: Job, desk: Desk, lane: int, end: float) -> None:
    """Write the outputs that the step passed."""
    at, work, times, out = job.at, desk.work, job.times, job.out
    j, row = np.uint64(desk.counts[lane, _OUTPUT]), np.uint64(desk.counts[lane, _ROW])
    subject, scale = np.uint64(desk.counts[lane, _SUBJECT]), 1 / work[L.STEP, lane]
    while times[row, j] < end:  # no step goes past the last output
        x = (times[row, j] - work[L.TIME, lane]) * scale
        c = i = 0
        for m in range(at.curve, at.curve + len(out) * at.size):  # faster than two short loops
            out[np.uint64(c), subject, j, np.uint64(i)] = _curve(work, lane, m, at.width, x)
            c, i = (c + 1, 0) if i + 1 == at.size else (c, i + 1)
        j += np.uint64(1)
    desk.counts[lane, _OUTPUT] = j


@inner
def _finish(job: Job, desk: Desk, lane: int, status: int) -> None:
    """Record the outcome. A failed subject repeats its last output, and has no gradient."""
    count, out = desk.counts[lane], job.out
    subject, written = count[_SUBJECT], count[_OUTPUT]
    job.status[subject], job.steps[subject], count[_SLOT] = status, count[_STEPS], _IDLE
    desk.work[L.STEP, lane] = 0.0
    if status == L.SOLVED:
        return
    for i in range(job.at.size):
        held = job.initial[subject, i] if abs(job.initial[subject, i]) <= job.largest else 0.0
        for j in range(out.shape[2]):
            if j < written and abs(out[0, subject, j, i]) <= job.largest:
                held = out[0, subject, j, i]
            for c in range(len(out)):
                out[c, subject, j, i] = 0.0 if c else held


@inner
def _is_sound(job: Job, desk: Desk, lane: int) -> bool:
    """Events change the state outside error control, so their results need a check."""
    sound = True
    for m in range(job.at.width):
        sound &= abs(desk.work[job.at.state + m, lane]) <= job.largest
    return sound


@inner
def _attend(job: Job, desk: Desk, lane: int, status: int) -> None:
    """The rare part of a lane's life: it has reached its limit, or it has ended."""
    if status == _RUNNING:
        status = _arrive(job, desk, lane)
        if status <= L.SOLVED and not _is_sound(job, desk, lane):
            status = L.DIVERGED
    if status != _RUNNING:
        _finish(job, desk, lane, status)


@entry
def integrate(job: Job, desk: Desk, subjects: np.ndarray, first: int, stop: int) -> None:
    """Solve ``subjects[first:stop]``."""
    work, count, value = desk.work, desk.counts, desk.values
    stale = True
    while True:
        busy = False
        for lane in range(LANES):
            while count[lane, _SLOT] == _IDLE and first < stop:
                _attend(job, desk, lane, _begin(job, desk, lane, first, subjects[first]))
                first, stale = first + 1, True
            if count[lane, _SLOT] == _IDLE:
                continue
            busy, now = True, work[L.TIME, lane]
            step = min(value[lane, _PROPOSAL], value[lane, _CAP])
            end = value[lane, _LIMIT] if now + 1.01 * step >= value[lane, _LIMIT] else now + step
            work[L.STEP, lane] = end - now
            ahead = job.times[count[lane, _ROW], count[lane, _OUTPUT]] - now
            work[L.TINY, lane] = max(1e-8 * ahead, 1e-14 * abs(now))
            if len(job.tape):
                record = job.tape[
                    count[lane, _SLOT], min(count[lane, _STEPS], job.tape.shape[1] - 1)
                ]
                for row in range(len(record) - 1):
                    record[row] = work[row, lane]
                record[len(record) - 1] = count[lane, _OUTPUT]
        if not busy:
            return
        if stale:
            run(job.refresh, work, job.shared)
        run(job.attempt, work, job.shared)
        stale = False
        for lane in range(LANES):
            if count[lane, _SLOT] != _IDLE:
                count[lane, _VERDICT] = _review(job, desk, lane)
                stale |= math.isnan(work[L.ERROR, lane])  # it may have been nudged
        for lane in range(LANES):  # only now, for an event reruns code over every lane
            verdict, arrived = count[lane, _VERDICT], work[L.TIME, lane] >= value[lane, _LIMIT]
            if count[lane, _SLOT] != _IDLE and (verdict != _RUNNING or arrived):
                _attend(job, desk, lane, verdict)
                stale = True


@inlined
def _review(job: Job, desk: Desk, lane: int) -> int:
    """Act on the step that a lane has just attempted."""
    work, count, value = desk.work, desk.counts, desk.values
    now, step, limit = work[L.TIME, lane], work[L.STEP, lane], value[lane, _LIMIT]
    planned, accepted = min(value[lane, _PROPOSAL], value[lane, _CAP]), work[L.ERROR, lane] <= 1
    value[lane, _PROPOSAL] = step * work[L.FACTOR, lane]
    count[lane, _TRIES] += 1
    if step <= 0 or (accepted and work[L.LARGEST, lane] > job.largest):
        return L.DIVERGED
    if count[lane, _TRIES] > job.max_steps:
        return L.UNSTEADY if value[lane, _CYCLING] else L.STEP_LIMIT
    if not accepted:
        if math.isnan(work[L.ERROR, lane]) and step <= work[L.TINY, lane]:
            if count[lane, _NUDGES] < 64:
                _nudge(job, desk, lane)
            if step <= 1e-20 * work[L.TINY, lane]:
                return L.DIVERGED
        # Rounding can undo the shortening of a step that is a few units in the last place.
        return L.DIVERGED if step <= 1e-15 * abs(now) else _RUNNING
    count[lane, _STEPS] += 1
    end = now + step
    if now + 1.01 * planned >= limit:  # a step cut short says nothing against the planned one
        end, value[lane, _PROPOSAL] = limit, max(value[lane, _PROPOSAL], planned)
    if job.stopped and _crossed(job, desk, lane):
        _interpolate(job, desk, lane, min(end, _find_stop(job, desk, lane)))
        _write_until(job, desk, lane, math.inf, job.at.scratch + 1)
        return L.SOLVED
    _interpolate(job, desk, lane, end)
    work[L.TIME, lane] = end
    if job.watch and work[L.PULL, lane] * step * step > work[L.SPREAD, lane]:
        # Stability limits the step. That matters only if many such steps are still to come.
        times = job.times[count[lane, _ROW]]
        left = len(times) - count[lane, _OUTPUT] + desk.queue.shape[1] - count[lane, _CURSOR]
        count[lane, _STRAINED] += times[len(times) - 1] - end > (1000 + 20 * left) * step
        if count[lane, _STRAINED] > 50:
            return L.STIFF
    return _RUNNING
