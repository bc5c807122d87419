"""Fit a table, a control stream or a PEtab problem, and write what a user takes away."""

import csv
import hashlib
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import formats
from .._files import atomically
from ..analysis import report, residuals
from ..analysis.refitting import whole
from ..data import Trajectories
from ..infer import Fit, fit
from ..library import Search, search
from .reading import Reading

FILES = ("estimates.csv", "residuals.csv", "report.html", "study.fit", "model.py", "search.csv")
TRIALS = ".trials"
"""The folder from which an interrupted search resumes."""


def kind_of(path: Path) -> str:
    if path.suffix.lower() in (".yaml", ".yml"):
        return "PEtab problem"
    with path.open("rb") as file:
        begins = re.search(rb"(?im)^(\xef\xbb\xbf)?[ \t]*\$(PRO|INP|DATA)", file.read(2**16))
    return "control stream" if begins or path.suffix.lower() in (".mod", ".ctl") else "table"


def check_folder(folder: Path, path: Path, kind: str, force: bool) -> None:
    """A stream names its own tables, so any file in the folder may be in their way."""
    if any((folder / name).resolve() == path.resolve() for name in FILES):
        raise ValueError(f"The results would overwrite {path} itself. Choose another --out.")
    there = [x.name for x in folder.glob("*") if x.name in FILES or kind == "control stream"]
    if there and not force:
        raise ValueError(
            f"{folder} already holds {', '.join(sorted(there)[:6])}. Choose another --out, or pass "
            "--force to overwrite the results there."
        )


@dataclass(frozen=True)
class Analysis:
    fit: Fit
    data: Trajectories
    searched: Search | None = None
    source: str | None = None
    texts: dict[str, str] = field(default_factory=dict)
    """Further files."""
    left_out: list[str] = field(default_factory=list)


def of_table(reading: Reading, data: Trajectories, folder: Path, **options: Any) -> Analysis:
    searched = search(data, checkpoint=folder / TRIALS, **options)
    seed = options["seed"]
    ending = f'if __name__ == "__main__":\n    print(lw.fit(model, read(), seed={seed}))\n'
    script = "\n\n".join([searched.model.source, reading.source + "\n", ending])
    texts = {"model.py": script, "search.csv": as_csv(searched.table.reset_index())}
    return Analysis(searched.fit, data, searched, texts=texts)


def of_model(path: Path, kind: str, seed: int, progress: bool) -> Analysis:
    stream = kind == "control stream"
    model, data = (formats.read_nonmem if stream else formats.read_petab)(path)
    if getattr(model, "planned", False):
        raise ValueError(
            f"{path.name} is a design, with nothing to fit. In Python, evaluate_design gives the "
            "standard errors to expect of it."
        )
    priors = getattr(model, "priors", False)
    result = whole(fit(model, data, seed=seed, progress=progress, priors=priors))
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    summary = f"The stream: {repr(model).partition('(')[2][:-1]}."
    return Analysis(result, data, None, text, left_out=[summary] if stream else [])


def write(
    analysis: Analysis, path: Path, kind: str, folder: Path, options: dict[str, Any]
) -> list[Path]:
    """The fit first, so that it outlives a fault in what follows. ``options`` are the report's."""
    result, data = analysis.fit, analysis.data

    def keep(name: str, text: str) -> None:
        atomically(folder / name, lambda file: file.write(text.encode()))

    names = [*FILES[:4], *analysis.texts]
    for name in names:  # a fault must not leave another analysis's file beside this one's
        (folder / name).unlink(missing_ok=True)
    result.save(folder / "study.fit")
    for name, text in analysis.texts.items():
        keep(name, text)
    estimates = result.estimates(0.95).reset_index()
    fitted = (estimates["statistic"] != "correlation") | (estimates["estimate"] != 0)
    keep("estimates.csv", as_csv(estimates.assign(fitted=fitted)))
    keep("residuals.csv", as_csv(residuals(result, data, seed=options["seed"])))
    more = formats.write_nonmem(path, result, folder) if kind == "control stream" else []
    with path.open("rb") as file:
        origin = {"File": path.name, "Its SHA-256": hashlib.file_digest(file, "sha256").hexdigest()}
    options = options | {"origin": origin | options["origin"], "source": analysis.source}
    report(analysis.searched or result, data, folder / "report.html", **options)
    shutil.rmtree(folder / TRIALS, ignore_errors=True)
    return [folder / name for name in names] + more


def as_csv(table: Any) -> str:
    """Text is quoted, and what a spreadsheet would run as a formula starts with an apostrophe."""

    def plain(cell: Any) -> Any:
        risky = isinstance(cell, str) and re.match(r"\s*[=+@-]|[\t\r]", cell)
        return f"'{cell}" if risky else cell

    return table.map(plain).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
