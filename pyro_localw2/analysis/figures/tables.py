"""The tables of a report: the data, and the estimates with their units."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...data import Trajectories
from ...infer.result import Fit
from ...model.study import Study, join
from ..times import reported_times

if TYPE_CHECKING:
    from pandas import DataFrame

_PREFIXES = {"": 0, "k": 3, "d": -1, "m": -3, "n": -9, "p": -12}
_PREFIXES |= dict.fromkeys(["u", "µ", "μ", "mc"], -6)
_AMOUNT = rf"({'|'.join(_PREFIXES)})(g|mol|IU|U)"
_STATISTICS = {"sd_log": "SD of the log", "sd": "SD", "sd_unexplained": "SD, unexplained"}


def data_tables(
    study: Study, units: Mapping[str, str], of_channels: Mapping[str, str]
) -> list["DataFrame"]:
    import pandas as pd

    rows, data, times = {}, study.data, reported_times(study).to(study.mask.device)
    values = join([site.recorded for site in study.sites])
    for name, column in zip(*study.channels, strict=True):
        seen = study.measured[..., column]
        recorded, per_subject = values[..., column][seen], seen.sum(1)
        censored = sum(int((recorded == x[..., column][seen]).sum()) for x in study.limits or ())
        if seen.any():
            rows[name] = {
                "subjects": int(seen.any(1).sum()),
                "values": len(recorded),
                "for each subject": _span(per_subject[per_subject > 0]),
                "censored": censored,
                "times": _span(times[..., column][seen], units.get("time")),
                "range": _span(recorded, of_channels.get(name)),
            }
    facts = {}
    if data is not None and data.doses is not None:
        given = data.doses.amounts.expand(len(data), -1)
        count = int((1 + data.doses.additional.expand_as(given))[given > 0].sum())
        if len(given := given[given > 0]):
            facts["doses"] = f"{count}, of {_span(given, units.get('dose'))}"
    covariates, levels = ({}, {}) if data is None else (data.covariates, data.levels)
    for name, x in covariates.items():
        labels, counts = (per_subject.tolist() for per_subject in x.unique(return_counts=True))
        labels = [levels[name][code] if name in levels else f"{code:g}" for code in labels]
        facts[name] = (
            ", ".join(f"{level}: {count}" for level, count in zip(labels, counts, strict=True))
            if name in levels or len(labels) <= 2
            else f"median {x.double().quantile(0.5):.4g}, from {_span(x)}"
        )
    tables = [pd.DataFrame.from_dict(rows, orient="index").rename_axis("channel")]
    return tables + [pd.DataFrame({"summary": facts}).rename_axis("design")] * bool(facts)


def _span(values: Any, unit: str | None = None) -> str:
    ends = dict.fromkeys(text_of(float(x)) for x in (values.min(), values.max()))
    return " to ".join(ends) + f" {unit}" * bool(unit)


def dose_groups(data: Trajectories | None) -> np.ndarray | None:
    """By each subject's largest dose: up to six as they are, or else in thirds, if they differ."""
    if data is None or data.doses is None:
        return None
    largest = data.doses.amounts.expand(len(data), -1).amax(1).cpu().numpy()
    doses, counts = np.unique(largest, return_counts=True)
    if len(doses) > 6 or counts.min() < 3:
        low, high = np.quantile(largest, [0.1, 0.9])
        parts = np.clip(len(data) // 10, 1, 3) if high > 1.5 * low else 1
        edges = np.quantile(largest, np.linspace(0, 1, parts + 1)[1:-1])
        groups = np.searchsorted(edges, largest)
    else:
        groups = np.searchsorted(doses, largest)
    labels = {x: f"dose {_span(largest[groups == x])}" for x in np.unique(groups)}
    return np.array([labels[x] for x in groups]) if len(labels) > 1 else None


def estimates_table(
    fit: Fit, shrinkage: Mapping[str, float], units: Mapping[str, str]
) -> "DataFrame":
    """A model of the library says what each site means, and of what dimension it is."""
    table, meanings = fit.modellers_table(), getattr(fit.model, "meanings", {})
    if not fit.estimated:
        return table
    descriptions, unit, shrinkages, factors = [], [], [], []
    for site, kind in table.index:
        meaning, dimension = meanings.get(site, ("", ""))
        central = kind in ("median", "value")
        descriptions.append(meaning if central else "between subjects" * (kind in _STATISTICS))
        text, factor = (units[site], 1.0) if site in units else unit_of(dimension, units)
        unit.append(text if central or kind == "sd" else "")
        factors.append(factor if central else 1.0)
        alone = kind == "median" and not any((site, x) in table.index for x in _STATISTICS)
        shrinkages.append(shrinkage.get(site, np.nan) if kind in _STATISTICS or alone else np.nan)
    scaled = ["estimate", "se", "2.5%", "97.5%"]
    table[scaled] = table[scaled].mul(factors, axis=0)
    table.insert(1, "unit", unit)
    table.loc[table.index.get_level_values(1) == "correlation", "rse %"] = np.nan
    table["shrinkage %"] = (100 * np.array(shrinkages)).round()
    table["meaning"] = descriptions
    table = table.rename(index=_STATISTICS, level=1)
    table = table.drop(columns=[x for x in ("unit", "meaning") if not table[x].any()])
    order = {site: i for i, site in enumerate(meanings)}
    return table.iloc[np.argsort([order.get(x, len(order)) for x, _ in table.index], kind="stable")]


def unit_of(dimension: str, units: Mapping[str, str]) -> tuple[str, float]:
    """With the factor that takes an estimate into it. Where the table has no unit, in words."""
    known = {"time": "time", "dose": "dose", "value": "conc.", "response": "response"} | {**units}
    dose = re.fullmatch(_AMOUNT, known["dose"])
    value = re.fullmatch(rf"{_AMOUNT}/({'|'.join(_PREFIXES)})[lL]", known["value"])
    volume = f"{known['dose']}/({known['value']})".replace("(conc.)", "conc.")
    power = 0
    if dose and value and dose[2] == value[2]:
        power = _PREFIXES[dose[1]] - _PREFIXES[value[1]] + _PREFIXES[value[3]]
        volume = "L"
    known |= {"volume": volume, "flow": f"{volume}/{known['time']}"}
    factor = 10.0**power if dimension in ("volume", "flow") else 1.0
    return "/".join(known.get(part, part) for part in dimension.split("/")), factor


def text_of(cell: Any) -> str:
    import pandas as pd

    if isinstance(cell, bool | np.bool_):
        return "yes" * bool(cell)
    if pd.isna(cell):
        return ""
    if isinstance(cell, float):
        return f"{cell:.0f}" if 1e4 <= abs(cell) < 1e7 else f"{cell:.4g}"
    return str(cell)


def cells(table: "DataFrame") -> list[list[str]]:
    """The header, and then the rows."""
    flat = table.reset_index()
    for name in {"log_likelihood", "bic"} & {*flat.columns}:
        flat[name] = flat[name].map("{:.1f}".format, na_action="ignore")
    header = [{"bic": "BIC", "log_likelihood": "log L"}.get(x, x) for x in flat.columns]
    return [header, *([text_of(x) for x in row] for row in flat.itertuples(index=False))]
