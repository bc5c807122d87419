"""The plots by which a fit is judged: predictive checks, residuals and covariates."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...model.columns import columns
from ..arguments import choose
from ..checks.predictive import PredictiveCheck
from ..posteriors import Individuals
from ..selection import Selection
from .axes import decades, label, logarithmic, panels, stretch_early_times

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_POINTS = 6000
_GREY = "0.55"


def plot_predictive_check(
    check: PredictiveCheck,
    *,
    channel: str | None = None,
    ax: Any = None,
    shares: bool = False,
) -> Any:
    """The data's percentiles as lines, which should stay in the simulated ones' bands.

    Returns the axes; with strata an array of them, one for each, as ``ax`` then is. A binary,
    ordinal or event channel shows its shares, and ``shares=True`` those beyond a limit.
    """
    if not isinstance(check, PredictiveCheck):
        raise TypeError(f"Expected predictive_check(fit, data), but got {type(check).__name__}.")
    known = list(dict.fromkeys([*check.table["channel"], *check.shares["channel"]]))
    name = known[choose(known, channel, "channel")[0]]
    shares = shares or name not in set(check.table["channel"])
    table = check.shares if shares else check.table
    strata = table[table["channel"] == name].groupby("stratum")
    if not len(strata):
        raise ValueError(f"Channel {name!r} has no limit, so there is no share to plot.")
    above = ax is None
    size = {1: (6.5, 3.8), 2: (4.6, 3.4), 4: (4.6, 3.2)}.get(len(strata), (3.4, 3.0))
    axes, ordered = panels(ax, len(strata), size, 3), sorted(strata, key=lambda x: _natural(x[0]))
    for ax, (stratum, rows) in zip(axes, ordered, strict=True):
        points = check.points.query("channel == @name and stratum == @stratum")
        if shares:
            _shares(ax, rows)
        else:
            _percentiles(ax, rows, points)
            logarithmic(ax, points["value"])
        if check.after_dose:
            stretch_early_times(ax, points["time"])
        ylabel = f"{name}, prediction-corrected" if check.corrected else name
        label(ax, ylabel=f"{name}: share" if shares else ylabel, title=stratum * (len(axes) > 1))
        label(ax, xlabel="time after dose" if check.after_dose else "time")
    style: Any = {"fontsize": "small", "frameon": False}
    if above:
        handles = axes[0].get_legend_handles_labels()[0]
        style["ncols"] = 5 if len(axes) > 1 else 3
        axes[0].figure.legend(handles=handles, loc="outside upper center", **style)
    else:
        axes[0].legend(**style)
    return axes[0] if len(axes) == 1 else axes


def _natural(text: str) -> list[Any]:
    """So that dose 20 comes before dose 100."""
    return [float(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+\.?\d*)", text))]


def _percentiles(ax: "Axes", table: "DataFrame", points: "DataFrame") -> None:
    points = points.sample(min(len(points), _POINTS), random_state=0)
    ax.scatter(points["time"], points["value"], s=7, c="0.6", linewidths=0, label="measurements")
    groups = table.groupby("percentile")
    outer = " and ".join(f"{level:g}%" for level in groups.groups if level != 50)
    for order, (level, rows) in enumerate(groups):
        colour, style, text = ("C1", ".-", "median") if level == 50 else ("C0", ".--", outer)
        _band(ax, rows, colour, style, text if order < 2 else None)


def _shares(ax: "Axes", table: "DataFrame") -> None:
    for order, (category, rows) in enumerate(table.groupby("category")):
        _band(ax, rows, f"C{order}", "-" if category == "no event" else ".-", category)
    ax.set_ylim(-0.03, 1.03)


def _band(ax: "Axes", table: "DataFrame", colour: str, style: str, text: str | None) -> None:
    for order, (_, rows) in enumerate(table.groupby("period")):
        names = [f"{x} {text}" if text and not order else "" for x in ("simulated", "observed")]
        draw = ax.fill_between if len(rows) > 1 else ax.vlines
        band = rows["time"], rows["low"], rows["high"]
        draw(*band, color=colour, alpha=0.25, linewidth=8 * (len(rows) == 1), label=names[0])
        ax.plot(rows["time"], rows["observed"], style, color=colour, label=names[1])


def plot_residuals(
    table: "DataFrame", *, channel: str | None = None, axes: Any = None
) -> np.ndarray:
    """Nine standard panels from the table of `residuals`. Censored values are hollow."""
    from scipy.special import ndtri

    known = list(table["channel"].unique())
    name = known[choose(known, channel, "channel")[0]]
    rows, axes = table[table["channel"] == name], panels(axes, 9, (3.3, 2.7), 3)
    pairs = [("pred", "dv"), ("ipred", "dv"), ("ipred", "iwres")]
    pairs += [("time", "cwres"), ("pred", "cwres")]
    pairs += [("tad", "cwres") if "tad" in rows else ("time", "iwres")]
    pairs += [("time", "npde"), ("pred", "npde")]
    for ax, (x, y) in zip(axes, pairs, strict=False):
        shown = rows.dropna(subset=[x, y])
        _trend(ax, shown[x].to_numpy(), shown[y].to_numpy(), shown["censored"].to_numpy())
        if y == "dv" and len(shown):
            equal = np.quantile(shown[[x, y]], np.linspace(0, 1, 99))
            ax.plot(equal, equal, color="black", linewidth=0.8)
        else:
            ax.axhline(0, color="black", linewidth=0.8)
        logarithmic(ax, rows["dv"], "x" * ("pred" in x and len(shown) > 0) + "y" * (y == "dv"))
        if x == "tad":
            stretch_early_times(ax, shown[x])
        xlabel = {"time": "time", "tad": "time after dose"}.get(x, x.upper())
        label(ax, xlabel=xlabel, ylabel=name if y == "dv" else y.upper())
    scores = np.sort(rows["npde"].dropna())
    axes[8].plot(ndtri((np.arange(len(scores)) + 0.5) / len(scores)), scores, ".", color=_GREY)
    axes[8].axline((0, 0), slope=1, color="black", linewidth=0.8)
    spread = f"mean {rows['npde'].mean():.2f}, SD {rows['npde'].std():.2f}"
    label(axes[8], xlabel="Normal quantile", ylabel="NPDE", title=spread)
    if rows["iwres"].notna().any():
        label(axes[2], title=f"noise shrinkage {1 - rows['iwres'].std():.0%}")
    return axes


def plot_data(table: "DataFrame") -> np.ndarray:
    """Of the table of `residuals`: each channel, and again on a log axis if it spans decades."""
    from matplotlib.collections import LineCollection

    channels = table.groupby("channel", sort=False)
    shown = [(k, x, log) for k, x in channels for log in range(1 + bool(decades(x["dv"])))]
    axes = panels(None, len(shown), (6.0, 3.4) if len(shown) == 1 else (4.6, 3.2), 2)
    for ax, (name, rows, log) in zip(axes, shown, strict=True):
        points = rows[["time", "dv"]].to_numpy()
        ends = (rows["id"] != rows["id"].shift()) | (rows["time"].diff() < 0)
        if "occasion" in rows:
            ends |= rows["occasion"] != rows["occasion"].shift()
        lines = np.split(points, np.flatnonzero(ends)[1:])
        faint = float(np.clip(20 / len(lines), 0.05, 0.5))
        ax.add_collection(LineCollection(lines, color="C0", linewidth=0.6, alpha=faint))
        ax.plot(*points[:: 1 + len(points) // _POINTS].T, ".", ms=3, color="C0", alpha=0.6)
        logarithmic(ax, rows["dv"], "y" * log)
        label(ax, xlabel="time", ylabel=name)
    return axes


def _trend(ax: "Axes", x: np.ndarray, y: np.ndarray, hollow: np.ndarray | bool = False) -> None:
    """The points, and a line through the means of groups of them."""
    some = np.linspace(0, len(x) - 1, min(len(x), _POINTS)).astype(int)
    faces = np.where(np.broadcast_to(hollow, x.shape)[some], "none", _GREY)
    ax.scatter(x[some], y[some], s=9, facecolors=faces, edgecolors=_GREY, linewidths=0.5)
    if len(x) >= 20:
        edges = np.quantile(x, np.linspace(0, 1, min(len(x) // 10, 8) + 1)[1:-1])
        member = x if len(np.unique(x)) <= 8 else np.digitize(x, edges)
        groups = [member == group for group in np.unique(member)]
        ax.plot([x[g].mean() for g in groups], [y[g].mean() for g in groups], color="C3")


def plot_covariates(
    individuals: Individuals,
    covariates: Sequence[str] | None = None,
    *,
    axes: Any = None,
    random: bool = False,
) -> np.ndarray:
    """Each subject's values against its covariates, as ``(sites, covariates)`` axes.

    Shrinkage, which is given for each site, hides a trend: `select_covariates` is not misled by it.
    With ``random``, a value is its random effect: its distance from the typical one at the
    subject's covariates, on the log scale if it is positive.
    """
    data = individuals.study.data
    if data is None or not data.covariates:
        raise ValueError("The data have no covariates. Name them in read_table(covariates=...).")
    names = [[*data.covariates][i] for i in choose([*data.covariates], covariates, "covariates")]
    roles = individuals.fit.learned.roles
    sites = columns({k: x for k, x in individuals.draws.items() if roles.get(k) == "population"}, 2)
    across = 4 if len(names) == 1 or (len(names) == 2 and len(sites) % 2 == 0) else len(names)
    axes = panels(axes, len(sites) * len(names), (2.5, 1.9), across)
    axes = axes.reshape(len(sites), -1)
    count = max(64, 2**15 // len(data))
    drawn = individuals.fit.sample(count * len(data), covariates=data, seed=0) if random else {}
    typical = columns(drawn)
    conditional = any(x.encoding.width for x in individuals.fit.learned.populations)
    for row, (site, draws) in zip(axes, sites.items(), strict=True):
        medians = np.median(draws, 0)
        if site in typical:
            middle = np.median(typical[site].reshape(count, -1), 0 if conditional else None)
            medians = np.log(medians / middle) if typical[site].min() > 0 else medians - middle
        for ax, name in zip(row, names, strict=True):
            values = data.covariates[name].cpu().numpy()
            _trend(ax, values, medians)
            if random:
                ax.axhline(0, color="black", linewidth=0.8)
            if name in data.levels:
                texts = list(map(str, data.levels[name]))
                ax.set_xticks(range(len(texts)), texts, parse_math=False, usetex=False)
                ax.set_xlim(-0.5, len(texts) - 0.5)
            label(ax, xlabel=name)
        what = f"η of {site}" if random else site
        label(row[0], ylabel=f"{what}\nshrinkage {individuals.shrinkage[site]:.0%}")
    return axes


def plot_effects(selection: Selection, *, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """A forest plot of each effect over its covariate's ``span``. Those selected are filled."""
    from scipy.special import ndtri

    table = selection.table.reset_index(drop=True)
    ax = panels(ax, 1, (6.0, 1.1 + 0.24 * len(table)))[0]
    for y, row in table.iterrows():
        colour, reach = "C3" if row.selected else _GREY, ndtri((1 + level) / 2) * row.se * row.span
        style = {"color": colour, "mfc": colour if row.selected else "white", "fmt": "o"}
        ax.errorbar(row.effect * row.span, y, xerr=reach, **style)
    texts = (
        table["site"]
        + " ~ "
        + table["covariate"]
        + table["category"].map(lambda x: "" if x is None else f"={x}")
    )
    ax.set_yticks(table.index, texts, parse_math=False, usetex=False)
    ax.set_ylim(len(table) - 0.4, -0.6)
    ax.axvline(0, color="black", linewidth=0.8)
    label(ax, xlabel="change of the site (of its log, if positive)\nfrom a low to a high covariate")
    return ax


def plot_ratios(rows: Sequence[tuple[str, float, float, float]]) -> "Axes":
    """A forest plot of labelled ratios, each with the ends of its interval."""
    ax = panels(None, 1, (7.0, 0.9 + 0.24 * len(rows)))[0]
    texts, ratios, low, high = zip(*rows, strict=True)
    ax.axvspan(0.8, 1.25, color="0.92")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.hlines(range(len(rows)), low, high)
    ax.plot(ratios, range(len(rows)), "o", ms=5)
    ax.set_xscale("log")
    ends = np.log2(ax.get_xlim())
    ticks = 2 ** np.arange(np.ceil(ends[0]), ends[1], 1 + np.ptp(ends) // 8).clip(-30, 30)
    ticks = np.union1d(ticks, [0.8, 1.25] if np.ptp(ends) < 4 else [])
    ax.set_xticks(ticks, [f"{x:.3g}" for x in ticks])
    ax.minorticks_off()
    ax.set_yticks(range(len(rows)), texts, parse_math=False, usetex=False)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    label(ax, xlabel="ratio to the typical value")
    return ax
