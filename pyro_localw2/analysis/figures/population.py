"""Pictures of a fit. Each draws on the given matplotlib axes, or new ones, and returns them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data.clocks import own_times
from ...infer.result import Fit
from ...model.columns import columns
from ...model.subjects import Data, Subjects
from ...population.learned import Covariates
from ..arguments import check_fit, choose
from ..posteriors import Individuals
from ..times import reported_times
from .axes import label, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS = 1500
_SUBJECTS_SHOWN = 12
_TAIL = 0.002


def plot_marginals(
    fit: Fit,
    sites: Sequence[str] | None = None,
    *,
    covariates: Covariates = None,
    axes: Any = None,
) -> np.ndarray:
    """A histogram of each per-subject site, with its median. Returns an array of axes."""
    draws = _draws(fit, sites, covariates)
    axes = panels(axes, len(draws), (3.0, 2.4))
    for ax, (name, values) in zip(axes, draws.items(), strict=True):
        _histogram(ax, values)
        label(ax, xlabel=name)
    return axes


def plot_pairs(
    fit: Fit,
    sites: Sequence[str] | None = None,
    *,
    covariates: Covariates = None,
    axes: Any = None,
) -> np.ndarray:
    """Draws of each pair of sites, with marginals on the diagonal. Returns ``(P, P)`` axes."""
    draws = _draws(fit, sites, covariates)
    count, names = len(draws), list(draws)
    axes = panels(axes, count**2, (2.2, 2.0), count).reshape(count, count)
    for (row, column), ax in np.ndenumerate(axes):
        x, y = draws[names[column]], draws[names[row]]
        if column > row:
            ax.set_axis_off()
            continue
        if column == row:
            _histogram(ax, x)
        else:
            ax.scatter(x[:_POINTS], y[:_POINTS], s=4, alpha=0.3, linewidths=0)
            ax.set(xlim=_limits(x), ylim=_limits(y))
        label(
            ax, xlabel=names[column] * (row == count - 1), ylabel=names[row] * (column == 0 < row)
        )
    return axes


def plot_shapes(
    fit: Fit, sites: Sequence[str], covariates: Covariates, people: Individuals | None
) -> np.ndarray:
    """Each site's density beside the nearest Gaussian's, which has the same mean and SD."""
    from scipy.ndimage import gaussian_filter1d
    from scipy.stats import norm

    draws = dict([*_draws(fit, sites, covariates).items()][:12])
    posteriors = columns({k: x for k, x in people.draws.items() if k in sites}, 2) if people else {}
    axes = panels(None, len(draws), (2.6, 2.2))
    for ax, (name, values) in zip(axes, draws.items(), strict=True):
        log = values.min() > 0 and _classes(values) is None
        scale: Any = np.log if log else np.asarray
        values = scale(values)
        label(ax, xlabel="log " * bool(log) + name)
        if _classes(values) is not None:
            _histogram(ax, values)
            continue
        if name in posteriors:
            style = {"density": True, "color": "0.85", "label": "subjects"}
            ax.hist(scale(posteriors[name]).ravel(), 30, range=_limits(values), **style)
        density, edges = np.histogram(values, 160, range=_limits(values), density=True)
        grid = (edges[1:] + edges[:-1]) / 2
        ax.plot(grid, gaussian_filter1d(density, 3, mode="nearest"), label="fitted")
        ax.plot(grid, norm.pdf(grid, values.mean(), values.std() or 1), "--", label="Gaussian")
        ax.set_yticks([])
    if handles := max((ax.get_legend_handles_labels()[0] for ax in axes), key=len):
        axes[0].figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    return axes


def plot_individuals(
    individuals: Individuals,
    subjects: Sequence[Any] | None = None,
    *,
    channel: str | None = None,
    design: Data | None = None,
    axes: Any = None,
) -> np.ndarray:
    """Each subject's measurements and its own prediction. Returns an array of axes.

    Args:
        individuals: What `individuals` returned.
        subjects: Their ids. By default the first 12.
        channel: By default the first.
        design: `Trajectories` of the same subjects at finer times, for smooth curves with a 90%
            band. By default the predictions at the study's times are joined.
        axes: One for each subject.
    """
    study, ids = individuals.study, individuals.ids.tolist()
    rows = choose(ids, ids[:_SUBJECTS_SHOWN] if subjects is None else subjects, "subjects")
    index = choose(individuals.channels, channel, "channel")[0]
    column = study.channels[1][index]
    fields = reported_times(study), study.observed, study.measured
    times, observed, seen = (x[..., column].cpu().numpy() for x in fields)
    limits = [x[..., column].cpu().numpy() for x in study.limits or ()]
    censored = np.any([observed == limit for limit in limits], 0) & seen
    grid, curves = times, individuals.predictions[None, ..., index].cpu().numpy()
    if design is not None:
        table = Subjects.of(design).table
        if table is None:
            raise TypeError("design must hold Trajectories, which give the times of the curves.")
        curves = individuals.predict(design)[..., index].cpu().numpy()
        grid = own_times(table).numpy()
    axes = panels(axes, len(rows), (3.0, 2.3))
    for ax, row in zip(axes, rows, strict=True):
        low, middle, high = np.nanquantile(curves[:, row], [0.05, 0.5, 0.95], axis=0)
        run, runs = (np.cumsum(np.diff(x[row], prepend=-np.inf) < 0) for x in (grid, times))
        for period in range(1 + max(run[-1], runs[-1])):  # a colour for each run of the clock
            within, colour = run == period, f"C{period}"
            ax.fill_between(
                grid[row, within], low[within], high[within], color=colour, alpha=0.25, lw=0
            )
            ax.plot(grid[row, within], middle[within], color=colour)
            edge = colour if runs[-1] else "black"
            for flags, face in ((seen & ~censored)[row], edge), (censored[row], "none"):
                points = (x[row, flags & (runs == period)] for x in (times, observed))
                ax.plot(*points, "o", ms=3.5, mec=edge, mfc=face)
        label(ax, title=f"subject {ids[row]}", xlabel="time", ylabel=individuals.channels[index])
    return axes


def plot_losses(fit: Fit, *, ax: "Axes | None" = None) -> "Axes":
    """The loss at each step, and its running mean."""
    check_fit(fit)
    ax, losses = panels(ax, 1, (6.0, 3.5))[0], np.array(fit.losses)
    steps, window = np.arange(1, len(losses) + 1), max(1, len(losses) // 25)
    ax.plot(steps, losses, color="0.7", linewidth=0.7)
    if len(losses):
        ax.plot(*(np.convolve(x, np.ones(window) / window, "valid") for x in (steps, losses)))
        if losses.min() > 0 and losses.max() > 20 * losses.min():
            ax.set_yscale("log")
    label(ax, xlabel="step", ylabel="loss")
    return ax


def _draws(fit: Fit, sites: Sequence[str] | None, covariates: Covariates) -> dict[str, np.ndarray]:
    check_fit(fit)
    values = fit.learned.varying(fit.typical(covariates))
    names = list(values)
    if not names:
        raise ValueError("No site varies between subjects, so there is no population to plot.")
    return columns({names[i]: values[names[i]] for i in choose(names, sites, "sites")})


def _classes(values: np.ndarray) -> np.ndarray | None:
    distinct = np.unique(values)
    return distinct if len(distinct) <= 20 and (distinct % 1 == 0).all() else None


def _limits(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    margin = 0.6 if _classes(values) is not None else 0.08 * ((high - low) or abs(high) or 1)
    return low - margin, high + margin


def _histogram(ax: "Axes", values: np.ndarray) -> None:
    classes, limits = _classes(values), _limits(values)
    if classes is not None:
        ax.bar(classes, [np.mean(values == label) for label in classes], alpha=0.7)
        ax.set_xticks(classes)
    else:
        ax.hist(values, 50, range=limits, density=True, histtype="stepfilled", alpha=0.7)
        ax.axvline(np.median(values), color="black", linewidth=0.8)
        ax.set_yticks([])
        ax.margins(y=0.08)
    ax.set_xlim(limits)
