"""One HTML file that says all that a reviewer asks of a fit.

Its contents follow the EMA's guideline on reporting population analyses, CHMP/EWP/185990/06.
"""

import base64
import inspect
import io
import os
import platform
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..._files import atomically
from ...data import Trajectories
from ...data.clocks import own_occasions
from ...infer.notices import listed
from ...infer.result import Fit
from ...model.study import Study
from ...model.subjects import Data
from ..checks.predictive import predictive_check
from ..checks.residuals import residuals
from ..posteriors import Individuals, individuals
from ..running import running, subjects_of
from ..selection import Selection
from . import diagnostics, population
from .axes import decades, label
from .subjects import MOST_PANELS, smooth_curves, subject_panels
from .tables import cells, data_tables, dose_groups, estimates_table, unit_of

_PACKAGES = ("pyro-localw2", "pyro-ppl", "torch", "numpy", "numba")
_MOST_SITES, _MOST_COVARIATES = 8, 4

Block = tuple[str, Any, str]
"""Its kind, which the template knows; its content; and its caption."""


def report(
    fit: Any,
    data: Data,
    path: str | os.PathLike[str],
    *,
    title: str = "Population analysis",
    by: Any = None,
    seed: int = 0,
    units: Mapping[str, str] | None = None,
    left_out: Iterable[str] = (),
    source: str | None = None,
    origin: Mapping[str, str] | None = None,
) -> Path:
    """Write [one self-contained HTML file](library.md#the-report), and return its path.

    Args:
        fit: A `Fit` that has its model; or a `Search` or `Selection`, for its steps as well.
        data: The subjects, or a tuple of the model's arguments.
        path: The file to write. It shows subjects' data.
        title: Its heading.
        by: The strata of the predictive checks, as for `predictive_check`. By default the doses.
        seed: Of its simulations.
        units: Those of ``"time"``, ``"dose"``, ``"value"`` and ``"response"``, from which a library
            model's follow; or those of sites, by name.
        left_out: What was left out of the data, and why: a sentence for each.
        source: The model's text. By default its equations, or else its Python source.
        origin: More rows for the last table, such as the data's file.
    """
    import jinja2

    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The report's folder {path.parent} does not exist. Make it.")
    steps = fit if hasattr(fit, "table") and isinstance(getattr(fit, "fit", None), Fit) else None
    with running(steps.fit if steps else fit, data, seed) as fitted:
        fit, study = fitted.fit, fitted.as_fitted()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        table = residuals(fit, data, seed=seed)
        varying = fit.learned.varying(fit.sample(1, covariates=study.data))
        known = varying and table["ipred"].notna().any()
        people = individuals(fit, data, seed=seed) if known else None
        parts = _Parts(fit, data, study, table, people, list(varying), dict(units or {}), seed)
        sections = {
            "Data": [*parts.the_data(list(left_out))],
            "Model": [*parts.model(source)],
            "Estimates": [*parts.estimates()],
            "The search": [*_search(steps)],
            "The population's shape": [*parts.shape()],
            "Covariates": [*parts.covariates(steps)],
            "Goodness of fit": [*parts.goodness()],
            "Predictive checks": [*parts.checks(by)],
            "Every subject": [*parts.subjects()],
        }
    said = [str(x.message) for x in caught if issubclass(x.category, UserWarning | RuntimeWarning)]
    for message in dict.fromkeys(said):
        warnings.warn(message, stacklevel=2)
    record = {**(origin or {}), "Checksum of the data as read": subjects_of(fit, data).digest()}
    record["Seed of the fit"] = "none was given" if fit.seed is None else str(fit.seed)
    record["Seed of this report's simulations"] = str(seed)
    versions = [f"Python {platform.python_version()}", *(f"{x} {version(x)}" for x in _PACKAGES)]
    record["Versions"] = ", ".join(versions)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("report.html").render(
        title=title,
        fit=fit,
        summary=repr(inspect.unwrap(fit.model)) * hasattr(fit.model, "equations"),
        notices=list(dict.fromkeys([*fit.notices, *said])),
        sections={name: blocks for name, blocks in sections.items() if blocks},
        record=record,
    )
    atomically(path, lambda file: file.write(page.encode()))
    return path


def _search(steps: Any) -> Iterator[Block]:
    if steps is not None and not isinstance(steps, Selection):
        caption = (
            "Each row changes its parent in one way, and is kept if that lowers the BIC. A trial "
            "is stopped early once it cannot win, so its BIC is then an upper bound. Trials "
            "always allow for a rare wrong value, so the last fit's BIC may differ from theirs. "
            "The standard errors above do not allow for this search."
        )
        yield "table", cells(steps.table.drop(columns=["model", "chosen"])), caption


def _strata(data: Trajectories | None) -> Any:
    """The dose groups, or else a few occasions."""
    groups = dose_groups(data)
    occasions = None if data is None else own_occasions(data)
    few = occasions is not None and 1 < len(np.unique(occasions)) <= 6
    return "occasion" if groups is None and few else groups


@dataclass(frozen=True)
class _Parts:
    """Each method gives the blocks of a section."""

    fit: Fit
    data: Data
    study: Study
    table: Any
    people: Individuals | None
    sites: list[str]
    units: dict[str, str]
    seed: int

    @property
    def channels(self) -> list[str]:
        return list(self.table.dropna(subset="npde")["channel"].unique())

    @property
    def channel_units(self) -> dict[str, str]:
        order = getattr(getattr(self.fit.model, "facts", None), "channels", self.channels)
        units = (self.units.get(x, "") for x in ("value", "response"))
        return dict(zip(order, units, strict=False))

    def figure(self, axes: Any, caption: str) -> Block:
        """With units on the axes of times and of measurements."""
        import matplotlib.pyplot as plt

        units = dict.fromkeys(("time", "time after dose"), self.units.get("time", ""))
        units |= {name: x for name, x in self.channel_units.items() if x not in name}
        figure, buffer = np.ravel(axes)[0].figure, io.BytesIO()
        for ax in figure.axes:
            texts = {"xlabel": ax.get_xlabel(), "ylabel": ax.get_ylabel()}
            label(ax, **{k: f"{x} ({units[x]})" for k, x in texts.items() if units.get(x)})
        figure.savefig(buffer, format="png", dpi=110)
        plt.close(figure)
        image = base64.b64encode(buffer.getvalue()).decode()
        return "figure", (image, figure.get_figwidth()), caption

    def the_data(self, left_out: list[str]) -> Iterator[Block]:
        for table in data_tables(self.study, self.units, self.channel_units):
            yield "table", cells(table), ""
        empty = (~self.study.measured.any(2).any(1)).nonzero()[:, 0].tolist()
        if empty:
            names = listed(map(self.study.subject, empty))
            left_out = [*left_out, f"Subject(s) {names} have no measurement, and add nothing."]
        every = "Every value that was read is in the likelihood, and no outlier was removed."
        yield "list", [*left_out, every], "What was left out, and why"
        if self.channels:
            axes = diagnostics.plot_data(self.table[self.table["channel"].isin(self.channels)])
            yield self.figure(axes, "The measurements, with a line for each subject")

    def model(self, source: str | None) -> Iterator[Block]:
        model = self.fit.model
        if source is None and hasattr(model, "equations"):
            caption = (
                "A state is an amount, and starts at 0. η is a subject's random effect, κ an "
                "occasion's, and ε is standard Normal. x_pop and β[x] are the estimates of x."
            )
            yield "code", "\n".join(model.equations), caption
        else:
            with suppress(OSError, TypeError):  # a model that was typed in has no source
                yield "code", source or inspect.getsource(model), ""
        if self.fit.known.stated:
            yield "text", "The values are those that were stated. Nothing was estimated.", ""
        elif self.fit.likelihood is None:
            yield "text", "The estimates minimise a local Wasserstein distance to the data.", ""
        else:
            method = (
                "The estimates maximise the marginal likelihood, which is integrated over each "
                "subject by adaptive quadrature or importance sampling. A censored value counts by "
                "its probability. A standard error is the larger of the information's and the "
                "sandwich's. The BIC counts subjects."
            )
            if self.fit.known.priors:
                method += " The priors count too."
            if share := self.fit.learned.broad:
                method += f" A share of {share:.2g} of the noise is broad, for outlying values."
            yield "text", method, ""

    def estimates(self) -> Iterator[Block]:
        shrinkage = self.people.shrinkage if self.people else {}
        caption = (
            "rse is the standard error as a share of the estimate. Shrinkage near 100% means that "
            "a subject's data say little of its own value."
        )
        if (litres := unit_of("volume", self.units)[1]) != 1:
            caption += (
                f" The equations and files count a volume in the table's units, of {litres:g} L."
            )
        yield "table", cells(estimates_table(self.fit, shrinkage, self.units)), caption

    def shape(self) -> Iterator[Block]:
        if self.fit.likelihood is not None and self.sites:
            yield "table", cells(self.fit.likelihood.shapes), ""
        if sites := self.sites[:_MOST_SITES]:
            caption = "The fitted population, beside the Gaussian that is nearest to it"
            caption += ". The bars are draws from the subjects' posteriors" * bool(self.people)
            axes = population.plot_shapes(self.fit, sites, self.study.data, self.people)
            yield self.figure(axes, caption)
        independent = self.fit.likelihood and self.fit.likelihood.shape == "Gaussian, independent"
        if 1 < len(sites) <= 4 and not independent:
            axes = population.plot_pairs(self.fit, sites, covariates=self.study.data)
            yield self.figure(axes, "Draws of the fitted population, for each pair of sites")

    def covariates(self, steps: Any) -> Iterator[Block]:
        data = self.study.data
        if isinstance(steps, Selection):
            yield "table", cells(steps.table.set_index(["site", "covariate"])), ""
            yield self.figure(diagnostics.plot_effects(steps), "Effects, with 95% intervals")
        if hasattr(self.fit.model, "ratios") and (rows := self.fit.model.ratios(self.fit, data)):
            caption = (
                "Each site at a covariate's 5th and 95th percentiles, or at a level, over its "
                "typical value, with 95% intervals. Allometry is fixed, and has none. The band is "
                "0.8 to 1.25."
            )
            yield self.figure(diagnostics.plot_ratios(rows), caption)
        names = list(data.covariates) if data is not None and self.people else []
        for start in range(0, len(names), _MOST_COVARIATES):
            assert self.people is not None
            some = names[start : start + _MOST_COVARIATES]
            caption = "Random effects against covariates. A trend is one that the model lacks"
            yield self.figure(diagnostics.plot_covariates(self.people, some, random=True), caption)

    def goodness(self) -> Iterator[Block]:
        for name in self.channels:
            caption = (
                f"{name}, against the typical subject's prediction (PRED) and its own (IPRED), and "
                "its residuals. The red lines join means, and should follow the black ones"
            )
            yield self.figure(diagnostics.plot_residuals(self.table, channel=name), caption)

    def checks(self, by: Any) -> Iterator[Block]:
        data, draw = self.study.data, diagnostics.plot_predictive_check
        options: list[dict[str, Any]] = [{"by": _strata(data) if by is None else by}]
        if data is not None and data.doses is not None:
            options.append({"by": by, "after_dose": True, "corrected": True})
        bins = int(np.clip(len(self.table) // (80 * max(len(self.channels), 1)), 10, 25))
        for option in options:
            check = predictive_check(self.fit, self.data, bins=bins, seed=self.seed, **option)
            for name in check.table["channel"].unique():
                inside = check.points["inside"][check.points["channel"] == name].mean()
                caption = (
                    f"{name}{', corrected for doses and covariates' * check.corrected}. The data's "
                    "percentiles should stay in the 90% bands of 200 simulated studies. "
                    f"{inside:.0%} of the values lie in their own 90% intervals"
                )
                yield self.figure(draw(check, channel=name), caption)
            for name in () if check.corrected else check.shares["channel"].unique():
                shares = f"{name}: the observed shares, which should stay in the simulated bands"
                yield self.figure(draw(check, channel=name, shares=True), shares)

    def subjects(self) -> Iterator[Block]:
        subjects, channels = subjects_of(self.fit, self.data), self.study.channels[0]
        curves = smooth_curves(self.people, subjects) if self.people else None
        most, units = MOST_PANELS // max(len(self.channels), 1), self.channel_units
        for name in self.channels:
            rows = self.table[self.table["channel"] == name]
            y, x = (
                f"{text} ({unit})" if unit and unit not in text else text
                for text, unit in ((name, units.get(name)), ("time", self.units.get("time")))
            )
            caption = f"{y} against {x}" + ", on log axes" * bool(decades(rows["dv"]))
            caption += ". Dots are measurements, and pale ones are censored. The solid line is "
            caption += "IPRED, and the dashed one PRED."
            caption += " Each period has a colour." * ("occasion" in rows)
            caption += f" These are the first {most} subjects." * (rows["id"].nunique() > most)
            panels = subject_panels(rows, subjects.ids, curves, channels.index(name))
            yield "panels", list(islice(panels, most)), caption
