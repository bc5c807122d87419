"""The standard errors of a transport fit."""

from collections.abc import Callable

import numpy as np
import pyro
import torch
from torch import Tensor

from ..._process import seeded
from ...model.run import Values
from ...population.intervals import SCALES, SLOPES
from ...population.learned import Learned, positive_labels
from ..derived import tabulate
from ..estimates import Estimate
from .linearising import Arm, Linearised

_DRAWS, _SAMPLES, _SAMPLE = 8000, 128, 200


@torch.no_grad()
def estimates_of(learned: Learned, linearised: Linearised, arm: Arm) -> list[Estimate]:
    """By the delta method, from the best estimate's error and the fit's distance from it.

    An efficient estimate's error is independent of its difference from any other, so the two add
    in square (Hausman, Econometrica 46 (1978) 1251). That also counts what the optimiser left.
    """
    moves, draws = linearised.moves, learned.typical(arm.data)
    logs = positive_labels(draws)
    values = learned.statistics(draws, logs)
    scales = [learned.scale_of(key) for key in values]
    bound = arm.bound
    if learned.table and bound.divisible and len(bound) > _DRAWS:
        bound = bound.on(torch.arange(_DRAWS))

    def statistics(vector: Tensor) -> np.ndarray:
        with seeded(0), moves.at(vector, arm.data) as (shared, source):
            moved: Values = source(torch.arange(_DRAWS), 1).values
            moved |= tabulate(bound, shared, source, learned.roles, _DRAWS) if learned.table else {}
            shared |= {name: pyro.param(name).clone() for name in learned.params}
        moved |= {name: x[None] for name, x in shared.items()}
        return on_scale({name: moved[name] for name in draws}, _smooth_median)

    def on_scale(sample: Values, median: Callable[[np.ndarray], float]) -> np.ndarray:
        by_key = learned.statistics(sample, logs, median)
        with np.errstate(all="ignore"):
            return np.array([SCALES[x][0](by_key[k]) for k, x in zip(values, scales, strict=True)])

    centre, loadings = statistics(torch.zeros_like(moves.sizes)), []
    for direction in [*linearised.root.T, linearised.step]:
        length = min(1.0, 0.2 / float((direction / moves.sizes).abs().max().clamp(min=1e-30)))
        loadings.append((statistics(length * direction) - centre) / length)
    squares = np.square(loadings).sum(0)
    if any(x.width and x.options.get("hidden") != [] for x in learned.populations):
        # A free shape follows its sample, and is known no better than if that had been seen.
        size = min(linearised.subjects, _SAMPLE)
        many = learned.sample(_SAMPLES * size, arm.data, 0)
        samples = [{k: x[i::_SAMPLES] for k, x in many.items()} for i in range(_SAMPLES)]
        variances = np.var([on_scale(x, np.median) for x in samples], 0)
        squares = np.fmax(squares, variances * size / linearised.subjects)
    errors = np.sqrt(np.where(squares > 1e-20, squares, np.nan))  # a hyperparameter has none
    rows = zip(values.items(), errors, scales, np.nan_to_num(loadings).T.round(12), strict=True)
    return [
        Estimate(*key, float(x), float(x), float(error * SLOPES[scale](x)), scale, along.tolist())
        for (key, x), error, scale, along in rows
    ]


def _smooth_median(draws: np.ndarray) -> float:
    return float(np.sort(draws)[len(draws) * 9 // 20 : len(draws) * 11 // 20 + 1].mean())
