"""The adaptive loop. Each lane has its own subject, clock and step, and takes the next when done.

The arithmetic of a step is generated code that serves all lanes at once. What differs between
subjects is here: outputs, events and failures. Nothing here depends on the model.
"""

import math

import numpy as np

from ...._kernels import Int1
from ....compiler import layout as L
from ....compiler.calling import call, entry, inlined, inner, optional, refer_to, run
from ....transport.kernels.simd import at as shifted
from ....transport.kernels.simd import pointer
from .desk import (
    CAP,
    CROSSED,
    CURSOR,
    CYCLING,
    EPOCH,
    IDLE,
    LIMIT,
    NUDGES,
    OUTPUT,
    PASSED,
    PROPOSAL,
    REACH,
    ROW,
    RUNNING,
    SIDE,
    SLOT,
    STEPS,
    STRAINED,
    SUBJECT,
    TABLE,
    TRIES,
    VERDICT,
    Desk,
    Job,
    restart,
)
from .dosing import add_delay, delay, echo, give, in_cycle, is_dose, sort_events, stop_infusions
from .history import note_jump


@inner
def _write_until(job: Job, desk: Desk, lane: int, until: float, source: int) -> None:
    """Give the outputs up to and including ``until`` the state in the rows from ``source``."""
    count, size = desk.counts[lane], job.at.size
    j = count[OUTPUT]
    while j < job.times.shape[1] and job.times[count[ROW], j] <= until:
        for c in range(len(job.out)):
            for i in range(size):
                job.out[c, count[SUBJECT], j, i] = desk.work[source + c * size + i, lane]
        j += 1
    count[OUTPUT] = j


@inner
def _begin(job: Job, desk: Desk, lane: int, slot: int, subject: int) -> int:
    at, work, count, value = job.at, desk.work, desk.counts[lane], desk.values[lane]
    for i in range(len(count)):
        count[i] = 0
    row = job.rows[subject]
    count[SLOT], count[SUBJECT], start = slot, subject, job.start[row % len(job.start)]
    count[ROW], count[TABLE] = row % len(job.times), row % len(job.events)
    work[L.TIME, lane], work[L.GATE, lane] = start, 1 - job.gates
    span = job.times[count[ROW], job.times.shape[1] - 1] - start
    value[PROPOSAL], value[SIDE], value[CYCLING] = span / 64, 0.0, 0.0
    value[CAP] = min(job.max_step, job.max_fraction * span) if span > 0 else job.max_step
    value[PASSED], value[REACH] = -math.inf, span
    restart(job, work, lane, subject)
    stop_infusions(job, work, lane)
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
    if job.times[count[ROW], 0] < start:  # as on a grid that is shared with earlier subjects
        _write_until(job, desk, lane, np.nextafter(start, -math.inf), at.state)
    return sort_events(job, desk, lane, job.events[count[TABLE]])


@inlined
def _apply(job: Job, desk: Desk, lane: int, event: np.ndarray) -> None:
    at, work, count = job.at, desk.work, desk.counts[lane]
    kind, target = event[L.KIND], int(event[L.TARGET])
    shift = int(event[L.SHIFT])
    note_jump(job, desk, lane, job.columns[shift] if shift >= 0 else 0, 1.0)
    if is_dose(event):
        give(job, work, lane, event)
    elif kind == L.SET:
        work[L.INPUTS + target, lane] = event[L.AMOUNT]
    elif kind == L.START:
        work[L.GATE, lane] += 1
    elif kind == L.RESET:
        count[EPOCH] = int(event[L.DOSE])
        restart(job, work, lane, count[SUBJECT])
        stop_infusions(job, work, lane)
        if job.origin >= 0:
            work[L.INPUTS + job.origin, lane] = event[L.AMOUNT]
    elif kind == L.ON:
        work[L.INPUTS + job.valves + target, lane] = 1.0
    elif kind == L.OFF:
        work[L.INPUTS + job.valves + target, lane] = 0.0
        for m in range(target, at.width, at.size):
            work[at.state + m, lane] = 0.0


@inner
def _crossed(job: Job, desk: Desk, lane: int) -> bool:
    """Has the stop function changed sign? If it starts at 0, its first sign counts."""
    level, value = desk.work[L.LEVEL, lane], desk.values[lane]
    if not job.stopped or value[CYCLING]:
        return False
    if job.options.fire and level <= 0:
        return True
    if value[SIDE] != 0 and level * value[SIDE] <= 0:
        return True
    value[SIDE] = level
    return False


@inner
def _stops_here(job: Job, desk: Desk, lane: int) -> bool:
    if job.options.fire:
        return call(job.options.fire, job, desk, lane) != RUNNING
    run(job.refresh, desk.work, job.shared)
    return _crossed(job, desk, lane)


@optional
def fire(job: Job, desk: Desk, lane: int) -> int:
    """Carry out the events that the state triggers. Endless ones leave it no number."""
    at, work = job.at, desk.work
    for turn in range(1000):
        for m in range(at.width):
            work[at.stage + m, lane] = work[at.state + m, lane]
        work[L.CLOCK, lane] = work[L.TIME, lane]
        run(job.stopped, work, job.shared)
        if not work[at.scratch, lane] <= 0:
            break
        for m in range(at.width):
            new = work[at.scratch + 1 + at.width + m, lane]
            work[at.state + m, lane] = new if turn < 999 else math.nan
        note_jump(job, desk, lane, 0, 0.0)
    desk.values[lane, SIDE] = work[at.scratch, lane]
    run(job.refresh, work, job.shared)
    for column in range(1, at.width // at.size if desk.counts[lane, CROSSED] else 0):
        moves = work[at.state + (column + 1) * at.size - 1, lane]  # the last state is a clock
        note_jump(job, desk, lane, column, moves)
        for i in range(at.size):
            work[at.state + column * at.size + i, lane] -= moves * work[at.slopes + i, lane]
    desk.counts[lane, CROSSED] = 0
    return RUNNING


@inner
def _arrive(job: Job, desk: Desk, lane: int) -> int:
    """Handle all that is due now, and set how far the lane may run from here."""
    work, count, value = desk.work, desk.counts[lane], desk.values[lane]
    events, last = job.events[count[TABLE]], job.times.shape[1] - 1
    if job.delays and call(job.options.pass_breaks, job, desk, lane) != RUNNING:
        return L.EARLY_DOSE
    if job.switches:
        call(job.options.pass_switches, job, desk, lane)
    due, stop = math.inf, job.stopped != 0 and _stops_here(job, desk, lane)
    while count[CURSOR] < len(events) and not stop:
        event, now = events[desk.queue[lane, count[CURSOR]]], work[L.TIME, lane]
        cycled = event[L.ROLE] == L.CYCLED
        due = in_cycle(event, work, lane) if cycled else desk.keys[lane, count[CURSOR]]
        if due > now:
            break
        if is_dose(event) and event[L.DOSE] < count[EPOCH]:  # a reset has cancelled it
            count[CURSOR] += 1
            continue
        if is_dose(event) and due < now:
            return L.EARLY_DOSE
        if event[L.ROLE] == L.ECHOED:
            echo(job, desk, lane, event)
        else:
            count[CURSOR] += 1
        if event[L.OBSERVED_FIRST] and delay(event, work, lane) == 0:
            _write_until(job, desk, lane, now, job.at.state)
        moves = due == now and max(event[L.SHIFT], event[L.SCALE], event[L.PACE]) >= 0
        if moves:
            add_delay(job, work, lane, event, 1.0)
        if event[L.KIND] < L.REWIND:
            _apply(job, desk, lane, event)
        elif call(job.options.cycle, job, desk, lane) != RUNNING:
            return L.UNSTEADY
        if job.switches:
            call(job.options.face_ahead, job, desk, lane)
        stop = job.stopped != 0 and _stops_here(job, desk, lane)
        if moves and not stop:
            add_delay(job, work, lane, event, -1.0)
    _write_until(job, desk, lane, math.inf if stop else work[L.TIME, lane], job.at.state)
    if count[OUTPUT] > last:
        return L.SOLVED
    end = job.times[count[ROW], count[OUTPUT] if job.onto_outputs else last]
    value[LIMIT] = min(end, due) if count[CURSOR] < len(events) else end
    if job.delays and call(job.options.limit_to_break, job, desk, lane) != RUNNING:
        return L.STEP_LIMIT
    if job.switches:
        call(job.options.limit_to_switch, job, desk, lane)
    leave = job.options.leave_singularity
    return call(leave, job, desk, lane) if leave else RUNNING


@inlined
def _curve(work: np.ndarray, lane: int, row: int, width: int, x: float) -> float:
    r, w, k = np.uint64(row), np.uint64(width), np.uint64(lane)  # no checks for negative indices
    high = work[r + w + w + w, k] + x * work[r + w + w + w + w, k]
    return work[r, k] + x * (work[r + w, k] + x * (work[r + w + w, k] + x * high))


@optional
def find_stop(job: Job, desk: Desk, lane: int) -> int:
    """Put the clock just past the crossing, by the Illinois method, and its state in scratch."""
    at, work = job.at, desk.work
    a, b, at_a, at_b = 0.0, 1.0, desk.values[lane, SIDE], work[L.LEVEL, lane]
    beyond, found = 1.0, False
    for turn in range(121):
        x = b - at_b * (b - a) / (at_b - at_a)
        x = x if math.isfinite(x) and turn < 60 else (a + b) / 2  # bisection finds a jump
        x = beyond if found else x
        for m in range(at.width):
            work[at.stage + m, lane] = _curve(work, lane, at.curve + m, at.width, x)
        work[L.CLOCK, lane] = work[L.TIME, lane] + x * work[L.STEP, lane]
        run(job.stopped, work, job.shared)
        level = work[at.scratch, lane]
        crossed = level == 0 or (level > 0) != (desk.values[lane, SIDE] > 0)
        if found or (crossed and (level == 0 or abs(a - b) < 1e-13)):
            break
        beyond, found = x if crossed else beyond, abs(a - b) < 1e-13 or turn == 119
        a, at_a = (b, at_b) if level * at_b < 0 else (a, at_a / 2)
        b, at_b = x, level
    return L.SOLVED


@inner
def _nudge(job: Job, desk: Desk, lane: int) -> None:
    """Take a negligible Euler step. At a state of 0, stages dip below it at any step length."""
    at, work = job.at, desk.work
    for m in range(at.width):
        if not math.isfinite(work[at.slopes + m, lane]):
            return
    for m in range(at.width):
        work[at.state + m, lane] += work[L.STEP, lane] * work[at.slopes + m, lane]
    work[L.TIME, lane] = min(work[L.TIME, lane] + work[L.STEP, lane], desk.values[lane, LIMIT])
    desk.counts[lane, NUDGES] += 1
    desk.values[lane, PROPOSAL] = work[L.STEP, lane]


@inlined
def _interpolate(job: Job, desk: Desk, lane: int, end: float) -> None:
    """Write the outputs that the step passed."""
    count, size, width = desk.counts[lane], job.at.size, job.at.width * L.LANES
    _, subjects, length, _ = job.out.shape
    times, j = shifted(pointer(job.times), count[ROW] * job.times.shape[1]), count[OUTPUT]
    if not times[j] < end:
        return
    now, scale = desk.work[L.TIME, lane], 1 / desk.work[L.STEP, lane]
    curve, values = shifted(pointer(desk.work), job.at.curve * L.LANES + lane), len(job.out) * size
    out, skip = shifted(pointer(job.out), count[SUBJECT] * length * size), subjects * length * size
    while times[j] < end:  # no step goes past the last output
        x, place, i = (times[j] - now) * scale, j * size, 0
        for m in range(values):  # faster than two short loops
            k = shifted(curve, m * L.LANES)
            high = k[3 * width] + x * k[4 * width]
            out[place + i] = k[0] + x * (k[width] + x * (k[2 * width] + x * high))
            place, i = (place + skip, 0) if i + 1 == size else (place, i + 1)
        j += 1
    count[OUTPUT] = j


@inner
def _finish(job: Job, desk: Desk, lane: int, status: int) -> None:
    """Record the outcome. A failed subject repeats its last output, and has no gradient."""
    count, out = desk.counts[lane], job.out
    subject, written = count[SUBJECT], count[OUTPUT]
    job.status[subject], job.steps[subject], count[SLOT] = status, count[STEPS], IDLE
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
    if status == RUNNING:
        status = _arrive(job, desk, lane)
        if status <= L.SOLVED and not _is_sound(job, desk, lane):
            status = L.DIVERGED
    if status != RUNNING:
        _finish(job, desk, lane, status)


@entry
def integrate(
    whole_job: Job, whole_desk: Desk, subjects: Int1, first: int, stop: int, budget: int
) -> int:
    """Solve ``subjects[first:stop]``. Give -1, or after ``budget`` steps the new ``first``."""
    job, desk = refer_to(whole_job), refer_to(whole_desk)
    work, count, value = desk.work, desk.counts, desk.values
    stale, lanes = True, len(count)  # with a constant, the compiler would repeat each loop's code
    for _ in range(budget):
        busy = False
        for lane in range(lanes):
            while count[lane, SLOT] == IDLE and first < stop:
                _attend(job, desk, lane, _begin(job, desk, lane, first, subjects[first]))
                first, stale = first + 1, True
            if count[lane, SLOT] == IDLE:
                continue
            busy, now = True, work[L.TIME, lane]
            if job.exact:
                work[L.STEP, lane] = _next_halt(job, desk, lane) - now
                continue
            if job.delays:
                call(job.options.look_back, job, desk, lane)
                stale = True
            step = min(value[lane, PROPOSAL], value[lane, CAP])
            end = value[lane, LIMIT] if now + 1.01 * step >= value[lane, LIMIT] else now + step
            work[L.STEP, lane] = end - now
            ahead = job.times[count[lane, ROW], count[lane, OUTPUT]] - now
            work[L.TINY, lane] = max(1e-8 * ahead, 1e-14 * abs(now))
            if len(job.tape):
                record = job.tape[count[lane, SLOT], min(count[lane, STEPS], job.tape.shape[1] - 1)]
                for row in range(len(record) - 1):
                    record[row] = work[row, lane]
                record[len(record) - 1] = count[lane, OUTPUT]
        if not busy:
            return -1
        if stale and not job.exact:
            run(job.refresh, work, job.shared)
        run(job.attempt, work, job.shared)
        stale = False
        for lane in range(lanes):
            if count[lane, SLOT] != IDLE:
                exact = job.exact
                count[lane, VERDICT] = _leap(job, desk, lane) if exact else _review(job, desk, lane)
                stale |= math.isnan(work[L.ERROR, lane])  # it may have been nudged
        for lane in range(lanes):  # only now, for an event reruns code over every lane
            verdict, arrived = count[lane, VERDICT], work[L.TIME, lane] >= value[lane, LIMIT]
            if count[lane, SLOT] != IDLE and (verdict != RUNNING or arrived):
                _attend(job, desk, lane, verdict)
                stale = True
    return first


@inlined
def _next_halt(job: Job, desk: Desk, lane: int) -> float:
    return min(
        desk.values[lane, LIMIT], job.times[desk.counts[lane, ROW], desk.counts[lane, OUTPUT]]
    )


@inlined
def _leap(job: Job, desk: Desk, lane: int) -> int:
    """Act on an exact step. Whatever is in doubt about it is left to the adaptive methods."""
    work, count, end = desk.work, desk.counts, _next_halt(job, desk, lane)
    count[lane, TRIES] += 1
    sound = work[L.ERROR, lane] <= 1 and work[L.LARGEST, lane] <= job.largest
    if not sound or count[lane, TRIES] > job.max_steps:
        return L.STIFF
    work[L.TIME, lane] = end
    if end < desk.values[lane, LIMIT]:
        _write_until(job, desk, lane, end, job.at.state)
    return RUNNING


@inlined
def _review(job: Job, desk: Desk, lane: int) -> int:
    """Act on the step that a lane has just attempted."""
    work, count, value = desk.work, desk.counts, desk.values
    now, step, limit = work[L.TIME, lane], work[L.STEP, lane], value[lane, LIMIT]
    planned, accepted = min(value[lane, PROPOSAL], value[lane, CAP]), work[L.ERROR, lane] <= 1
    value[lane, PROPOSAL] = step * work[L.FACTOR, lane]
    count[lane, TRIES] += 1
    if step <= 0 or (accepted and work[L.LARGEST, lane] > job.largest):
        return L.DIVERGED
    if count[lane, TRIES] > job.max_steps:
        return L.UNSTEADY if value[lane, CYCLING] else L.STEP_LIMIT
    if not accepted:
        if math.isnan(work[L.ERROR, lane]) and step <= work[L.TINY, lane]:
            if count[lane, NUDGES] < 64:
                _nudge(job, desk, lane)
            if step <= 1e-20 * work[L.TINY, lane]:
                return L.DIVERGED
        # Rounding can undo the shortening of a step that is a few units in the last place.
        return L.DIVERGED if step <= 1e-15 * abs(now) else RUNNING
    count[lane, STEPS] += 1
    end = now + step
    if now + 1.01 * planned >= limit:  # a step cut short says nothing against the planned one
        end, value[lane, PROPOSAL] = limit, max(value[lane, PROPOSAL], planned)
    if job.delays and call(job.options.remember, job, desk, lane) != RUNNING:
        return L.STEP_LIMIT
    if job.stopped and _crossed(job, desk, lane):
        call(job.options.find_stop, job, desk, lane)
        _interpolate(job, desk, lane, min(end, work[L.CLOCK, lane]))
        if job.options.fire:  # it goes on from the crossing, where it has now arrived
            for m in range(job.at.width):
                work[job.at.state + m, lane] = work[job.at.scratch + 1 + m, lane]
            work[L.TIME, lane] = value[lane, LIMIT] = min(end, work[L.CLOCK, lane])
            value[lane, PROPOSAL] = max(work[L.TIME, lane] - now, 1e-3 * step) / 4
            count[lane, CROSSED] = 1
            return RUNNING
        _write_until(job, desk, lane, math.inf, job.at.scratch + 1)
        return L.SOLVED
    _interpolate(job, desk, lane, end)
    work[L.TIME, lane] = end
    if job.watch and work[L.PULL, lane] * step * step > work[L.SPREAD, lane]:
        # Stability limits the step. That matters only if many such steps are still to come.
        times = job.times[count[lane, ROW]]
        left = len(times) - count[lane, OUTPUT] + desk.queue.shape[1] - count[lane, CURSOR]
        count[lane, STRAINED] += times[len(times) - 1] - end > (1000 + 20 * left) * step
        if count[lane, STRAINED] > 50:
            return L.STIFF
    return RUNNING
