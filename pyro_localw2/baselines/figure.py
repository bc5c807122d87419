"""The picture of a comparison: one row for each method."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..model.columns import columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 4
_BINS = 70
_HEIGHT = 0.85


def draw(
    table: Any, draws: Sequence[Any], true: Any, sites: Sequence[str], chosen_by_user: bool
) -> "Figure":
    """``table`` has a row for each method's ``draws``; ``true`` holds those of the truth."""
    import matplotlib.pyplot as plt

    def chosen(values: Any) -> dict[str, np.ndarray]:
        return columns({name: values[name] for name in sites if name in values})

    populations, truth = [chosen(population) for population in draws], chosen(true)
    names = list(dict.fromkeys(name for population in (*populations, truth) for name in population))
    names = names if chosen_by_user else names[:_MOST_PANELS]
    bars = [name for name in ("behind", "seconds") if name in table]
    widths = [3.0 if len(names) > 1 else 4.5] * len(names) + [1.9] * len(bars) or [3.0]
    # Labels are the user's text, and a $ in one must not start a formula.
    with plt.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure, (axes,) = plt.subplots(
            1,
            len(widths),
            figsize=(sum(widths) + 1.5, 0.7 * len(table) + 1.3),
            width_ratios=widths,
            sharey=True,
            squeeze=False,
            layout="constrained",
        )
        for axis, name in zip(axes, names, strict=False):
            _ridges(
                axis, name, [population.get(name) for population in populations], truth.get(name)
            )
        for axis, name in zip(axes[len(names) :], bars, strict=False):
            _bars(axis, table, name)
        _label_rows(axes, table)
        if truth:
            axes[0].legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderpad=0)
    return figure


def _ridges(axis: Any, name: str, rows: list[np.ndarray | None], truth: np.ndarray | None) -> None:
    """A row shrinks to fit its peak, and the truth in it shrinks alike."""
    present = [x for x in (*rows, truth) if x is not None]
    ranges = np.array([np.quantile(x, [0.002, 0.998]) for x in present])
    # One wild method must not squeeze all the others into a corner.
    low, high = np.median(ranges, 0) if truth is None else ranges[-1]
    margin = 0.5 * (high - low) or np.ptp(ranges) or 1.0
    low, high = max(ranges.min(), low - margin), min(ranges.max(), high + margin)
    edges = np.linspace(low - 0.05 * margin, high + 0.05 * margin, _BINS + 1)

    def shares(values: np.ndarray) -> np.ndarray:
        return np.histogram(values, edges)[0] / len(values)

    typical = np.median([shares(x).max() for x in (present if truth is None else [truth])])
    top = max(1.5 * typical, 1e-9)
    for row, values in enumerate(rows):
        if values is None:
            continue
        peak = max(shares(values).max(), top)
        heights = _HEIGHT * shares(values) / peak
        axis.stairs(heights - row, edges, baseline=-row, fill=True, color=f"C{row}", alpha=0.75)
        if truth is not None:
            label = None if axis.get_legend_handles_labels()[0] else "truth"
            heights = _HEIGHT * shares(truth) / peak
            axis.stairs(heights - row, edges, baseline=-row, color="black", lw=0.9, label=label)
    axis.set_xlabel(name)


def _bars(axis: Any, table: Any, name: str) -> None:
    rows = np.flatnonzero(table[name].notna())
    values = table[name].to_numpy()[rows]
    known = name == "behind" and "behind_se" in table
    errors = 2 * table["behind_se"].to_numpy()[rows] if known else None
    colours = [f"C{row}" for row in rows]
    bars = axis.barh(0.35 - rows, values, 0.4, xerr=errors, color=colours, alpha=0.75)
    texts = [f"{x:.0f}" if x >= 10 else f"{x:.2g}" for x in values]
    if name == "behind" and "verdict" in table:
        pairs = zip(texts, table["verdict"].to_numpy()[rows], strict=True)
        texts = [text if verdict == "behind" else verdict for text, verdict in pairs]
    axis.bar_label(bars, texts, padding=3, fontsize="small")
    axis.margins(x=0.4)
    axis.locator_params(axis="x", nbins=3)
    axis.set_xlabel("held-out score behind\nthe lowest (± 2 SE)" if name == "behind" else "seconds")


def _label_rows(axes: Any, table: Any) -> None:
    first = axes[0]
    first.set_yticks(0.35 - np.arange(len(table)), list(table.index))
    first.set_ylim(0.9 - len(table), 0.95)
    for row, status in enumerate(table["status"]):
        if status != "ok":
            place = first.get_yaxis_transform()
            first.text(0.5, 0.35 - row, status, transform=place, ha="center", color="0.4")
    for axis in axes:
        axis.spines[["top", "right", "left"]].set_visible(False)
        axis.tick_params(left=False)
