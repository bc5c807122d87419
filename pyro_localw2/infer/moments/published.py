"""The statistics that `Summaries` hold, of simulated arms."""

import torch
from torch import Tensor

from ...data.summaries import Summaries
from ...model.run import Simulation
from ...model.study import Study
from .settings import SIMULATED


class Statistics:
    """The ``S`` numbers that were published, as functions of the arm's simulated stand-ins."""

    def __init__(self, summaries: Summaries, study: Study) -> None:
        self.summaries, self.study, self.columns = summaries, study, study.channels[1]
        if study.last is not None or len(self.columns) != summaries.published.shape[2]:
            raise ValueError(
                f"{summaries} has {summaries.published.shape[2]} channel(s), and the model must "
                "observe each of them, with no rule until=. Summaries do not say who left."
            )
        published = summaries.published.to(study.observed.device).flatten()
        self.given = ~published.isnan()
        self.published = published[self.given]
        self.levels = published.new_tensor([*summaries.quantiles])

    def values(self, simulation: Simulation) -> Tensor:
        """``(K, M, T, D)``, as the data would have been recorded."""
        return simulation.solved(simulation.censored(self.study))[..., self.columns].double()

    def expected(self, values: Tensor) -> Tensor:
        """``(S,)``. Taken in arms of the real size, whose percentiles are biased inwards."""
        arms = values.detach().unflatten(0, (-1, min(len(values), len(self.summaries))))
        parts = [_quantiles(arms.transpose(0, 1), self.levels).mean(1)]
        parts += [] if self.summaries.mean is None else [arms.mean((0, 1))[None]]
        parts += [] if self.summaries.sd is None else [arms.std(1).mean(0)[None]]
        return torch.cat(parts).flatten()[self.given]

    def influence(self, values: Tensor) -> Tensor:
        """``(M, S)``: how each subject moves them. It is smooth, and its gradient is theirs."""
        fixed, levels = values.detach(), self.levels
        mean, sd = fixed.mean(0), fixed.std(0).clamp(min=1e-30)
        reach = (levels.minimum(1 - levels) / 2).clamp(max=0.05)
        low, middle, high = _quantiles(fixed, torch.stack([levels - reach, levels, levels + reach]))
        levels = levels[:, None, None]
        # Counts tie, and then a quantile still moves with its neighbours.
        width = torch.where(high > low, (high - low) / 6, sd / 10)
        below = ((middle - values[:, None]) / width).sigmoid()
        density = ((below * (1 - below)).detach().mean(0) + 0.25 / len(values)) / width
        parts, offset = [(levels - below) / density], (values - mean)[:, None]
        parts += [] if self.summaries.mean is None else [offset]
        parts += [] if self.summaries.sd is None else [offset.square() / (2 * sd)]
        return torch.cat(parts, 1).flatten(1)[:, self.given]

    def whitening(self, covariance: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
        """From the influences' covariance: their SDs, and the inverse root of their correlation."""
        rounding = (SIMULATED.rounding * self.published).square() * min(len(self.summaries), 1000)
        floor = 1e-12 * self.published.square().mean() + 1e-60
        scale = (covariance.diagonal() + rounding + floor).sqrt()
        extra = torch.diag(shrinkage + (rounding + floor) / scale.square())
        variances, axes = torch.linalg.eigh(covariance / scale / scale[:, None] + extra)
        return scale, axes * variances.rsqrt() @ axes.T


def _quantiles(values: Tensor, levels: Tensor) -> Tensor:
    """Along the first axis, by the linear rule that is the default of R and of NumPy."""
    ordered, places = values.sort(0).values, levels * (len(values) - 1)
    shares = places.frac().reshape(*places.shape, *[1] * (values.dim() - 1))
    return ordered[places.long()].lerp(ordered[places.ceil().long()], shares)
