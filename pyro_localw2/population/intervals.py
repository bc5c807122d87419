"""Confidence intervals, from a standard error or from a few bootstrap replicates."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

Scale = Literal["linear", "log", "logit", "correlation", "sd at zero", "variance at zero"]
"""The last two are for a spread whose maximum is 0, and whose interval is one-sided."""

_EDGE = 1 - 1e-12
SCALES: dict[str, tuple[Callable, Callable]] = {
    "linear": (np.positive, np.positive),
    "log": (np.log, np.exp),
    "logit": (lambda p: np.log(p / (1 - p)), lambda x: (1 + np.tanh(x / 2)) / 2),
    "correlation": (lambda r: np.arctanh(np.clip(r, -_EDGE, _EDGE)), np.tanh),
}
SLOPES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1.0,
    "log": abs,
    "logit": lambda p: p * (1 - p),
    "correlation": lambda r: 1 - r**2,
}
"""Of a quantity against its value on each scale."""


class Interval(NamedTuple):
    """The fit's own estimate of a quantity, and the ends of its confidence interval."""

    estimate: float
    low: float
    high: float


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must lie between 0 and 1, as 0.9 does for 90%.")


def wald_interval(
    estimate: float, se: float, subjects: float, level: float, scale: Scale, spread: bool
) -> tuple[float, float]:
    """Student's interval on ``scale``, from a standard error in the estimate's own units."""
    from scipy.special import stdtrit

    student = stdtrit(subjects - 1, (1 + level) / 2)
    if scale.endswith("at zero"):
        power = 2 if scale == "sd at zero" else 1
        high = estimate**power + student * (se**power - estimate**power)
        return 0.0, float(high ** (1 / power))
    (forward, back), reach = SCALES[scale], student * se
    with np.errstate(all="ignore"):
        half = reach / np.float64(SLOPES[scale](estimate))
        low, high = back(forward(estimate) - half), back(forward(estimate) + half)
    if spread:  # near 0 its logarithm says nothing, but its square is still known to be small
        high = min(high, np.sqrt(estimate * (estimate + 4 * reach)))
    if scale == "logit" and half > 2:  # nor does a logit near 0 or 1, where Wilson's interval holds
        weight = reach * half  # the squared quantile, over the trials that would give this error
        middle, width = estimate + weight / 2, np.hypot(reach, weight / 2)
        low, high = (middle - width) / (1 + weight), (middle + width) / (1 + weight)
    return float(low), float(high)


def interval_of(
    estimate: float,
    replicates: Sequence[float],
    subjects: int,
    level: float,
    scale: Scale,
    debias: bool = False,
) -> Interval:
    """Student's interval on ``scale``, which stays honest when there are few replicates.

    Percentiles would need hundreds of them, and double the bias of a spread in place of undoing it.
    """
    from scipy.special import stdtrit

    if scale not in SCALES:
        raise ValueError(f"scale={scale!r} is not one of {list(SCALES)}.")
    forward, back = SCALES[scale]
    with np.errstate(all="ignore"):
        values = forward(np.array([estimate, *replicates], dtype=float))
    if not np.isfinite(values).all():
        return Interval(float(estimate), np.nan, np.nan)
    centre, others, count = values[0], values[1:], len(replicates)
    variance = others.var(ddof=1) * subjects / (subjects - 1)
    if debias:
        centre, variance = 2 * centre - others.mean(), variance * (1 + 1 / count)
    freedom = 1 / (1 / (count - 1) + 1 / (subjects - 1))
    half = stdtrit(freedom, (1 + level) / 2) * np.sqrt(variance)
    with np.errstate(over="ignore"):
        return Interval(float(estimate), float(back(centre - half)), float(back(centre + half)))
