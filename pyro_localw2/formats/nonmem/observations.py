"""From Y to each channel's mean and SD, or to the likelihood that the stream states for it."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import erfc

from ...compiler.derivatives import tangents
from ...compiler.expression import ZERO, Expr, apply, as_expr, dot, in_order, load, reading
from ..formulas import expand, leaves, name_of
from .code import Program
from .records import Records, column, from_data

VALUE = load("value", "DV")
"""The outcome that a likelihood is a function of."""
_MOST_CHANNELS = 50


class Channel(NamedTuple):
    """Normal about ``y``, or else ``y`` is the log-likelihood."""

    y: Expr
    loadings: list[Expr] | None
    """How much of each independent source of noise it has."""
    outcomes: tuple[float, ...] = ()
    """Those that can be simulated, if the likelihood is a distribution over them."""

    @property
    def sd(self) -> Expr:
        return dot(self.loadings or [], self.loadings or []) ** 0.5


class Observations(NamedTuple):
    channels: dict[str, Channel]
    labels: pd.Series
    """Each measured row's channel."""
    limits: pd.Series
    """Of the rows that lie below one."""
    together: Expr
    """Whether the measurements of one time share their EPSs, by L2."""


def read_observations(records: Records, program: Program, y: Expr, flag: Expr) -> Observations:
    """``flag`` is F_FLAG: 1 where Y is a likelihood, and 2 where it is -2 times its logarithm."""
    if not from_data(flag):
        raise program.refusal("F_FLAG", "must follow from the data alone.")
    flags = pd.Series(records.evaluate([flag])[0], records.rows.index)
    records.refuse(records.measured & ~flags.isin([0, 1, 2]), "F_FLAG must be 0, 1 or 2.")
    keys = _keys(records, y)
    groups = keys.groupby(list(keys))
    if groups.ngroups > _MOST_CHANNELS:
        raise program.refusal("Y", f"has over {_MOST_CHANNELS} kinds of observation: {list(keys)}.")
    channels, labels = {}, pd.Series(None, flags.index, object)
    limits = pd.Series(math.nan, flags.index)
    for values, group in groups:
        key = dict(zip(keys, values, strict=True))
        label = ",".join(f"{k}={x:g}" for k, x in key.items() if keys[k].nunique() > 1) or "DV"
        constants = {column(name): as_expr(value) for name, value in key.items()}
        rows = flags.index.isin(group.index)
        if records.kinetic:
            number = records.rows["observed compartment"][group.index[0]]
            constants[column("observed compartment")] = as_expr(number)
        kinds = [rows & (flags == kind).to_numpy() for kind in range(3)]
        plain, *stated = _branches(records, expand([y], constants)[0], kinds)
        if kinds[0].any():
            channels[label], labels[kinds[0]] = _linearised(records, program, plain), label
        for kind, formula in enumerate(stated, 1):
            if not (these := kinds[kind]).any():
                continue
            limit = _limits(records, channels[label], formula, these) if kinds[0].any() else None
            if kind == 1 and limit is not None:
                labels[these], limits[these] = label, limit
                continue
            name = label if these.sum() == rows.sum() else f"{label},F_FLAG={kind}"
            channels[name], labels[these] = _stated(records, formula, kind, these), name
    return Observations(channels, labels, limits, _together(records, channels, labels, limits))


def _keys(records: Records, y: Expr) -> pd.DataFrame:
    """The items that tell channels apart: DVID, CMT, and any that differs at one time."""
    rows = records.rows[records.measured]
    keys = pd.DataFrame({"DVID": records.item("DVID")}, rows.index)
    if records.kinetic:
        keys["CMT"] = records.item("CMT")
    times = [time for leaf, (_, time) in records.earlier.items() if leaf in leaves([y])]
    names = [x for x in map(name_of, leaves([y, *times], "column")) if x not in (*keys, "DV")]
    written = [x for x in names if " " not in x and x not in ("NEWIND", "NDREC")]
    for name in dict.fromkeys(written + names):
        within = [records.moment, *(keys[x] for x in keys if name not in written)]
        if rows[name].groupby(within).nunique().max() > 1 and name != "observed compartment":
            keys[name] = rows[name]
    return keys


def _branches(records: Records, y: Expr, kinds: list[np.ndarray]) -> list[Expr]:
    """Y for the rows of each F_FLAG, without the conditions that tell them apart."""
    modelled = reading([y], (x for x in leaves([y]) if x.value[0] != "column"))
    measured = reading([y], [column("DV")])
    choices = [x.operands[0] for x in in_order([y]) if x.op == "where"]
    choices = [x for x in choices if x not in modelled]
    sides: list[dict[Expr, Expr]] = [{} for _ in kinds]
    for choice, values in zip(choices, records.evaluate(choices), strict=True):
        seen = [set(values[rows]) for rows in kinds]
        parts = any(a and b and a.isdisjoint(b) for a, b in combinations(seen, 2))
        for kind, truths in enumerate(seen):
            if len(truths) == 1 and (parts or (choice in measured and not kind)):
                sides[kind][choice] = as_expr(truths.pop())
    return [expand([y], side)[0] for side in sides]


def _linearised(records: Records, program: Program, y: Expr) -> Channel:
    """To first order in the EPSs, as in every estimation method of NONMEM."""
    noises = leaves([y], "eps")
    slopes = {eps: tangents([y], {eps: as_expr(1)})[0] for eps in noises}
    terms = [
        dot([slopes.get(eps, ZERO) for eps, _ in source], [factor for _, factor in source])
        for source in records.parameters.noises
    ]
    mean, *loadings = expand([y, *terms], dict.fromkeys(noises, ZERO))
    if all(x is ZERO for x in loadings):
        raise program.refusal("Y", "has no EPS with a variance, for some observations.")
    return Channel(mean, loadings)


def _limits(records: Records, channel: Channel, y: Expr, below: np.ndarray) -> np.ndarray | None:
    """If this is method M3: ``Y = PHI((limit - mean) / sd)``, as for the other rows."""
    tails = [x.operands[0] for x in in_order([y]) if x.op == "erfc"]
    if len(tails) != 1:
        return None
    limit = channel.y - math.sqrt(2) * tails[0] * channel.sd
    one, other = (records.evaluate([limit, y, *tails], trial=trial)[:, below] for trial in (0, 1))
    if not np.allclose(one[0], other[0], 1e-8, 1e-11):
        return None
    for tail in (-2.0, 0.3, 4.0):  # a floor under Y that only guards its logarithm may stay out
        probability = records.evaluate(expand([y], {tails[0]: as_expr(tail)}))[0][below]
        if not np.allclose(probability, erfc(tail) / 2, 1e-9, 1e-11):
            return None
    # A measurement that is exactly at the limit is not below it.
    return np.array([float(f"{x:.9g}") for x in one[0]]) - 1e-8 * np.abs(one[0]) - 1e-11


def _stated(records: Records, y: Expr, kind: int, rows: np.ndarray) -> Channel:
    """It can be simulated if its sum over the grades, or over all counts, holds still."""
    given = {column("DV"): VALUE} | dict.fromkeys(leaves([y], "eps"), ZERO)
    (log,) = expand([apply("log", y) if kind == 1 else -0.5 * y], given)
    seen = np.unique(records.rows["DV"][rows])
    whole = VALUE in leaves([log]) and (seen % 1 == 0).all() and 0 <= seen[0] <= seen[-1] < 1000
    grades = [seen, np.arange(seen[-1] + 1), np.arange(5 * seen[-1] + 50)] if whole else []
    for outcomes in (x for x in grades if len(x) > 1):
        terms = [records.evaluate([log], {VALUE: x}, k)[0][rows] for k in (0, 1) for x in outcomes]
        with np.errstate(all="ignore"):
            sums = np.nan_to_num(np.exp(terms)).reshape(2, len(outcomes), -1).sum(1)
        slack = 0.02 if outcomes is grades[-1] else 1e-9  # counts may use Stirling's formula
        if sums.min() > 1 - slack and sums.max() < (1 + slack) * sums.min():
            return Channel(log, None, tuple(outcomes.tolist()))
    return Channel(log, None)


def _together(
    records: Records, channels: dict[str, Channel], labels: pd.Series, limits: pd.Series
) -> Expr:
    if "L2" not in records.rows:
        return ZERO
    normal = labels.isin([name for name, x in channels.items() if x.loadings])
    group = ((records.rows["L2"].diff() != 0) | (records.subject.diff() != 0)).cumsum()
    members = normal.groupby(group).transform("sum").where(normal, 0)
    at_once = normal.groupby(records.moment).transform("sum")
    moments = records.moment.where(normal).groupby(group).transform("nunique")
    repeated = pd.DataFrame({"moment": records.moment, "channel": labels}).duplicated()
    records.refuse(
        (members > 1) & ((moments > 1) | (members != at_once) | repeated | limits.notna()),
        "rows that share an L2 must be all of one time's measurements, above any limit, and differ "
        "in CMT, DVID or an item that Y reads.",
    )
    shared = (members > 1).groupby(records.moment).transform("any")
    records.rows["L2 is shared"] = shared.astype(float)
    return column("L2 is shared") if shared.any() else ZERO
