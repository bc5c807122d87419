"""Priors around the initial estimates, for a fit's bounds, start and units; and ``$PRIOR``."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from torch.distributions import biject_to, constraints

from ...compiler.expression import ZERO, Expr, apply, as_expr, dot
from ..formulas import expand, leaves, number
from ..priors import Prior, support_of
from .parameters import Parameters, Shared
from .records import Records
from .stream import Record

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


def log_priors(prior: Record, parameters: Parameters, sites: Collection[Expr]) -> dict[Expr, Expr]:
    """The penalty of Gisleskog et al. 2002, each term with the last of the ``sites`` that it reads.

    THETA is Normal. A block Ω with the mode Ψ and d degrees of freedom has the inverse Wishart
    density exp(-d (tr ΨΩ⁻¹ + ln |Ω|) / 2). A parameter that the prior leaves out is flat.
    """
    assert parameters.informed is not None
    means, covariance, modes, degrees = parameters.informed
    thetas = [parameters.known[f"THETA({i + 1})"] for i in range(len(means))]
    used = [i for i, x in enumerate(thetas) if x in sites or x.op == "constant"]
    whitener = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(used, used)]))
    gaps = [thetas[i] - means[i] for i in used]
    terms = [dot(gaps, [*map(as_expr, row.tolist())]) ** 2 for row in whitener]
    roots = [x for x in parameters.roots if x[1] < len(modes[x[0]])]
    if len(degrees) != len(roots) or min(degrees, default=0) < 0:
        raise prior.refusal(
            f"{len(roots)} block(s) have a prior, and each needs its degrees of freedom. "
            f"These are given: {degrees}."
        )
    for (matrix, first, root), degree in zip(roots, degrees, strict=True):
        mode = modes[matrix][first : first + len(root), first : first + len(root)]
        if len(mode) < len(root):
            raise prior.refusal(f"the prior of {matrix} ends inside a block.")
        for i, column in enumerate(np.linalg.cholesky(mode).T.tolist()):
            solved: list[Expr] = []
            for row, entry in zip(root, column, strict=True):
                solved.append((entry - dot(solved, row)) / row[len(solved)])
            terms.append(degree * (dot(solved, solved) + 2 * apply("log", root[i][i])))
    idle = {x: as_expr(value.start) for x, value in parameters.shared.items() if x not in sites}
    logs = dict.fromkeys(sites, ZERO)
    for term in expand(terms, idle):
        if read := leaves([term]):
            logs[max(read, key=[*sites].index)] -= term / 2
    return logs


def freed(
    records: Records, outputs: Sequence[Expr], etas: Sequence[Expr]
) -> dict[Expr, tuple[Expr, Prior]]:
    """For each ETA that only ever moves one THETA, that THETA and the population of the two.

    They are then read as ``THETA * EXP(ETA)`` or as ``THETA + ETA``, however the code puts it.
    """
    parameters, pairs = records.parameters, dict[Expr, tuple[Expr, Prior]]()
    for eta in etas:
        moved, still = (records.evaluate(outputs, {eta: x}) for x in (0.3, 0.0))
        sd = float(records.evaluate([parameters.etas[eta].sd])[0, 0])
        for theta in (x for x in parameters.thetas if x not in {x for x, _ in pairs.values()}):
            start = parameters.shared[theta].start
            ways = {start + 0.3: Prior(start, sd)}
            ways |= {start * math.exp(0.3): Prior(math.log(start), sd, 0.0)} if start > 0 else {}
            for value, prior in ways.items():
                instead = records.evaluate(outputs, {eta: 0.0, theta: value})
                same = [np.allclose(moved, x, 1e-9, 0, equal_nan=True) for x in (instead, still)]
                if same == [True, False]:
                    pairs.setdefault(eta, (theta, prior))
    blocks = {eta: [x for x in parameters.etas[eta].block if x in etas] for eta in pairs}
    return {eta: x for eta, x in pairs.items() if blocks[eta] and {*blocks[eta]} <= {*pairs}}
