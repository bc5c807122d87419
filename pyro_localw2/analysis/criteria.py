"""Compare fits of one data set by their likelihoods."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..infer.estimates import Likelihood
from ..infer.result import Fit
from .arguments import check_fit

if TYPE_CHECKING:
    from pandas import DataFrame


class LikelihoodRatio(NamedTuple):
    """The drop in the objective value, its Monte Carlo SD, its degrees of freedom and p-value."""

    statistic: float
    error: float
    df: int
    p_value: float


def criteria(fits: Mapping[str, Fit] | Sequence[Fit]) -> "DataFrame":
    """A row for each fit: its shape, parameters, log-likelihood, OFV, AIC and BIC."""
    import pandas as pd

    named = dict(fits) if isinstance(fits, Mapping) else dict(enumerate(fits))
    fields = "shape", "parameters", "value", "error", "ofv", "aic", "bic"
    rows = [[getattr(x, field) for field in fields] for x in _likelihoods(named)]
    table = pd.DataFrame(rows, list(named), fields).rename(columns={"value": "log_likelihood"})
    return table.assign(delta_bic=table["bic"] - table["bic"].min())


def likelihood_ratio(reduced: Fit, full: Fit) -> LikelihoodRatio:
    """Test a fit against one of which it is a special case, by the chi-squared distribution.

    A spread that the reduced fit holds at 0 can only grow, so each site that varies only in the
    full fit takes away a degree of freedom half of the time (Self and Liang, 1987).
    """
    from scipy.special import chdtrc

    small, large = _likelihoods({"reduced": reduced, "full": full})
    plain = small.shape.startswith("Gaussian") and large.shape.startswith(("Gaussian", "skewed"))
    freedoms = [{*x.shape.split(", ")[1:]} - {"independent"} for x in (small, large)]
    if small.shape != large.shape and not (plain and freedoms[0] <= freedoms[1]):
        raise ValueError(
            f"The populations are not nested: one is {small.shape!r} and the other "
            f"{large.shape!r}. Fit both with AutoGaussianPopulation, or compare them by criteria."
        )
    if (df := large.parameters - small.parameters) < 1:
        raise ValueError(
            f"The full fit has {large.parameters} parameters and the reduced one "
            f"{small.parameters}. Pass the reduced one first, or compare them by criteria."
        )
    statistic, error = 2 * (large.value - small.value), 2 * math.hypot(small.error, large.error)
    if statistic < -0.2 - 3 * error:
        warnings.warn(
            "The full fit is worse than the reduced one, so they are not nested, or it missed its "
            "maximum.",
            stacklevel=2,
        )
    edges = min(max(_varying(full) - _varying(reduced), 0), df)
    tails = [chdtrc(df - i, statistic) if i < df else 0.0 for i in range(edges + 1)]
    p_value = sum(math.comb(edges, i) * x for i, x in enumerate(tails)) / 2**edges
    return LikelihoodRatio(statistic, error, df, float(p_value) if statistic > 0 else 1.0)


def _varying(fit: Fit) -> int:
    return sum(role == "population" for role in fit.learned.roles.values())


def _likelihoods(fits: Mapping) -> list[Likelihood]:
    likelihoods, digests = list[Likelihood](), set[str]()
    for name, fit in fits.items():
        check_fit(fit)
        if fit.likelihood is None:
            raise ValueError(f"Fit {name!r} has no likelihood, because {fit.unrefined}.")
        digests |= {fit.memory.measurements} - {""}  # a fit of format 2 has none
        if len(digests) > 1 or (likelihoods and not fit.likelihood.comparable(likelihoods[0])):
            raise ValueError(
                f"Fit {name!r} is not of the same measurements as the first, so their likelihoods "
                "cannot be compared. Fit the same subjects and values, on the same scale and "
                "censored alike."
            )
        likelihoods.append(fit.likelihood)
    return likelihoods
