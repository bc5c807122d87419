"""The likelihood of a fit, and its estimates with their standard errors."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..population.intervals import Scale, wald_interval

if TYPE_CHECKING:
    from pandas import DataFrame, MultiIndex


@dataclass(frozen=True)
class Likelihood:
    """The marginal likelihood of a fit's data, at its estimates.

    Attributes:
        value: The log-likelihood, with every constant.
        error: How far it may be off, by its change when the integral's nodes were last refined.
        route: Whether the model ran as native code or in torch, and why.
    """

    value: float
    error: float
    _measurements: float = field(repr=False)
    _tried: list[dict[str, Any]] = field(repr=False)
    _checksum: str = field(default="", repr=False)
    route: str = field(default="", repr=False)
    subjects: float = field(default=0.0, repr=False)
    """How many independent draws it counts, by their weights: see `Joint.independent`."""

    def comparable(self, other: "Likelihood") -> bool:
        """Whether both are of the same measurements, as any comparison needs."""
        return self._checksum == other._checksum  # noqa: SLF001

    @property
    def ofv(self) -> float:
        """NONMEM's objective value: ``-2 value``, less ``ln 2π`` for each uncensored quantity."""
        return -2 * self.value - self._measurements * math.log(2 * math.pi)

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return 2 * self._chosen["parameters"] - 2 * self.value

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with the subjects as its sample size."""
        return self._chosen["bic"]

    @property
    def parameters(self) -> int:
        """How many were estimated."""
        return self._chosen["parameters"]

    @property
    def shape(self) -> str:
        """The name of the population's shape."""
        return self._chosen["shape"]

    @property
    def shapes(self) -> "DataFrame":
        """Each shape tried, with its ``parameters``, ``log_likelihood``, ``bic``, ``chosen``."""
        import pandas as pd

        return pd.DataFrame(self._tried).set_index("shape")

    @property
    def _chosen(self) -> dict[str, Any]:
        return next(row for row in self._tried if row["chosen"])


class Estimate(NamedTuple):
    site: str
    statistic: str
    estimate: float
    centre: float
    """Of the interval, which for a correlation that the shape lacks is not the estimate."""
    se: float
    scale: Scale
    loadings: list[float] | None = None
    """Its error along independent directions, in any unit. With none, it varies by itself."""


def covariance_of(estimates: list[Estimate]) -> "DataFrame":
    import pandas as pd

    width = max(len(x.loadings or ()) for x in estimates)
    loadings = np.array([x.loadings or [0.0] * width for x in estimates])
    loadings /= np.linalg.norm(loadings, axis=1, keepdims=True).clip(1e-300)
    correlation, errors = loadings @ loadings.T, np.array([x.se for x in estimates])
    np.fill_diagonal(correlation, 1.0)
    return pd.DataFrame(correlation * errors * errors[:, None], *[_rows(estimates)] * 2)


def table_of(estimates: list[Estimate], subjects: float, level: float) -> "DataFrame":
    import pandas as pd

    rows = [
        (
            x.estimate,
            *wald_interval(x.centre, x.se, subjects, level, x.scale, x.statistic.startswith("sd")),
            x.se,
        )
        for x in estimates
    ]
    return pd.DataFrame(rows, index=_rows(estimates), columns=["estimate", "low", "high", "se"])


def _rows(estimates: list[Estimate]) -> "MultiIndex":
    import pandas as pd

    return pd.MultiIndex.from_tuples([x[:2] for x in estimates], names=["site", "statistic"])
