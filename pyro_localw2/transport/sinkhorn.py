"""The debiased Sinkhorn divergence, a smooth stand-in for W2²."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from .neighbourhoods import Neighbourhoods
from .slices import list_problems


@dataclass(frozen=True)
class Sinkhorn:
    """Pass as ``transport=`` to compare clouds by ``OT(x, y) - OT(x, x) / 2 - OT(y, y) / 2``.

    ``OT`` is the least ``<plan, squared distance> + epsilon * KL(plan | uniform)``. The divergence
    is zero for equal clouds and tends to W2² as ``epsilon`` falls. It runs through POT on the CPU
    and is far slower than exact transport.

    Attributes:
        epsilon: the smoothing, in the squared units of the data.
        tolerance: the largest error in a plan's marginals.
        max_iterations: the Newton steps that may refine each plan; running out is an error.
    """

    epsilon: float = 0.1
    tolerance: float = 1e-9
    max_iterations: int = 300

    def __post_init__(self) -> None:
        for name in ("epsilon", "tolerance", "max_iterations"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name}={value} cannot be used. Give a positive, finite number.")


def solve_slices(
    settings: Sinkhorn,
    x: np.ndarray,
    y: np.ndarray,
    neighbourhoods: Neighbourhoods,
    patterns: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For ``(S, N, D)`` clouds, each slice's sum over centres, and its two gradients."""
    slices, subjects, channels = x.shape
    a, b = x.reshape(-1, channels), y.reshape(-1, channels)
    total, da, db = np.zeros(slices), np.zeros_like(a), np.zeros_like(b)
    for problems in list_problems(neighbourhoods, patterns):
        clouds = np.split(problems.points.numpy(), problems.sizes.numpy().cumsum()[:-1])
        for points, centres in zip(clouds, problems.centres.tolist(), strict=True):
            value, dx, dy = _divergence(settings, a[points], b[points])
            total[points[0] // subjects] += centres * value
            da[points] += centres * dx
            db[points] += centres * dy
    return total, da.reshape(x.shape), db.reshape(y.shape)


def _divergence(
    settings: Sinkhorn, x: np.ndarray, y: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    # A shift adds its square to the cost of every plan, so it need not pass through exp.
    shift = x.mean(0) - y.mean(0)
    x, y, pull = x - x.mean(0), y - y.mean(0), 2 * shift / len(x)
    across, plan = _transport(settings, x, y)
    (in_x, x_plan), (in_y, y_plan) = _transport(settings, x, x), _transport(settings, y, y)
    value = shift @ shift + across - (in_x + in_y) / 2
    return value, 2 * (x_plan @ x - plan @ y) + pull, 2 * (y_plan @ y - plan.T @ x) - pull


def _transport(settings: Sinkhorn, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """``OT(x, y)`` and its plan.

    POT's iterations crawl once a plan is close to a permutation, and it returns the last one
    with at most a warning. So Newton's method takes over, and the marginals are checked.
    """
    cost = np.square(x[:, None] - y).sum(2) / settings.epsilon
    dual = _iterate(cost, settings.tolerance)
    for _ in range(settings.max_iterations):
        value, plan = _semi_dual(cost, dual)
        if np.abs(plan.sum(0) - 1 / len(x)).max() <= settings.tolerance:
            return settings.epsilon * value, plan
        dual = _newton_step(cost, dual, value, plan)
    raise RuntimeError(
        f"Sinkhorn with epsilon={settings.epsilon:g} did not converge in {settings.max_iterations} "
        f"steps on squared distances of about {settings.epsilon * cost.mean():.2g}. "
        'Raise epsilon or max_iterations, or use transport="exact".'
    )


def _iterate(cost: np.ndarray, tolerance: float) -> np.ndarray:
    """The columns' dual after some Sinkhorn iterations, for costs in units of epsilon."""
    import ot

    weights = np.full(len(cost), 1 / len(cost))
    solve = partial(ot.sinkhorn, weights, weights, cost, stopThr=tolerance, log=True, warn=False)
    # The plain method is much faster, but its kernel underflows for large costs.
    if cost.max() < 200:
        return np.log(solve(1.0, numItermax=50)[1]["v"])
    smoothing, dual = cost.max(), np.zeros(len(cost))
    with np.errstate(over="ignore"):
        while smoothing > 1:
            smoothing = max(smoothing / 4, 1.0)
            start = np.zeros(len(cost)), dual / smoothing
            log = solve(smoothing, method="sinkhorn_log", numItermax=10, warmstart=start)[1]
            dual = smoothing * log["log_v"]
    return dual


def _semi_dual(cost: np.ndarray, dual: np.ndarray) -> tuple[float, np.ndarray]:
    """The concave dual objective with the rows' dual solved for, and the plan that implies."""
    exponent = dual - cost
    peak = exponent.max(1, keepdims=True)
    kernel = np.exp(exponent - peak)
    mass = kernel.mean(1, keepdims=True)
    return dual.mean() - (peak + np.log(mass)).mean(), kernel / (mass * cost.size)


def _newton_step(cost: np.ndarray, dual: np.ndarray, value: float, plan: np.ndarray) -> np.ndarray:
    marginal = plan.sum(0)
    slope = 1 / len(plan) - marginal
    damping = 0.01 * np.abs(slope).max() + 1e-14
    step = np.linalg.solve(np.diag(marginal + damping) - len(plan) * plan.T @ plan, slope)
    rounding = 1e-13 * (1 + np.abs(dual).max() + abs(value))
    while _semi_dual(cost, dual + step)[0] < value + 0.1 * slope @ step - rounding:
        step /= 2
    return dual + step
