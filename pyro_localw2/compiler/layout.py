"""The workspace that generated code and kernels share: one row per value, one column per lane."""

from typing import NamedTuple

import numpy as np

LANES = 8

(
    TIME,  # where the step starts
    STEP,  # its length
    CLOCK,  # the time that the user's function sees
    GATE,  # the dynamics run while this is positive
    ERROR,  # of the step, as a multiple of the tolerance
    FACTOR,  # by which the next step should grow
    LARGEST,  # the largest magnitude that the step reached
    PULL,  # PULL / SPREAD estimates the square of the fastest rate
    SPREAD,
    TINY,  # a step this short cannot matter to any output
    LEVEL,  # the value of the stop function
    RTOL,
    ATOL,
    INPUTS,  # the first of the subject's args and event parameters
) = range(14)

# How a subject's solve ended.
SOLVED, STIFF, NOT_FINITE, DIVERGED, STEP_LIMIT, EARLY_DOSE, OVERLAP, UNSTEADY = range(8)
NEGATIVE_RATE, SINGULAR = 8, 9

# The columns of an event table. SHIFT, SCALE and PACE are indices of inputs, or -1 for none.
(
    AT,
    KIND,
    TARGET,  # the state or input that is changed
    AMOUNT,
    SHIFT,  # the lag
    SCALE,  # the bioavailability
    PACE,  # an infusion's rate or length, in place of STATED
    STATED,
    TIMED,  # whether that is the length
    PERIOD,  # of a steady state
    OBSERVED_FIRST,
    DOSE,  # the position in the schedule, by which a reset knows what it cancels
    ROLE,
    EVENT_COLUMNS,
) = range(14)
NOTHING, START, BOLUS, INFUSE, CEASE, RESET, SET, OFF, ON, REWIND, CYCLE = range(11)
# A CYCLED row is part of the interval that is repeated to find a steady state. An ECHOED row also
# happens for each earlier dose of that steady state for which it is still due.
ONCE, REPEAT, CYCLED, ECHOED = range(4)


class Layout(NamedTuple):
    """Where each group of rows starts. A state is followed by its tangents, ``width`` in all."""

    size: int
    width: int
    infusion: int
    state: int
    new: int
    stage: int
    peak: int
    noise: int
    slopes: int  # seven groups
    curve: int  # five groups: the step as a polynomial in its fraction
    scratch: int


def plan(size: int, inputs: int, tangents: int) -> Layout:
    width, state = size * (1 + tangents), INPUTS + inputs + size
    starts = (state + group * width for group in (0, 1, 2, 3, 4, 5, 12, 17))
    return Layout(size, width, INPUTS + inputs, *starts)


def aligned_workspace(height: int) -> np.ndarray:
    """Zeros whose rows each fill one cache line."""
    memory = np.zeros((height + 1) * LANES)
    skip = -memory.__array_interface__["data"][0] % 64 // 8
    return memory[skip : skip + height * LANES].reshape(height, LANES)
