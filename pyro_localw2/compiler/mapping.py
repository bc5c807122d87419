"""Run what a `Recording` has learned over many draws and all their times, a draw to a lane."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._kernels import Int1, Real1, Real2, Real3, Real4, run_in_chunks
from ..transport.kernels.simd import Pointer, at, pointer, store, strided
from .calling import entry, inlined, run
from .expression import ZERO, Expr, in_order, load, reading, rows, substitute
from .layout import LANES, aligned_workspace
from .native import Library
from .program import assign

_BASES = ("own", "subject", "value", "state", "pull")
_VALUES_PER_THREAD = 20_000


class Inputs(NamedTuple):
    """What the leaves read. Draw ``b`` has the data of subject ``rows[b]``."""

    own: Real2  # (B, P)
    subject: Real2 = np.empty((1, 0))  # (N, C)
    value: Real3 = np.empty((1, 1, 0))  # (N, T, C)
    state: Real4 = np.empty((1, 1, 1, 0))  # (B, T, S), or G of those
    pull: Real4 = np.empty((1, 1, 1, 0))  # the same, for the gradient in some earlier groups
    shared: Real1 = np.empty(0)
    rows: Int1 = np.empty(0, np.int64)  # (B,), or none if there are no data


@inlined
def _fetch(row: Pointer, source: np.ndarray, first: int, lanes: int, t: int) -> None:
    """Rows of the workspace, from ``(G, B, T, S)``. A lane that has no draw gets the last one."""
    count, times, size = source.shape[1:]
    for g in range(len(source)):
        for i in range(size):
            values = at(pointer(source), ((g * count + first) * times + t) * size + i)
            store(row, (g * size + i) * LANES, strided(values, times * size, lanes))


@entry
def _sweep(
    programs: tuple[int, int],
    work: Real2,
    given: Inputs,
    totals: Real2,
    groups: Real4,
    first: int,
    stop: int,
) -> None:
    points, subject, value, state, pull, shared, subjects = given
    at_value = points.shape[1] + subject.shape[1]
    at_state = at_value + value.shape[2]
    at_pull = at_state + len(state) * state.shape[3]
    at_totals = at_pull + len(pull) * pull.shape[3]
    at_groups, channels = at_totals + totals.shape[1], groups.shape[3]
    row, out, times = pointer(work), pointer(groups), value.shape[1]
    for start in range(first, stop, LANES):
        lanes = min(LANES, stop - start)
        for lane in range(lanes):
            for i in range(points.shape[1]):
                work[i, lane] = points[start + lane, i]
            for i in range(subject.shape[1]):
                work[points.shape[1] + i, lane] = subject[subjects[start + lane], i]
        run(programs[0], work, shared)
        for t in range(times):
            for lane in range(lanes if value.shape[2] else 0):
                values = at(pointer(value), (subjects[start + lane] * times + t) * value.shape[2])
                for i in range(value.shape[2]):
                    row[(at_value + i) * LANES + lane] = values[i]
            _fetch(at(row, at_state * LANES), state, start, lanes, t)
            _fetch(at(row, at_pull * LANES), pull, start, lanes, t)
            run(programs[1], work, shared)
            for g in range(len(groups)):
                for d in range(channels):
                    target = at(out, ((g * groups.shape[1] + start) * times + t) * channels + d)
                    source = at(row, (at_groups + g * channels + d) * LANES)
                    for lane in range(lanes):
                        target[lane * times * channels] = source[lane]
        for lane in range(lanes):
            for i in range(totals.shape[1]):
                totals[start + lane, i] = work[at_totals + i, lane]


def varies_in_time(outputs: Sequence[Expr]) -> set[Expr]:
    leaves = (x for x in in_order(outputs) if x.op == "load" and x.value[0] in _BASES[2:])
    return reading(outputs, leaves)


@lru_cache(maxsize=256)
def _compile(
    outputs: tuple[Expr, ...], totals: int, widths: tuple[int, ...]
) -> tuple[Library, int]:
    """One program for what is the same at all times, and one for each time."""
    leaves = [x for base, width in zip(_BASES, widths, strict=True) for x in rows(base, 0, width)]
    places = dict(zip(leaves, rows("work", 0, len(leaves)), strict=True))
    varying, targets = varies_in_time(outputs), rows("work", len(leaves), len(outputs))
    used = [x for node in in_order(outputs) if node in varying for x in node.operands]
    steady = [x for x in dict.fromkeys([*used, *outputs]) if x not in varying and x.operands]
    kept = {x: load("work", len(leaves) + len(outputs) + i) for i, x in enumerate(steady)}
    before = dict(zip(kept.values(), substitute(steady, places), strict=True))
    per_time = dict(zip(targets, substitute(outputs, places | kept), strict=True))
    for target in targets[:totals]:
        before[target], per_time[target] = ZERO, target + per_time[target]
    programs = {"before": [assign(before)], "each": [assign(per_time)]}
    return Library(programs), len(leaves) + len(outputs) + len(kept)


class Mapped(NamedTuple):
    """``totals`` are summed over the times. ``groups``, of equal length, are given at each time."""

    totals: tuple[Expr, ...]
    groups: tuple[tuple[Expr, ...], ...] = ()

    def __call__(self, given: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """As ``(B, totals)`` and ``(groups, B, T, length)``."""
        count, times = len(given.own), given.value.shape[1]
        state = given.state[None] if given.state.ndim == 3 else given.state
        value, state = map(np.ascontiguousarray, (given.value, state))
        given = given._replace(value=value, state=state)
        if not len(given.rows):
            given = given._replace(rows=np.zeros(count, np.int64))
        widths = tuple(x.shape[-1] * (len(x) if x.ndim == 4 else 1) for x in given[:5])
        library, height = _compile(sum(self.groups, self.totals), len(self.totals), widths)
        totals = np.empty((count, len(self.totals)))
        groups = np.empty((len(self.groups), count, times, len(self.groups and self.groups[0])))

        def work(first: int, stop: int) -> None:
            _sweep(library.addresses, aligned_workspace(height), given, totals, groups, first, stop)

        run_in_chunks(work, count, grain=1 + _VALUES_PER_THREAD // times)
        return totals, groups
