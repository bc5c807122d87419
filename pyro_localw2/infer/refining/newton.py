"""The one optimiser: Newton's steps in a trust region."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy import ndarray as Array

from ...settings import SETTINGS


class Surface(Protocol):
    """A function at one point."""

    @property
    def objective(self) -> tuple[float, Array]: ...

    @property
    def noise(self) -> tuple[float, float]:
        """The gain that the gradient's random error would promise, and the value's error."""

    def information(self) -> Array: ...

    def moved(self, step: Array) -> Self: ...


S = TypeVar("S", bound=Surface)
SMALL, STALLED, HOPELESS, EXHAUSTED = "score small", "no rise", "cannot win", "out of steps"


class Maximum(NamedTuple, Generic[S]):
    surface: S
    information: Array
    """At or near the surface's point. It is `exact` unless secants have updated it."""
    exact: bool
    step: Array
    """Newton's step from there, which has not been taken."""
    gain: float
    """What that promises. Its square root is about the step in standard errors."""
    reason: str


def positive(information: Array) -> Array:
    """With each curvature's size, and a little more, so that a flat direction stays still."""
    scale = np.sqrt(abs(information.diagonal()) + 1e-12)
    values, axes = np.linalg.eigh(information / scale / scale[:, None])
    damping = np.minimum(SETTINGS.nearness, 0.01 * scale**2 + 1e-9)
    return axes * abs(values) @ axes.T * scale * scale[:, None] + np.diag(damping)


def maximise(
    here: S,
    tolerance: float,
    information: Array | None = None,
    *,
    cost: float = 0.0,
    steps: int = SETTINGS.most_steps,
    give_up: Callable[[S, float], bool] = lambda here, gain: False,
    note: Callable[..., Any] = lambda here, **row: None,
) -> Maximum[S]:
    """Until a step promises less than ``tolerance``, or `give_up` of what it does promise.

    While steps gain what they promise, the curvature is updated by their secants (BFGS). Else it
    is computed anew, once the steps since have ``cost`` as much as that does.
    """
    radius, stalls, age = SETTINGS.largest_step, 0, 0 if information is None else 1
    information = here.information() if information is None else information
    for count in range(steps + 1):
        (value, gradient), curvature = here.objective, positive(information)
        values, axes = np.linalg.eigh(curvature)
        values, along = values.clip(1e-15 * values.max(initial=0)), gradient @ axes
        newton, left = axes @ (along / values), float(along @ (along / values)) / 2
        noise, error = here.noise
        ends = (
            left < tolerance + noise,
            stalls > 2 or radius < 1e-4 * (1 + 100 * error),
            give_up(here, left),
            count == steps,
        )
        if any(ends):
            break
        step = axes @ _within(radius, values, along)
        promised, length = step @ (gradient - curvature @ step / 2), float(np.linalg.norm(step))
        trial = here.moved(step)
        rise, change = trial.objective[0] - value, gradient - trial.objective[1]
        # The integral's error changes as the nodes move, which swamps a small rise in its value.
        small = promised < 1 + error and rise > -1 - 2 * error
        ratio = (step @ (gradient - change / 2) if small else rise) / promised
        stalls += (left < 1 + 5 * noise or (small and ratio > 0.05)) and not rise > promised / 10
        note(here, gain=left, step=length, outcome="taken" if ratio > 0.05 else "refused")
        if not ratio > 0.25:
            radius = length / 3
        elif ratio > 0.6:
            radius = max(radius, 2 * length)
        if ratio > 0.05:
            here, age = trial, age + 1
        if age > cost and not 0.7 < ratio < 1.3:
            information, age = here.information(), 0
        elif ratio > 0.05:
            information = _secant(curvature, step, change)
    reason = (SMALL, STALLED, HOPELESS, EXHAUSTED)[ends.index(True)]
    note(here, gain=left, step=0.0, outcome=reason)
    return Maximum(here, information, not age, newton, left, reason)


def _within(radius: float, values: Array, along: Array) -> Array:
    """The best step in the region, by Newton's method on the damping (Moré and Sorensen)."""
    damping = 0.0
    for _ in range(20):
        step = along / (values + damping)
        if (length := np.linalg.norm(step)) < 1.05 * radius:
            break
        damping += length**2 / (step @ (step / (values + damping))) * (length / radius - 1)
    return step


def _secant(curvature: Array, step: Array, change: Array) -> Array:
    """With Powell's damping, which keeps it positive."""
    pushed = curvature @ step
    before, after = step @ pushed, step @ change
    if after < 0.2 * before:
        change = pushed + (change - pushed) * 0.8 * before / (before - after)
    return (
        curvature - np.outer(pushed, pushed) / before + np.outer(change, change) / (step @ change)
    )
