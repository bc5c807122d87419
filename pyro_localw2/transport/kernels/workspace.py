"""The scratch memory that the assignment kernels share."""

from typing import Any, NamedTuple

import numba
import numpy as np

from .simd import LANES, Pointer, at, pointer

LARGEST_CLOUD = 16_384  # its cost matrix takes 2 GiB

# For functions that only other kernels call, which need no Python wrappers.
_INNER: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
subroutine: Any = numba.njit(error_model="numpy", **_INNER)


class Workspace(NamedTuple):
    """One problem. Points of ``x`` are rows, and points of ``y`` are columns."""

    n: int
    width: int  # n, padded to whole vectors
    channels: int
    x: Pointer  # channels by width
    y: Pointer  # straight after x
    cost: Pointer  # width by width
    potential: Pointer  # the dual of each row
    price: Pointer  # the dual of each column; -inf in the padding, which keeps it unmatched
    distance: Pointer  # these four are free between searches
    offset: Pointer
    settled_at: Pointer
    spare: Pointer
    base: Pointer  # what was taken out of each row's costs
    axis: Pointer  # one value for each channel
    shift: Pointer
    partner: Pointer  # each row's column, or -1
    owner: Pointer  # each column's row, or -1
    rows: Pointer  # these three are free between searches
    columns: Pointer
    tally: Pointer
    members: Pointer  # where each point came from


def allocate(n: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Memory for problems of up to ``n`` points."""
    if channels > 1 and n > LARGEST_CLOUD:
        raise ValueError(
            f"Matching {n} points in {channels} channels needs {8 * n * n / 2**30:.0f} GiB. "
            f"Keep to {LARGEST_CLOUD} points: use a smaller radius, or fewer subjects at a time."
        )
    width = n + LANES
    reals = np.empty(
        width * (2 * channels + 7 + (width if channels > 1 else 0)) + 2 * channels + LANES
    )
    # Vectors that straddle two cache lines load at half the speed.
    return reals[-reals.ctypes.data % 64 // 8 :], np.empty(6 * width, np.int64)


@subroutine
def carve(reals: np.ndarray, integers: np.ndarray, n: int, channels: int) -> Workspace:
    """Lay out a problem of ``n`` points in the memory from `allocate`."""
    width = (n + LANES - 1) // LANES * LANES
    real, integer = pointer(reals), pointer(integers)
    clouds = at(real, 7 * width)
    cost = at(clouds, 2 * channels * width)
    axis = at(cost, width * width if channels > 1 else 0)
    return Workspace(
        n, width, channels, clouds, at(clouds, channels * width), cost,
        real, at(real, width), at(real, 2 * width), at(real, 3 * width), at(real, 4 * width),
        at(real, 5 * width), at(real, 6 * width), axis, at(axis, channels),
        integer, at(integer, width), at(integer, 2 * width), at(integer, 3 * width),
        at(integer, 4 * width), at(integer, 5 * width),
    )  # fmt: skip
