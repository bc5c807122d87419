"""What a fit's subjects say of the next change, with no further solve.

With each posterior taken as Normal, of mean ``m`` and covariance ``V`` in a population of
covariance ``Ω``, a shift of the subject's typical values has the score ``Ω⁻¹ m`` and the
information ``Ω⁻¹ - Ω⁻¹ V Ω⁻¹``. These only propose: a fit decides.
"""

import numpy as np

from ..data import Trajectories
from .models import PRIOR_SD
from .structures import Effect
from .trials import Outcome


def worth_of_spreads(outcome: Outcome) -> dict[str, float]:
    """About what the OFV would rise by, if each site were the same for all."""
    left = np.diagonal(outcome.variances, axis1=1, axis2=2) / np.diagonal(outcome.covariance)
    left = left.clip(1e-6, 1)
    return dict(zip(outcome.sites, (1 / left - 1 + np.log(left)).sum(0).tolist(), strict=True))


class Screen:
    """Generalised least squares for covariates' effects, beside those that the fit ``has``."""

    def __init__(
        self, outcome: Outcome, data: Trajectories, has: list[Effect], offered: list[Effect]
    ) -> None:
        self.has = [x for x in has if x.site in outcome.sites]
        self.offered = [x for x in offered if x.site in outcome.sites and x not in has]
        self.effects, width = self.has + self.offered, len(outcome.sites)
        precision = np.linalg.inv(outcome.covariance)
        values, axes = np.linalg.eigh(
            precision - precision @ np.array(outcome.variances) @ precision
        )
        information = axes * values.clip(0)[:, None] @ axes.swapaxes(1, 2)
        sites = [*range(width), *(outcome.sites.index(x.site) for x in self.effects)]
        terms = [np.ones(len(data))] * width + [x.term(data).numpy() for x in self.effects]
        design = np.stack(terms, 1)[outcome.subjects] / PRIOR_SD
        self.score = (design * (np.array(outcome.means) @ precision)[:, sites]).sum(0)
        self.matrix = np.einsum("na,nab,nb->ab", design, information[:, sites][..., sites], design)
        self.place = {x: width + i for i, x in enumerate(self.effects)}
        self.base = list(range(width + len(self.has)))
        self.score[self.base] = 0  # the fit is at their maximum

    def _inverse(self, added: list[Effect]) -> tuple[np.ndarray, np.ndarray]:
        used = self.base + [self.place[x] for x in added]
        matrix = self.matrix[np.ix_(used, used)]
        ridge = np.diag(1e-3 * matrix.diagonal() + 1e-3)  # a collinear term gains nothing
        return np.linalg.inv(matrix + ridge), self.score[used]

    def gain(self, added: list[Effect]) -> float:
        """The fall in the OFV."""
        inverse, score = self._inverse(added)
        return float(score @ inverse @ score)

    def forward(self, cost: float) -> list[Effect]:
        """Those that enter one by one, each with a gain above ``cost``."""
        added: list[Effect] = []
        while left := [x for x in self.offered if x.name not in [y.name for y in self.has + added]]:
            best = max(left, key=lambda x: self.gain([*added, x]))
            if self.gain([*added, best]) - self.gain(added) < cost:
                break
            added.append(best)
        return added

    def worth(self, values: dict[str, float]) -> dict[Effect, float]:
        """Wald's statistic of each effect that the fit has."""
        variances = self._inverse([])[0].diagonal()
        return {x: values[x.name] ** 2 / variances[self.place[x]] for x in self.has}
