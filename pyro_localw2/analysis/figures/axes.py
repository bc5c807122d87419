"""Find or make the axes that a plot draws on, and label them with the user's own text."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = 4


def panels(
    given: Any, count: int, size: tuple[float, float], columns: int = _COLUMNS
) -> np.ndarray:
    """A flat array of ``count`` axes: those given, or those of a new figure."""
    if given is not None:
        axes = np.ravel(given)
        if len(axes) < count:
            raise ValueError(
                f"This plot has {count} panels, but got {len(axes)} axes. Pass as many, or none."
            )
        return axes[:count]
    import matplotlib.pyplot as plt

    rows = -(-count // columns)
    columns = -(-count // rows)
    figure = plt.figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, index + 1) for index in range(count)])


def label(ax: "Axes", **texts: str) -> None:
    """Set ``title``, ``xlabel`` or ``ylabel``. A ``$`` in a name is no mathtext, nor ``_`` TeX."""
    for kind, text in texts.items():
        getattr(ax, f"set_{kind}")(text, parse_math=False, usetex=False)


def decades(values: Any) -> float | None:
    """The smallest positive value, if the values span decades, and so need a log axis."""
    values = np.asarray(values, float)
    positive = values[values > 0]
    if not len(positive) or (values < 0).mean() > 0.1:
        return None
    return float(positive.min()) if positive.max() >= 50 * np.quantile(positive, 0.02) else None


def stretch_early_times(ax: "Axes", times: Any) -> None:
    """Where a few late samples would squeeze the others against the axis, as after a last dose."""
    times = np.asarray(times, float)
    if len(times) and times.min() >= 0 and 0 < np.quantile(times, 0.75) < times.max() / 10:
        step = 10 ** np.floor(np.log10(np.quantile(times, 0.75)) - 0.5)
        ax.set_xscale("symlog", linthresh=step, linscale=0.5)
        ax.set_xlim(-step / 4, 1.2 * times.max())
        ax.xaxis.set_major_formatter("{x:g}")


def logarithmic(ax: "Axes", measured: Any, axes: str = "y") -> None:
    """If the measurements span decades. Below the least it is linear, so that a 0 still shows."""
    if (least := decades(measured)) is None:
        return
    for name in axes:
        low, high = getattr(ax.dataLim, f"interval{name}")
        if low > least / 10:
            getattr(ax, f"set_{name}scale")("log")
        else:
            step = 10 ** np.ceil(np.log10(least))
            getattr(ax, f"set_{name}scale")("symlog", linthresh=step, linscale=0.5)
            getattr(ax, f"set_{name}lim")(max(min(low, 0), -step) - step / 4, 1.5 * high)
        getattr(ax, f"{name}axis").set_major_formatter("{x:g}")
        getattr(ax, f"{name}axis").set_minor_formatter("")
