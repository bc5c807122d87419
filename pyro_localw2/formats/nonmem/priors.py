"""Priors around the initial estimates. They give a fit its bounds, its start and its units."""

import math
from collections.abc import Sequence

import numpy as np
from torch.distributions import biject_to, constraints

from ...compiler.expression import Expr
from ..formulas import number
from ..priors import Prior, support_of
from .parameters import Shared
from .records import Records

_WIDEST = 0.7
"""In the logarithm or the logit of a bounded value."""
_EFFECT = 0.5
"""One SD of a prior changes no formula by more than this share."""


def prior_of(leaf: Expr, value: Shared, records: Records, outputs: Sequence[Expr]) -> Prior:
    """A slope that starts at 0.001 may end at 1, so the scale comes from the value's effect."""
    onto = biject_to(support := support_of(value.low, value.high))
    start, scale = value.start, _WIDEST
    if start in (value.low, value.high):  # a bound is infinitely far in unconstrained space
        start += 0.1 * min(value.high - value.low, abs(start)) * (1 if start == value.low else -1)
    loc = onto.inv(number(start))
    if leaf in records.parameters.thetas:
        step = 1e-7 * max(abs(value.start) if support is constraints.real else 1.0, 1e-2)
        before, after = (
            records.evaluate(outputs, {leaf: float(onto(x))}) for x in (loc, loc + step)
        )
        with np.errstate(all="ignore"):
            change, size = (np.nansum(x**2, 1) for x in (after - before, before))
            effect = np.nan_to_num(np.sqrt(change / size) / step, nan=0, posinf=0).max()
        scale = _EFFECT / effect if effect else abs(value.start)
        scale = scale if support is constraints.real else min(scale, _WIDEST)
    return Prior(float(loc), float(scale), value.low, value.high)


def freed(
    records: Records, outputs: Sequence[Expr], etas: Sequence[Expr]
) -> dict[Expr, tuple[Expr, Prior]]:
    """For each ETA that only ever moves one THETA, that THETA and the population of the two.

    They are then read as ``THETA * EXP(ETA)`` or as ``THETA + ETA``, however the code puts it.
    """
    parameters, found = records.parameters, dict[Expr, tuple[Expr, Prior]]()
    for eta in etas:
        moved, still = (records.evaluate(outputs, {eta: x}) for x in (0.3, 0.0))
        sd = float(records.evaluate([parameters.etas[eta].sd])[0, 0])
        for theta in (x for x in parameters.thetas if x not in {x for x, _ in found.values()}):
            start = parameters.shared[theta].start
            ways = {start + 0.3: Prior(start, sd)}
            ways |= {start * math.exp(0.3): Prior(math.log(start), sd, 0.0)} if start > 0 else {}
            for value, prior in ways.items():
                instead = records.evaluate(outputs, {eta: 0.0, theta: value})
                same = [np.allclose(moved, x, 1e-9, 0, equal_nan=True) for x in (instead, still)]
                if same == [True, False]:
                    found.setdefault(eta, (theta, prior))
    blocks = {eta: [x for x in parameters.etas[eta].block if x in etas] for eta in found}
    return {eta: x for eta, x in found.items() if blocks[eta] and {*blocks[eta]} <= {*found}}
