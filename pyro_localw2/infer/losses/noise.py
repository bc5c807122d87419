"""Under plain ``SVI``, give the noise the size that a likelihood would give it.

Transport weighs each time by its own spread, so it takes a constant noise from the quietest times.
With ``r`` a path less its centre, ``S`` their covariance and ``u = inverse(S) r``, a Gaussian's
score for the noise's variance at a time is the data's mean ``u²`` there, less the simulations'.
That is zero at the truth, whether or not the paths are Gaussian.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Normal

from ..._process import aside
from ...model.run import Simulation
from ...population.moves import Scalar
from ...settings import SETTINGS
from ..notices import Notices
from .matching import Matching

_COORDINATES = range(3, 129)


@dataclass
class Noise:
    scalars: list[Scalar]
    """The shared values that change the variance of the measurements, and not their mean."""
    covariance: Tensor | None = None
    squares: Tensor | None = None
    """The running means of ``u²``, of the data and of the simulations."""

    @staticmethod
    def of(scalars: list[Scalar], simulation: Simulation) -> "Noise":
        run = simulation.runs[0]
        if run.stochastic or not all(isinstance(site.base, Normal) for site in run.sites):
            return Noise([])
        with aside():
            moments = [run.moment(name) for name in ("mean", "variance")]
            mean, variance = (_slopes((x * torch.rand_like(x)).sum(), scalars) for x in moments)
        return Noise([x for x, m, v in zip(scalars, mean, variance, strict=True) if v and not m])

    def slopes(self, simulation: Simulation, measure: Matching) -> list[float]:
        """Each scalar's, in place of transport's. Empty unless every subject has every value."""
        study, scale = measure.study, measure.residuals.scale
        complete = not measure.gaps and study.last is None and study.limits is None
        aligned = measure.regrid is None and study.mask[0].numel() in _COORDINATES
        if not (self.scalars and complete and aligned):
            return []
        with torch.no_grad():
            drawn = measure.residuals(simulation.solved(simulation.values)) * scale
            paths = [(measure.data * scale)[measure.rows], drawn.flatten(0, 1)]
            paths = [x.flatten(1).double() for x in paths]
            # Only earlier simulations set it, or the present ones would seem too smooth.
            earlier, self.covariance = self.covariance, _followed(self.covariance, paths[1].T.cov())
            if earlier is None:
                return []
            precision = torch.linalg.inv(earlier + torch.diag(1e-6 * earlier.diagonal() + 1e-60))
            squares = torch.stack([(x @ precision).var(0) for x in paths])
            self.squares = _followed(self.squares, squares)
        variance = simulation.runs[0].moment("variance").nanmean((0, 1)).flatten()
        data, simulated = squares
        variance = variance.double()
        score = (simulated - data) @ variance / ((simulated + data) @ variance.detach())
        return _slopes(score / 2, self.scalars)

    def name_misfit(self, subjects: int, notices: Notices) -> None:
        if self.squares is None:
            return
        low, high = map(float, (self.squares[0] / self.squares[1]).sqrt().aminmax())
        if math.log(high / max(low, 1e-30)) > max(math.log(3), 9 / subjects**0.5):
            notices.say(
                "noise",
                f"The noise in the data does not vary as the model's does: it is {low:.2g} times "
                f"as large at one time, and {high:.2g} times at another. If it grows with the "
                "level, write that, as in Normal(mean, floor + noise * mean).",
            )


def _followed(running: Tensor | None, now: Tensor) -> Tensor:
    return now if running is None else now.lerp(running, SETTINGS.balance_memory)


def _slopes(value: Tensor, scalars: list[Scalar]) -> list[float]:
    if not (scalars and value.requires_grad):
        return [0.0] * len(scalars)
    leaves = [x.leaf for x in scalars]
    grads = torch.autograd.grad(value, leaves, retain_graph=True, materialize_grads=True)
    pairs = zip(grads, scalars, strict=True)
    return [float(grad.flatten()[x.position].nan_to_num(0, 0, 0)) for grad, x in pairs]
