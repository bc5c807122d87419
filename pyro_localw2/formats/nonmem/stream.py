"""A control stream's records, each with its line, parsed by Pharmpy's grammars.

Only Pharmpy's parsers are used. Its model objects leave out nested IF blocks, and its data filters
go through ``eval``.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lark import UnexpectedInput
from pharmpy.internals.parse.generic import NoSuchRuleException
from pharmpy.model import ModelSyntaxError
from pharmpy.model.external.nonmem.records.factory import create_record, get_canonical_record_name

from ..limits import check_size

_MEGABYTES = 0.2
_READ = {"PROBLEM", "INPUT", "DATA", "SUBROUTINES", "MODEL", "ABBREVIATED"}
_READ |= {"PK", "PRED", "DES", "ERROR", "MIX", "THETA", "OMEGA", "SIGMA", "TABLE"}
OF_THE_PRIOR = ("THETAP", "THETAPV", "OMEGAP", "OMEGAPD", "SIGMAP", "SIGMAPD")
_ADDED = ("DESIGN", "PRIOR", *OF_THE_PRIOR)
"""Those that are read, and that Pharmpy does not know."""
_OF_THE_RUN = ["ESTIMATION", "COVARIANCE", "SIMULATION", "SIZES", "ETAS", "PHIS", "SCATTERPLOT"]
_OF_THE_RUN += ["WARNINGS", "NONPARAMETRIC", "DEFAULT", "FORMAT", "TOL", "CHAIN", "ANNEAL"]
_OF_THE_RUN += ["CONTR", "INDEX", "INDXS", "OMIT", "RCOV", "RCOVI"]
_BEYOND = {
    "MSFI": "it names a binary file of NONMEM's. Write out $THETA, $OMEGA and $SIGMA",
    "LEVEL": "ETAs that several subjects share are not supported",
}
_INCLUDE = re.compile(
    r"""[ \t]*\$?INCLUDE[ \t]+(?:"([^"]+)"|'([^']+)'|([^\s=;]+))[ \t]*(\d*)""", re.I
)


class Record(NamedTuple):
    name: str
    text: str
    """What follows the name."""
    lines: tuple[str, ...]
    """Where each of its lines stands, as in "line 3 of pk.inc"."""

    @property
    def code(self) -> str:
        """In capitals, and without comments."""
        return re.sub(r";.*", "", self.text).upper()

    def refusal(self, problem: str, line: int = 1) -> ValueError:
        """``line`` counts from the record's first."""
        return ValueError(f"${self.name}, {self.lines[min(line, len(self.lines)) - 1]}: {problem}")

    @contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except UnexpectedInput as error:
            line = max(error.line, 1)
            quoted = self.text.split("\n")[:line][-1].strip()[:80]
            problem = f"{quoted!r} is not supported, or is mistyped."
            unclosed = "it ends too soon. Close each IF, DO WHILE and bracket."
            raise self.refusal(problem if quoted else unclosed, line) from None
        except (ModelSyntaxError, NoSuchRuleException) as error:
            raise self.refusal(f"this cannot be read. {error}") from None
        except RecursionError:
            raise self.refusal("this is nested too deeply.") from None

    def options(self) -> list[tuple[str, str]]:
        """Each word, in capitals, and what follows it after "=" or in brackets."""
        options = re.findall(r"([^\s,=()]+)\s*(?:=?\s*(\([^)]*\))|=[ \t]*([^\s,]*))?", self.code)
        return [(key, listed or value) for key, listed, value in options]

    def parsed(self) -> Any:
        """Pharmpy's record. It knows keywords in capitals only, and takes names from comments."""
        text = re.sub(r"^[^;\n]*", lambda code: code[0].upper(), self.text, flags=re.M)
        text = re.sub(r"(\)\s*)X(?=\s*\d)", r"\1x", text)
        if self.name == "INPUT":
            text = text.replace(",", " ")
        if self.name == "DATA":  # a file's name and a filter's value keep their case
            keyword = (
                r"(?<=\s)(ign|acc|nul)[a-z]*(?=\s*[=(])|\.(eqn?|nen?|[lg][te])\.(?=\S*\s*[,)])"
            )
            text = re.sub(keyword, lambda word: word[0].upper(), self.text, flags=re.I)
            text = re.sub(r"\bTRA\w*\s*=?\s*\([^)]*\)", "", text, flags=re.I)  # beyond the grammar
        with self.parsing():
            return create_record(f"${self.name}{text}")


class Stream:
    """``likelihood`` is the F_FLAG that ``$ESTIMATION`` gives to every record."""

    def __init__(self, path: Path) -> None:
        self.path, self.records = path, defaultdict[str, list[Record]](list)
        lines, places = zip(*_spliced(path), strict=True)
        self.text = "\n".join(lines)
        before, *parts = re.split(r"^[ \t]*\$([A-Za-z]*)", self.text, flags=re.M)
        if not parts or re.sub(r";.*", "", before).strip():
            raise ValueError(f"{path.name} is no control stream: it must begin with $PROBLEM.")
        line = before.count("\n")
        for written, body in zip(map(str.upper, parts[::2]), parts[1::2], strict=True):
            known = (*_OF_THE_RUN, *_ADDED, *_BEYOND)
            others = (x for x in known if written[2:] and x.startswith(written))
            name = get_canonical_record_name(f"${written}") or next(others, written)
            record = Record(name, body, places[line : line + body.count("\n") + 1])
            if name not in (*_READ, *_ADDED, *_OF_THE_RUN):
                cause = f": {_BEYOND[name]}" if name in _BEYOND else ""
                raise record.refusal(f"this record is not supported{cause}.")
            self.records[name].append(record)
            line += body.count("\n")
        steering = [name for name in self.records if name in _OF_THE_RUN]
        self.optional("PROBLEM")
        self.likelihood = self._read_estimation()
        self.unread = [f"${x}" for x in steering if x != "ESTIMATION" or not self.likelihood]

    def optional(self, name: str) -> Record | None:
        for record in self.records[name][1:]:
            raise record.refusal("a second such record is not supported.")
        return next(iter(self.records[name]), None)

    def single(self, name: str) -> Record:
        if (record := self.optional(name)) is None:
            raise ValueError(f"{self.path.name} has no ${name} record.")
        return record

    def code(self, *names: str) -> str:
        return "\n".join(record.code for name in names for record in self.records[name])

    def settings(self, name: str) -> dict[str, str]:
        """The options of all such records. Each holds until a later record changes it."""
        return dict(option for record in self.records[name] for option in record.options())

    def _read_estimation(self) -> int:
        steps, likelihood = self.records["ESTIMATION"], 0
        for key, value in (option for record in steps for option in record.options()):
            for flag, word in enumerate(("PREDICTION", "LIKELIHOOD", "-2LOGLIKELIHOOD")):
                if not value and key[2:] and word.startswith(key.replace("-2LL", "-2LOGL")):
                    likelihood = flag
        exact = r"\bINTER|\bMET\w*\s*=\s*(ITS|IMP|SAEM|BAYES|NUTS|DIRECT)"
        since = self.code("ESTIMATION").rpartition("NOINTER")[2]  # an option holds in later steps
        noisy = re.search(r"\b(EPS|ERR) *\(", self.code("PRED", "ERROR"))  # or nothing interacts
        if steps and noisy and not likelihood and not re.search(exact, since):
            problem = (
                "with no INTERACTION, NONMEM's objective is further from the likelihood that fit "
                "maximises, so the estimates may differ."
            )
            warnings.warn(str(steps[-1].refusal(problem)), stacklevel=2)
        return likelihood


def _spliced(path: Path) -> list[tuple[str, str]]:
    """Each line and its place, with the files that INCLUDE names put in.

    They must lie in the stream's project: its folder, or the one above it with a .git or an .Rproj.
    """
    folder, lines, left = path.parent.resolve(), [], _MEGABYTES * 1e6
    above = (
        x for x in (folder, *folder.parents) if (x / ".git").exists() or any(x.glob("*.Rproj"))
    )
    project = next(above, folder)

    def add(file: Path, depth: int) -> None:
        nonlocal left
        check_size(file, _MEGABYTES)
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if (left := left - len(text) - 100) < 0 or depth > 20:
            raise ValueError(
                f"{file.name} includes itself, or takes the stream past {_MEGABYTES} MB."
            )
        for number, line in enumerate(text.split("\n"), 1):
            place = f"line {number} of {file.name}" if depth else f"line {number}"
            if not (include := _INCLUDE.match(line)):
                lines.append((line, place))
                continue
            name = next(filter(None, include.groups())).replace("\\", "/")
            if "nonmem_reserved" in name.lower():  # it only declares NONMEM's own variables
                continue
            if not (other := (folder / name).resolve()).is_relative_to(project):
                raise ValueError(f"INCLUDE, {place}: {name!r} lies outside {project}. Copy it in.")
            if not other.is_file():
                raise ValueError(f"INCLUDE, {place}: there is no file {name!r}.")
            for _ in range(int(include[4][:6] or 1)):
                add(other, depth + 1)

    add(path, 0)
    return lines
