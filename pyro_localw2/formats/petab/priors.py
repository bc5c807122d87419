"""The priors of a problem's estimated parameters."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to
from torch.distributions.transforms import ExpTransform

from ..formulas import number
from ..priors import Prior, support_of
from .tables import Row, as_number

_OF_THE_SCALE = {"lin": 1.0, "log": 1.0, "log10": math.log(10)}
_ENDS = ("lower", -math.inf), ("upper", math.inf)
_FAMILIES: dict[str, Callable[..., Distribution]] = {
    **{"uniform": dist.Uniform, "normal": dist.Normal, "laplace": dist.Laplace},
    **{"cauchy": dist.Cauchy, "chisquare": dist.Chi2},
    "exponential": lambda scale: dist.Exponential(1 / scale),
    "gamma": lambda shape, scale: dist.Gamma(shape, 1 / scale),
    "rayleigh": lambda scale: dist.Weibull(scale * 2**0.5, number(2)),
}


def _bounds(row: Row) -> tuple[float, float, bool]:
    """And whether the scale is logarithmic. Version 2 has none, so wide positive bounds say so."""
    low, high = row.number("lowerBound", -math.inf), row.number("upperBound", math.inf)
    if (scale := row["parameterScale"]) not in (*_OF_THE_SCALE, "") or not low < high:
        raise row.refusal("the scale must be lin, log or log10, and the bounds in order.")
    log = scale.startswith("log") if scale else 0 < 100 * low <= high
    return max(low, 0.0) if log else low, high, log


def around_nominal(row: Row) -> Prior:
    """Its median is the nominal value. Without one, it spreads over the bounds, on their scale."""
    low, high, log = _bounds(row)
    if row["nominalValue"]:
        centre, width = row.number("nominalValue"), 1.0
        if not low <= centre <= high:
            warnings.warn(
                str(row.refusal("the bounds are widened to the nominal value.")), stacklevel=2
            )
        gap = 1e-9 * (abs(centre) or min(high - low, 1))  # a bound is infinitely far away
        low, high = min(low, centre - gap), max(high, centre + gap)
        width = max(abs(centre), 1) / 2 if (low, high) == (-math.inf, math.inf) else width
    elif not math.isfinite(high - low) or (log and not low):
        raise row.refusal("a parameter needs a nominal value, or bounds on both sides.")
    elif log:
        centre, width = math.sqrt(low * high), max(math.log(high / low) / 4, 1)
    else:
        centre, width = (low + high) / 2, 1.7
    loc = float(biject_to(support_of(low, high)).inv(number(centre)))
    far = abs(loc) / 2 if math.isfinite(high - low) and not log else 0  # it must reach the middle
    return Prior(loc, max(width, far), low, high)


def stated(row: Row) -> Distribution:
    """The table's own prior, within the bounds. By default it is uniform on their scale."""
    (low, high, _), scale = _bounds(row), row["parameterScale"] or "lin"
    kind = row["priorDistribution"] or row["objectivePriorType"] or "parameterScaleUniform"
    text = row["priorParameters"] or row["objectivePriorParameters"]
    values: list[Any] = [as_number(x) for x in text.split(";")] if text else []
    family = kind.removeprefix("parameterScale").removeprefix("log").strip("-").lower()
    on_scale = kind.startswith("parameterScale") and scale != "lin"
    try:
        values = [x * _OF_THE_SCALE[scale] for x in values] if on_scale else values
        if kind == "log-uniform" or (on_scale and not values):
            values = [math.log(x) for x in values or (low, high)]
        prior = _FAMILIES[family](*map(number, values or (low, high)))
    except (KeyError, TypeError, ValueError):
        raise row.refusal(
            f"{kind} with {text!r} is no prior of PEtab's, within these bounds."
        ) from None
    ends = [float(getattr(prior.support, f"{x}_bound", y)) for x, y in _ENDS]
    if on_scale or kind.startswith("log"):
        prior = dist.TransformedDistribution(prior, [ExpTransform()], validate_args=False)
        ends = [math.exp(x) for x in ends]
    return Truncated(prior, max(low, ends[0]), min(high, ends[1]))


class Truncated(dist.TorchDistribution):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, low: float, high: float) -> None:
        self.base, self.bounds = base, (low, high)
        inside = [torch.nextafter(number(x), number(y)) for x, y in ((low, high), (high, low))]
        self.below, above = (base.cdf(x) for x in inside)
        self.mass = above - self.below
        super().__init__(validate_args=False)

    @property
    def support(self) -> Any:
        return support_of(*self.bounds)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value) - self.mass.log()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """By bisection, since torch lacks some of the quantile functions."""
        level = self.below + self.mass * torch.rand(sample_shape, dtype=torch.float64)
        onto, free = biject_to(self.support), torch.zeros_like(level)
        for step in (3.3 / 2**i for i in range(50)):
            free = free + torch.where(self.base.cdf(onto(free.sinh())) < level, step, -step)
        return onto(free.sinh())
