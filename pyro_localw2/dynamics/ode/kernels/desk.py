"""What the kernels of the adaptive loop share: the job, and one thread's memory."""

from typing import NamedTuple

import numpy as np

from ...._kernels import Int1, Int2, Real1, Real2, Real3, Real4
from ....compiler import layout as L
from ....compiler.calling import inner
from ....compiler.layout import LANES, Layout, aligned_workspace

# What is kept about each lane, besides its column of the workspace: counts, then values.
SLOT, SUBJECT, ROW, OUTPUT, CURSOR, EPOCH, TRIES, STEPS, STRAINED, NUDGES = range(10)
VERDICT, TABLE, CYCLES, PROBE, PIECES, BREAKS, CROSSED = range(10, 17)
PROPOSAL, LIMIT, CAP, SIDE, CHANGE, CYCLING, LEAPT, PASSED, REACH = range(9)
RUNNING, IDLE = -1, -1
_MOST_PIECES, _MOST_BREAKS = 4096, 1024
"""Within one delay."""


class Options(NamedTuple):
    """The addresses of the kernels that few models need, and 0 for each that this one does not."""

    cycle: int = 0
    find_stop: int = 0
    pass_switches: int = 0
    face_ahead: int = 0
    limit_to_switch: int = 0
    leave_singularity: int = 0
    fire: int = 0
    look_back: int = 0
    remember: int = 0
    pass_breaks: int = 0
    limit_to_break: int = 0


class Job(NamedTuple):
    """Subject ``b`` reads row ``rows[b] % len(x)`` of ``times``, ``start`` and ``events``."""

    at: Layout
    attempt: int
    refresh: int
    stopped: int  # 0 without a stop function
    locate: int  # the program that writes when each switch flips, and how that time moves
    switches: int  # how many; their clocks follow the given inputs
    curved: bool  # must some switch be approached in steps?
    moving: bool  # does some switch move along a tangent?
    options: Options
    given: int  # how many inputs the caller supplies
    origin: int  # the input that holds the zero of a restarted clock, or -1
    valves: int  # the first of the inputs that say which states are on, or -1
    feeds: int  # the first of the inputs that hold the infusions' tangents, or -1
    delays: int  # how many; they are the first inputs
    past: int  # the first of the inputs that hold the delayed states over a step
    gates: int
    seeded: int  # how many tangents start as a unit vector; -1 for one probe in all directions
    probing: bool  # are the steps meant for an adjoint?
    max_steps: int
    watch: bool  # give up on a subject that turns out stiff
    onto_outputs: bool
    exact: bool  # is a step of any length exact?
    max_step: float
    max_fraction: float  # of a subject's span, for one step
    largest: float
    resolution: float  # times this close, relative to their size, differ by rounding alone
    shared: Real1
    initial: Real2  # (B, S)
    inputs: Real2  # (B, P)
    columns: Int1  # (P,): the tangent of each input, from 1, or 0
    rows: Int1
    times: Real2
    start: Real1
    events: Real3  # (R, E, EVENT_COLUMNS)
    out: Real4  # (1 + tangents, B, T, S); tangents may be left off
    status: Int1
    steps: Int1
    tape: Real3  # (subjects, steps, rows + 1), or empty


class Desk(NamedTuple):
    """One thread's memory."""

    work: Real2
    counts: Int2
    values: Real2
    queue: Int2  # each lane's events, in order
    keys: Real2  # and their times
    vectors: Real3  # (LANES, 5, width), for steady states
    matrices: Real4  # (LANES, 2, S, S), for steady states
    pieces: Real3  # each lane's latest steps, for delays
    breaks: Real3


def make_desk(height: int, at: Layout, events: int, steady: bool, delays: bool) -> Desk:
    size = at.size if steady else 0
    return Desk(
        aligned_workspace(height),
        np.full((LANES, CROSSED + 1), IDLE),
        np.zeros((LANES, REACH + 1)),
        np.zeros((LANES, events), np.int64),
        np.zeros((LANES, events)),
        np.zeros((LANES, 5, at.width * steady)),
        np.zeros((LANES, 2, size, size)),
        np.empty((LANES, _MOST_PIECES * delays, 2 + 5 * at.width)),
        np.empty((LANES, _MOST_BREAKS * delays, 1 + at.width // at.size)),
    )


@inner
def restart(job: Job, work: np.ndarray, lane: int, subject: int) -> None:
    """Return to the initial state, with every state on."""
    at = job.at
    for m in range(at.width):
        work[at.state + m, lane] = 0.0
    for i in range(at.size):
        work[at.state + i, lane] = job.initial[subject, i]
        if job.valves >= 0:
            work[L.INPUTS + job.valves + i, lane] = 1.0
        if job.seeded > 0:
            work[at.state + (i + 1) * at.size + i, lane] = 1.0
        elif job.seeded < 0:
            work[at.state + at.size + i, lane] = 1.0 / (1.0 + 0.618 * i)
