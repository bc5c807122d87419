"""The command's arguments, messages and exit codes."""

import ast
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from . import results
from .reading import reading_of

NOT_CONVERGED, INTERRUPTED = 3, 130
_KEYWORD = re.compile(
    r"\b(id|time|value|rename|where|ignore|missing|lower|upper|occasion|decimal|delimiter|encoding"
    r"|sheet|date_format)=(\{.*?\}|\[.*?\]|'.*?'|\".*?\")?"
)


def _pairs(context: Any, option: Any, given: tuple[str, ...]) -> dict[str, list[str]]:
    pairs: dict[str, list[str]] = {}
    for text in given:
        name, _, value = text.rpartition("=")
        if not name:
            raise click.BadParameter(f"{text!r} must be of the form {option.metavar}.")
        pairs.setdefault(name, []).append(value)
    return pairs


def _column(name: str, help: str, multiple: bool = False) -> Any:
    return click.option(name, metavar="COLUMN", multiple=multiple, help=help)


def _pair(name: str, form: str, help: str) -> Any:
    return click.option(name, metavar=form, multiple=True, callback=_pairs, help=help)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pyro-localw2")
def main() -> None:
    """From a study's table to a reviewer's report. See: localw2 fit --help"""


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the results. It is made if need be.",
)
@click.option("--route", type=click.Choice(["oral", "iv"]), help="By default both are tried.")
@click.option("--force", is_flag=True, help="Overwrite earlier results.")
@_pair("--unit", "KIND=UNIT", "For the report: time=h, dose=mg, value=mg/L or response=%.")
@_column("--covariate", "Try only these, or 'none'. By default all that can be.", multiple=True)
@_column("--weight", "For allometry. By default one named like WT or weight.")
@click.option("--concentration", metavar="CHANNEL", help="Of two channels. By default the first.")
@_column("--id", "Of subjects. By default ID or SUBJECT.")
@_column("--time", "Of times. By default TIME.")
@_column("--value", "Of measurements. By default DV.", multiple=True)
@_column("--occasion", "Of occasions. By default OCC, OCCASION or PERIOD.")
@_pair("--rename", "OLD=NEW", "Give a column NONMEM's name, as in Dose=AMT.")
@_pair("--where", "COLUMN=VALUE", "Keep only such rows.")
@_column("--ignore", "Read as if it were absent.", multiple=True)
@click.option("--missing", metavar="CODE", multiple=True, help="Marks a missing value, as -99.")
@click.option("--lower", type=float, help="The lower limit of quantification.")
@click.option("--upper", type=float, help="The upper one.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Where the table leaves it open.")
@click.option("--delimiter", metavar="CHARACTER", help="Between cells. By default it is found.")
@click.option("--encoding", metavar="NAME", help="Of the text, as cp1252. By default UTF-8.")
@click.option("--sheet", metavar="NAME", help="Of a workbook.")
@click.option("--date-format", metavar="FORMAT", help="Of dates, as %d/%m/%Y.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="By default 0.")
@click.option("--jobs", type=click.IntRange(1), help="Processes. By default as many as pay.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
@click.option("--debug", is_flag=True, help="Show an error's traceback.")
def fit(file: Path, out: Path, force: bool, quiet: bool, debug: bool, **options: Any) -> None:
    """Fit a table, a NONMEM control stream or a PEtab problem.

    For a table of doses and concentrations, the model is searched for. An interrupted search
    resumes when the command is given again. An option may be repeated where that makes sense.

    It writes estimates.csv, residuals.csv, report.html and study.fit; for a table also model.py and
    search.csv, and for a stream NONMEM's result files.

    \b
    Exit codes:
      0    done
      1    the input cannot be used, or results are in the way
      2    wrong arguments
      3    written, but the fit did not converge
      130  interrupted
    """
    units = {kind: x[-1] for kind, x in options.pop("unit").items()}
    seed = options.pop("seed")
    given = {key: x for key, x in options.items() if x not in (None, (), {})}
    with _plain_words(debug) as said:
        kind = results.kind_of(file)
        if kind != "table" and (unused := given.keys() - {"jobs"}):
            flag = min(unused).replace("_", "-")
            raise click.UsageError(f"--{flag} is for a table, and {file.name} is a {kind}.")
        if kind == "table" and (odd := units.keys() - {"time", "dose", "value", "response"}):
            raise click.UsageError(f"--unit takes time, dose, value or response, not {min(odd)!r}.")
        results.check_folder(out, file, kind, force)
        if kind == "table":
            analysis, notes = _table(file, out, given, seed, not quiet, said)
        else:
            out.mkdir(parents=True, exist_ok=True)
            analysis = results.of_model(file, kind, seed, not quiet)
            notes = [*analysis.left_out, *(x for x in said if x not in analysis.fit.notices)]
        results.check_folder(out, file, kind, force)  # another run may have finished meanwhile
        origin = {"Command": shlex.join(["localw2", *sys.argv[1:]])}
        report = {"title": f"Population analysis of {file.name}", "seed": seed, "units": units}
        report |= {"left_out": notes, "origin": origin}
        written = results.write(analysis, file, kind, out, report)
    if not quiet:
        table = analysis.fit.modellers_table().to_string(na_rep="", float_format="{:.4g}".format)
        if searched := analysis.searched:  # the estimates hold at its reference covariates
            click.echo("\n  ".join([repr(searched.model), *searched.model.equations]))
        click.echo("\n".join([*analysis.fit.headlines(), table]))
        click.echo(f"Wrote {', '.join(x.name for x in written)} in {out}")
    if not analysis.fit.converged:
        click.echo("Warning: The fit did not converge, so its estimates are not final.", err=True)
        sys.exit(NOT_CONVERGED)


def _table(
    file: Path, out: Path, given: dict[str, Any], seed: int, progress: bool, said: list[str]
) -> tuple[results.Analysis, list[str]]:
    """The analysis, and what was said of the table on the way."""
    route, weight, channel, jobs, wanted = (
        given.pop(x, None) for x in ("route", "weight", "concentration", "jobs", "covariate")
    )
    given = {key: list(x) if isinstance(x, tuple) else x for key, x in given.items()}
    for column, values in given.get("where", {}).items():
        given["where"][column] = list(map(_number, values))
    if "rename" in given:
        given["rename"] = {old: new[-1] for old, new in given["rename"].items()}
    wanted = None if wanted is None else [x for x in wanted if x != "none"]
    reading = reading_of(file, given, wanted, weight)
    data = reading.read()
    left_out = [_as_options(line) for line in reading.left_out]
    notes = [*left_out, *said]
    for line in left_out:
        click.echo(f"Left out: {line}", err=True)
    weight = weight and next(x for x in data.covariates if x.casefold() == weight.casefold())
    if len(data.channels) == 2 and channel is None:
        first, second = data.channels
        warnings.warn(
            f"Channel {first!r} is taken for the concentration, and {second!r} for a response to "
            "it. If that is wrong, pass --concentration, or keep one with --where.",
            stacklevel=1,
        )
    out.mkdir(parents=True, exist_ok=True)
    options = {"route": route, "weight": weight, "channel": channel, "n_jobs": jobs}
    return results.of_table(reading, data, out, **options, seed=seed, progress=progress), notes


def _number(text: str) -> Any:
    """So that 1 also matches a cell of 1.0, while 007 stays a label."""
    return int(text) if re.fullmatch(r"0|-?[1-9]\d*", text) else text


@contextmanager
def _plain_words(debug: bool) -> Iterator[list[str]]:
    """Warnings and errors as sentences. It gives those that have been said."""
    said: list[str] = []

    def show(message: Any, category: type, *_: Any, **__: Any) -> None:
        text = _as_options(str(message))
        if issubclass(category, UserWarning | RuntimeWarning) and text not in said:
            said.append(text)
            click.echo(f"Warning: {text}", err=True)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = show
            yield said
    except KeyboardInterrupt:
        click.echo("\nInterrupted. The same command resumes a search.", err=True)
        sys.exit(INTERRUPTED)
    except Exception as error:
        if debug or isinstance(error, click.ClickException):
            raise
        text = _as_options(str(error))
        if not isinstance(error, ValueError | OSError | ImportError):
            text = (
                f"{type(error).__name__}: {text}. This is a fault of localw2; --debug shows where."
            )
        raise click.ClickException(text) from None


def _as_options(message: str) -> str:
    """The reader's advice is in Python, as ``rename={'Dose': 'AMT'}`` for ``--rename Dose=AMT``."""

    def option(match: re.Match[str]) -> str:
        flag, value = "--" + match[1].replace("_", "-"), None
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(match[2] or "")
        if isinstance(value, dict):
            value = [f"{key}={x}" for key, x in value.items()]
        words = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]
        return " ".join(f"{flag} {shlex.quote(word)}" for word in words) or flag

    return _KEYWORD.sub(option, message).replace(" of read_table", "")
