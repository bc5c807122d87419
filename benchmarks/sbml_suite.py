"""The SBML Test Suite's cases: ``python -m benchmarks.sbml_suite``."""

import tempfile
import warnings
import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import pyro_localw2 as lw

from .record import DATA, remembered, table, write_section

PARTS = {"core": "cases/core", "beyond": "cases/beyond", "events": "events/core"}


def outcome(path):
    """``"right"``, ``"wrong"`` or ``"refused"``, by the case's own tolerances, and a remark."""
    case = path.name[:5]
    lines = path.with_name(f"{case}-settings.txt").read_text().splitlines()
    settings = {key: x.strip() for key, _, x in (line.partition(":") for line in lines)}
    variables, concentrations = (
        settings[key].replace(",", " ").split() for key in ("variables", "concentration")
    )
    expected = pd.read_csv(path.with_name(f"{case}-results.csv")).to_numpy(float)[:, 1:]
    times = float(settings["start"]) + np.linspace(0, float(settings["duration"]), len(expected))
    try:
        with warnings.catch_warnings(action="ignore"):
            solved = lw.formats.read_sbml(path).solve(times)
        found = np.stack([solved[f"[{x}]" if x in concentrations else x] for x in variables], 1)
    except ValueError as error:
        return "refused", str(error)
    tolerances = float(settings["relative"]), float(settings["absolute"])
    close = np.isclose(found, expected, *tolerances, equal_nan=True).all(0)
    return ("right", "") if close.all() else ("wrong", str(np.array(variables)[~close]))


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cases", "events"):
            with zipfile.ZipFile(DATA / f"sbml_{name}.zip") as archive:
                archive.extractall(Path(folder, name))
        for part, place in PARTS.items():
            counts = Counter()
            for path in sorted(Path(folder, place).glob("*-sbml-*.xml")):
                verdict, _ = remembered("sbml", f"{part} {path.stem}", partial(outcome, path))
                counts[verdict] += 1
            rows.append([f"`{part}`", counts.total(), *map(counts.__getitem__, VERDICTS)])
    write_section("sbml-suite", table(["Cases", "Number", *map(str.title, VERDICTS)], rows))


VERDICTS = ("right", "refused", "wrong")

if __name__ == "__main__":
    main()
