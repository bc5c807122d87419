"""One HTML file that says all that a reviewer asks of a fit."""

import base64
import io
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._files import atomically
from ...infer.result import Fit
from ...model.study import Study, join
from ...model.subjects import Data, Subjects
from ..checks.predictive import predictive_check
from ..checks.residuals import residuals
from ..posteriors import individuals
from ..running import running
from ..selection import Selection
from ..times import reported_times
from .diagnostics import plot_covariates, plot_effects, plot_predictive_check, plot_residuals
from .population import plot_individuals, plot_marginals, plot_pairs

_PACKAGES = ("pyro-localw2", "pyro-ppl", "torch", "numpy", "numba")
_MOST_SITES, _MOST_COVARIATES, _SHOWN, _CURVE = 8, 5, 12, 300

Figure = tuple[str, str, Callable[[], Any]]
"""A section, a caption, and what draws it."""


def report(
    fit: Fit | Selection,
    data: Data,
    path: str | os.PathLike[str],
    *,
    title: str = "Population analysis",
    by: Any = None,
    seed: int = 0,
) -> Path:
    """Write one self-contained HTML file, and return its path.

    It has a summary of the data, the estimates, the shapes tried, the residuals, the predictive
    checks, the individuals, every notice, and the versions and seeds. It shows subjects' data.

    Args:
        fit: A fit that has its model; or a `Selection`, for its final fit and its search.
        data: The subjects, or a tuple of the model's arguments.
        path: The file to write.
        title: Its heading.
        by: The strata of the predictive checks, as for `predictive_check`.
        seed: Of its simulations.
    """
    import jinja2

    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The report's folder {path.parent} does not exist. Make it.")
    selection, fit = (fit, fit.fit) if isinstance(fit, Selection) else (None, fit)
    with running(fit, data, seed) as fitted:
        fit, study = fitted.fit, fitted.study(getattr(fitted.fit.loss, "times", None))
    tables = {"Data": _data_tables(study), "Estimates": [fit.modellers_table()]}
    if fit.likelihood is not None:
        tables["Shapes tried"] = [fit.likelihood.shapes]
    figures: list[Figure] = []
    if selection is not None:
        tables["Covariates"] = [selection.table.set_index(["site", "covariate"])]
        figures.append(
            ("Covariates", "Effects, with 95% intervals", partial(plot_effects, selection))
        )
    sections: dict[str, list[tuple[str, str]]] = {name: [] for name in tables}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for section, caption, draw in [*figures, *_figures(fit, data, study, by, seed)]:
            sections.setdefault(section, []).append((caption, _picture(draw())))
    said = [str(x.message) for x in caught if issubclass(x.category, UserWarning | RuntimeWarning)]
    for message in dict.fromkeys(said):
        warnings.warn(message, stacklevel=2)
    versions = {"Python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("report.html").render(
        title=title,
        fit=fit,
        notices=list(dict.fromkeys([*fit.notices, *said])),
        tables={name: [_cells(x) for x in each] for name, each in tables.items()},
        sections=sections,
        versions=versions,
        seed=seed,
    )
    atomically(path, lambda file: file.write(page.encode()))
    return path


def _figures(fit: Fit, data: Data, study: Study, by: Any, seed: int) -> Iterator[Figure]:
    sites = list(fit.learned.varying(fit.sample(1, covariates=study.data)))[:_MOST_SITES]
    if sites:
        plot = plot_pairs if 1 < len(sites) <= 4 else plot_marginals
        yield (
            "Population",
            "The fitted distribution",
            partial(plot, fit, sites, covariates=study.data),
        )
    table, dosed = residuals(fit, data, seed=seed), study.data and study.data.doses
    for name in table.dropna(subset="npde")["channel"].unique():
        yield "Residuals", name, partial(plot_residuals, table, channel=name)
    options = [{}, {"after_dose": True, "corrected": True}] if dosed else [{}]
    for option in options:
        check = predictive_check(fit, data, seed=seed, by=by, **option)
        draw = partial(plot_predictive_check, check)
        for name in check.table["channel"].unique():
            inside = check.points.query("channel == @name")["inside"].mean()
            caption = f"{name}: {inside:.0%} of the values lie in their 90% intervals"
            yield "Predictive checks", caption, partial(draw, channel=name)
        for name in () if option else check.shares["channel"].unique():
            yield "Predictive checks", f"{name}: shares", partial(draw, channel=name, shares=True)
    if not sites or table["ipred"].isna().all():
        return
    people = individuals(fit, data, seed=seed)
    shrinkage = ", ".join(f"{name} {value:.0%}" for name, value in people.shrinkage.items())
    first, design = _first_subjects(Subjects.of(data))
    shown = people if design is None else individuals(fit, first, seed=seed)
    for name in table.dropna(subset="npde")["channel"].unique():
        caption = f"{name} in the first subjects. Shrinkage: {shrinkage}"
        yield "Individuals", caption, partial(plot_individuals, shown, channel=name, design=design)
    names = list(study.data.covariates) if study.data else []
    for start in range(0, len(names), _MOST_COVARIATES):
        draw = partial(plot_covariates, people, names[start : start + _MOST_COVARIATES])
        yield "Individuals", "Each subject's values against its covariates", draw


def _first_subjects(subjects: Subjects) -> tuple[Data, Data | None]:
    """With finer times if they have doses, since lines between few samples would hide those."""
    first = Subjects.among(subjects.take(torch.arange(min(subjects.count, _SHOWN))))
    if (data := first.table) is None or data.doses is None:
        return subjects.args, None
    start, end = data.start[..., None].to(data.times), data.times[..., -1:]
    times = start + (end - start) * torch.linspace(0, 1, _CURVE).to(end)
    design = data.replace(times=times, values=None, lower=None, upper=None)
    return first.args, first.with_table(design).args


def _picture(axes: Any) -> str:
    import matplotlib.pyplot as plt

    figure, buffer = np.ravel(axes)[0].figure, io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    plt.close(figure)
    return base64.b64encode(buffer.getvalue()).decode()


def _data_tables(study: Study) -> list[Any]:
    import pandas as pd

    rows, data, times = {}, study.data, reported_times(study).to(study.mask.device)
    values = join([site.recorded for site in study.sites])
    for name, column in zip(*study.channels, strict=True):
        seen = study.measured[..., column]
        own, when = values[..., column][seen], times[..., column][seen]
        if seen.any():
            rows[name] = {
                "subjects": int(seen.any(1).sum()),
                "values": len(own),
                "censored": sum(
                    int((own == x[..., column][seen]).sum()) for x in study.limits or ()
                ),
                "times": f"{when.min():.4g} to {when.max():.4g}",
                "range": f"{own.min():.4g} to {own.max():.4g}",
            }
    facts = {}
    if data is not None and data.doses is not None:
        given, repeats = (
            x.expand(len(data), -1) for x in (data.doses.amounts, data.doses.additional)
        )
        count = int((1 + repeats)[given > 0].sum())
        if len(given := given[given > 0]):
            facts["doses"] = f"{count}, of {given.min():.4g} to {given.max():.4g}"
    covariates, levels = ({}, {}) if data is None else (data.covariates, data.levels)
    for name, x in covariates.items():
        counts = zip(levels[name], x.bincount(), strict=False) if name in levels else None
        facts[name] = (
            f"median {x.quantile(0.5):.4g}, from {x.min():.4g} to {x.max():.4g}"
            if counts is None
            else ", ".join(f"{level}: {count}" for level, count in counts)
        )
    tables = [pd.DataFrame.from_dict(rows, orient="index").rename_axis("channel")]
    return tables + [pd.DataFrame({"summary": facts}).rename_axis("design")] * bool(facts)


def _cells(table: Any) -> list[list[str]]:
    """The header, and then the rows."""

    def text(cell: Any) -> str:
        if isinstance(cell, bool):
            return "yes" * cell
        if cell is None or cell != cell:
            return ""
        if isinstance(cell, float):
            return f"{cell:.1f}" if 1e3 <= abs(cell) < 1e7 else f"{cell:.4g}"
        return str(cell)

    flat = table.reset_index()
    return [list(flat.columns), *([text(x) for x in row] for row in flat.itertuples(index=False))]
