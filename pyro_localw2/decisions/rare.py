"""The probability of a rare failure, and how much it owes to the population's tail."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pyro.distributions import MultivariateStudentT
from torch import Tensor

from ..analysis.arguments import check_count
from ..analysis.refitting import seeds
from ..analysis.running import running
from ..analysis.scenarios import Cohort
from ..infer.result import Fit
from ..likelihood.applicability import OutOfReach
from ..model.subjects import Data
from ..population.gaussians import root_of
from .designs import continued
from .subjects import UNSOLVED, Subject

if TYPE_CHECKING:
    from .layers import Draws

_REPEATS, _POPULATIONS, _REWEIGHED = 8, 100, 4000
_FINE, _ROUGH, _USELESS = 0.01, 0.1, 0.5
_LEAST_BUDGET = 3000
"""The points that the layers from one mode need."""


@dataclass(frozen=True)
class RareProbability:
    """What `rare_probability` returns.

    Attributes:
        estimate: The probability under the fitted population.
        error: Its Monte Carlo SD.
        solves: How many subjects were solved for it.
        tail: The 5% and 95% points of the probability, over the populations of the fitted shape
            that a study of this size cannot tell from the fitted one.
        heavy_tail: The probability under the heaviest Student's t that such a study would miss.
    """

    estimate: float
    error: float
    solves: int
    tail: tuple[float, float]
    heavy_tail: float

    def __repr__(self) -> str:
        return (
            f"RareProbability({self.estimate:.3g} ± {self.error:.1g} from {self.solves:,} solves; "
            f"{self.tail[0]:.1e} to {self.tail[1]:.1e} over plausible populations, and "
            f"{self.heavy_tail:.1e} with a heavier tail)"
        )


def rare_probability(
    fit: Fit,
    design: Any,
    margin: Callable[[Cohort], Tensor],
    *,
    given: Data | None = None,
    solves: int = 150_000,
    seed: int | None = 0,
) -> RareProbability:
    """The probability that ``margin(cohort) < 0``, by deep tensor-train importance sampling.

    The last step counts the exact event, so a poor approximation costs precision. But a region of
    failure to which the margin leads from no mode of the parameters is missed.

    Args:
        fit: A fit that has its model.
        design: As for `simulate`, and the probability is the mean over its subjects; or, with
            ``given``, as for `forecast`.
        margin: From a `Cohort` to one number for each subject, which falls steadily towards
            failure. A subject that cannot be solved counts as failed.
        given: One subject's data, for the probability that this subject fails.
        solves: The most subjects to solve.
        seed: Makes the result repeatable.
    """
    from .layers import Draws, Sampler, pooled_draws, proposals  # imports scipy.stats

    check_count("solves", solves, 20_000)
    with running(fit, design if given is None else given, seed, design=given is None) as fitted:
        ahead, past = fitted, None
        if given is not None:
            if len(fitted.bound) != 1:
                raise ValueError(
                    f"given has {len(fitted.bound)} subjects. Pass one, as in data[3]."
                )
            ahead, past = fitted.under(continued(fitted.bound.subjects, design)), fitted
        try:
            subject = Subject(ahead, past, margin)
        except OutOfReach as cause:
            raise ValueError(f"This model's failures cannot be searched for: {cause}.") from None
        cost = 1 if past is None else 2  # its past is solved too
        budget, random = solves // cost, np.random.default_rng(seeds(None, 1))
        starts = subject.starts()
        count = min(len(starts), budget // _LEAST_BUDGET)
        samplers = [
            Sampler(subject, x.centre, x.root, budget // count, random) for x in starts[:count]
        ]
        # Given a subject's data, the weights lack a constant: the density of those data.
        everyone, log_total, total_error = None, 0.0, 0.0
        if past is not None:
            students = [x.student(x.centre, x.root) for x in samplers]
            parts = [pooled_draws(students, budget // count // 32) for _ in range(_REPEATS // 2)]
            log_total = (everyone := Draws.joined(parts)).log_mass()
            total_error = _mean_and_error([math.exp(x.log_mass() - log_total) for x in parts])[1]
            for sampler, student in zip(samplers, students, strict=True):
                sampler.used += student.used
        samplers = proposals(samplers)

        def left() -> int:
            return (budget - subject.solved) // len(samplers)

        batch = max(min(left() // _REPEATS, budget // 32 // len(samplers)), 16)
        runs, estimates, estimate, error = list[Draws](), [], 0.0, math.inf
        while len(runs) < _REPEATS or (error > _FINE * estimate and batch <= left()):
            runs.append(run := pooled_draws(samplers, batch))
            estimates.append(math.exp(run.log_mass(run.margin < 0) - log_total))
            estimate, error = _mean_and_error(estimates)
        draws, error = Draws.joined(runs), math.hypot(error, total_error * estimate)
        if sum(x.share for x in starts[count:]) > _FINE * estimate:
            raise ValueError(
                f"This subject's data have {len(starts) - 1} separate solutions, any of which may "
                f"hold the event. Use solves >= {cost * _LEAST_BUDGET * len(starts):,}."
            )
        _judge(estimate, error, math.exp(draws.log_mass(draws.margin == UNSOLVED) - log_total))
        ratios = _other_populations(subject, fitted.fit, draws, everyone)
    low, high = np.quantile(ratios[1:], [0.05, 0.95]) * estimate
    return RareProbability(
        estimate=min(estimate, 1.0),
        error=error,
        solves=cost * subject.solved,
        tail=(float(low), min(float(high), 1.0)),
        heavy_tail=min(float(ratios[0]) * estimate, 1.0),
    )


def _mean_and_error(repeats: list[float]) -> tuple[float, float]:
    return float(np.mean(repeats)), float(np.std(repeats)) / max(len(repeats) - 1, 1) ** 0.5


def _judge(estimate: float, error: float, unsolved: float) -> None:
    if not error < _USELESS * estimate:
        raise ValueError(
            "The event was never reached often enough for an estimate. Raise solves, or give a "
            "margin that depends smoothly on the subject, and less on noise or jumps."
        )
    if error > _ROUGH * estimate:
        message = f"The Monte Carlo error is {error / estimate:.0%} of the estimate"
        warnings.warn(f"{message}, and may be more. Raise solves.", stacklevel=3)
    if unsolved > 0.01 * estimate:
        warnings.warn(
            f"{unsolved / estimate:.0%} of the probability is of subjects that could not be "
            "solved, or whose margin is NaN. They count as failed.",
            stacklevel=3,
        )


def _other_populations(
    subject: Subject, fit: Fit, draws: "Draws", everyone: "Draws | None"
) -> np.ndarray:
    """The probability over the fitted one: under Student's t, and then under refitted populations.

    Those are as far from the fit as the mean and covariance of a sample would be. Its size is the
    study's, or less if the standard error of a spread says that the subjects are poorly known.
    """
    width = subject.joint.layout.width
    if not width:
        return np.ones(2)
    spreads = [x for x in fit.estimated if x.statistic.startswith("sd") and x.se > 0]
    sizes = [(x.estimate / x.se) ** 2 / 2 for x in spreads]
    size = max(width + 3, int(min([fit.subjects, *([np.median(sizes)] if sizes else [])])))
    samples = torch.randn(_POPULATIONS, min(size, 2000), width, dtype=torch.float64)
    eye, shrink = torch.eye(width).to(samples), (samples.shape[1] / size) ** 0.5
    roots = root_of(eye + shrink * (samples.mT @ samples / samples.shape[1] - eye))
    freedom = 4 + 3 / math.sqrt(24 / size)  # its kurtosis is two standard errors from the Normal's

    def gains(points: np.ndarray, log_weight: np.ndarray) -> Tensor:
        chosen = torch.from_numpy(log_weight).softmax(0).multinomial(_REWEIGHED, True)
        placed, units = subject.place(points[chosen.numpy()])
        prior, placed = subject.at.density(units.numpy()), placed[:, None, :width]
        whole = prior.base.merged()
        white = (placed - whole.mean) @ whole.whitener[:, 0].mT
        moved = (white[:, 0] @ roots.mT + shrink * samples.mean(1, keepdim=True)).transpose(0, 1)
        others = prior.log_prob(whole.mean + moved @ whole.root[:, 0].mT) + roots.logdet()
        student = MultivariateStudentT(freedom, 0 * eye[0], eye * (1 - 2 / freedom) ** 0.5)
        heavy = student.log_prob(white) + whole.whitener[:, 0].logdet()[:, None]
        return (torch.cat([heavy, others], 1) - prior.log_prob(placed)).exp().mean(0)

    failing = draws.margin < 0
    ratios = gains(draws.points[failing], draws.log_weight[failing])
    if everyone is not None:
        ratios = ratios / gains(everyone.points, everyone.log_weight)
    return ratios.numpy()
