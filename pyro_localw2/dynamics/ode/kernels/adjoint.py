"""Walk recorded steps backwards, for a gradient whose cost ignores the number of parameters."""

import numpy as np

from ...._kernels import Int1, Real1, Real2, Real3
from ....compiler import layout as L
from ....compiler.calling import entry, inner, run
from ....compiler.layout import LANES, Layout


@inner
def _seed(
    at: Layout,
    work: np.ndarray,
    lane: int,
    record: np.ndarray,
    times: np.ndarray,
    weights: np.ndarray,
    stop: int,
) -> int:
    """Load a step, and turn the gradients of its outputs into those of its polynomial."""
    for row in range(len(record) - 1):
        work[row, lane] = record[row]
    for m in range(5 * at.size):
        work[at.curve + m, lane] = 0.0
    first = int(record[len(record) - 1])
    for j in range(first, stop):
        x = min(1.0, (times[j] - record[L.TIME]) / record[L.STEP])
        for i in range(at.size):
            weight = weights[j, i]
            for power in range(5):
                work[at.curve + power * at.size + i, lane] += weight
                weight *= x
    return first


@entry
def pull_back(
    at: Layout,
    reverse: int,
    work: Real2,
    shared: Real1,
    tape: Real3,
    subjects: Int1,
    steps: Int1,
    times: Real2,
    weights: Real3,
    gradients: Real2,
    unwound: Int1,
) -> None:
    """Fill ``gradients``, ``(S + leaves, B)``, for up to ``LANES`` subjects.

    A dose that is fixed data passes a gradient through unchanged, so events play no part.
    """
    longest = 0
    for lane in range(len(subjects)):
        longest, unwound[lane] = max(longest, steps[subjects[lane]]), times.shape[1]
    for row in range(len(work)):
        for lane in range(LANES):
            work[row, lane] = 0.0
    for back in range(longest + 1):
        for lane in range(len(subjects)):
            b = subjects[lane]
            if back < steps[b]:
                record, own = tape[lane, steps[b] - 1 - back], times[b % len(times)]
                unwound[lane] = _seed(at, work, lane, record, own, weights[b], unwound[lane])
            elif back == steps[b]:
                for i in range(at.size):
                    gradients[i, b] = work[at.peak + i, lane]
                    for j in range(unwound[lane]):  # the outputs at the very start
                        gradients[i, b] += weights[b, j, i]
                for p in range(len(gradients) - at.size):
                    gradients[at.size + p, b] = work[at.scratch + p, lane]
        run(reverse, work, shared)
