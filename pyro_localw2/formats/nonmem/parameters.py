"""THETA, OMEGA and SIGMA as sample sites, and each of their elements as a formula of those."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ...compiler.expression import ONE, ZERO, Expr, as_expr, dot, load
from .abbreviations import Abbreviations
from .stream import OF_THE_PRIOR, Record, Stream

_MOST = 200
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[ED][+-]?\d+)?"
_PARTS = re.compile(
    r";.*|(?P<idle>\bNUM\w*\s*=\s*\d+|\b(?:NO)?ABORT\w*)|NAMES\s*\((?P<names>[^)]*)\)"
    r"|(?P<label>\b[A-Z]\w*)\s*=|\b(?:BLO|DIA|SAME|VALUES)\w*\s*\([^)]*\)"
    rf"|\((?P<group>(?:[^();]|;.*\n)*)\)(?:\s*X\s*(?P<times>\d{{1,3}}))?|(?P<number>{_NUMBER})",
    re.I,
)
"""A comment, an option, a label, or values, in a record of initial estimates."""


class Shared(NamedTuple):
    """A value to estimate."""

    start: float
    low: float = -math.inf
    high: float = math.inf


class Eta(NamedTuple):
    """Its distribution, given the earlier ETAs of its block."""

    mean: Expr
    sd: Expr
    block: list[Expr]
    """The ETAs that must keep their shape if this one does. Empty if it is fixed or shared."""
    occasion: int | None
    """Its place among blocks that are the SAME."""


class _Block(NamedTuple):
    record: Record
    names: list[str | None]
    matrix: np.ndarray
    fixed: bool
    copies: int = 1


class Informed(NamedTuple):
    """The values of ``$PRIOR NWPRI``."""

    means: list[float]
    covariance: np.ndarray
    """Of the first THETAs."""
    modes: dict[str, np.ndarray]
    """Of the first rows of OMEGA and SIGMA."""
    degrees: list[float]
    """Of freedom, for each of their blocks."""


_Theta = tuple[str | None, Shared, bool]
"""Its comment, its value, and whether that is fixed."""


def site(name: str) -> Expr:
    return load("site", name)


class Parameters:
    """``known`` gives what code may read: ``THETA(1)``, ``ETA(1)``, ``SIGMA(1,1)`` and so on."""

    def __init__(self, stream: Stream, names: Abbreviations) -> None:
        self.names, self.known = names, dict[str, Expr]()
        self.shared: dict[Expr, Shared] = {}
        self.etas: dict[Expr, Eta] = {}
        self.named: dict[str, Expr] = {}
        """Every THETA and every element of a block, fixed or not."""
        self.noises: list[list[tuple[Expr, Expr]]] = []
        """For each independent source of noise, the EPSs that it enters, with their factors."""
        self.roots: list[tuple[str, int, list[list[Expr]]]] = []
        """For each block, its matrix, the number of rows before it, and its Cholesky factor."""
        self._places: dict[Expr, tuple[list[list[str]], int, int]] = {}
        thetas = _all_thetas(stream.records["THETA"], names, "THETA")
        code = stream.code("PK", "PRED", "ERROR")
        # NM-TRAN takes such data for a single subject's, and its ETAs for the errors.
        single = not (stream.records["SIGMA"] or stream.likelihood or "F_FLAG" in code)
        single &= not (re.search(r"\bEPS *\(", code) or re.search(r"\bETA *\(", stream.code("PK")))
        single &= not (re.search(r"\bETA *\(", code) and re.search(r"\bERR *\(", code))
        omegas = _blocks(stream, "OMEGA", names, ("ETA", "ERR") if single else ("ETA",))
        sigmas = [] if single else _blocks(stream, "SIGMA", names, ("EPS", "ERR"))
        self.informed = _informed(stream, thetas, {"OMEGA": omegas, "SIGMA": sigmas})
        self._comments = Counter(name for name, _, _ in thetas)
        for number, (comment, theta, fixed) in enumerate(thetas, 1):
            name = self._name(f"THETA({number})", comment)
            self.known[f"THETA({number})"] = self.named[name] = self._value(name, theta, fixed)
        self.thetas = list(self.shared)
        self._comments.update(name for block in omegas + sigmas for name in block.names)
        self.sizes = {"THETA": len(thetas)}
        self._add(omegas, "OMEGA", "EPS" if single else "ETA")
        self._add(sigmas, "SIGMA", "EPS")
        if single:
            self.known |= {f"ETA{k[3:]}": x for k, x in self.known.items() if k.startswith("EPS")}

    def sites_at(self, estimates: Mapping[str, float]) -> dict[Expr, float]:
        """The sites that give these values of ``THETA(1)``, ``OMEGA(2,1)`` and so on."""
        values = {x: estimates[k] for k, x in self.known.items() if x in self.thetas}
        for leaf, (places, i, j) in self._places.items():
            matrix = np.array([[estimates[place] for place in row] for row in places])
            sds = np.sqrt(matrix.diagonal()) + 1e-150
            root = np.linalg.cholesky(matrix / sds / sds[:, None] + 1e-5 * np.eye(len(sds)))
            values[leaf] = float(matrix[i, i] if i == j else _partial(root, i, j))
        return values

    def _name(self, reference: str, comment: str | None = None) -> str:
        """Its REPLACE name, a comment that nothing else has, or as in ``OMEGA_2_1``."""
        plain = re.sub(r"\W", "_", reference).rstrip("_")
        for name in (self.names.alias(reference), self._comments[comment] == 1 and comment):
            taken = name in self.named or site(name or "") in self.etas
            reserved = r"Y|subjects|subpopulation|[A-Z]+A(_\d+)+"
            if name and not taken and not re.fullmatch(reserved, name):
                return name
        return plain

    def _value(self, name: str, value: Shared, fixed: bool) -> Expr:
        if not fixed:
            self.shared[site(name)] = value
        return as_expr(value.start) if fixed else site(name)

    def _add(self, blocks: list[_Block], matrix: str, variable: str) -> None:
        first = 1
        for block in blocks:
            size = len(block.matrix)
            root = self._root(block, matrix, variable, first)
            self.roots.append((matrix, first - 1, root))
            for copy in range(block.copies):
                references = [f"{variable}({first + i})" for i in range(size)]
                if variable == "ETA":
                    occasion = copy if block.copies > 1 else None
                    self._add_etas(references, root, block.fixed, occasion)
                else:
                    leaves = [load("eps", x) for x in references]
                    self.known |= zip(references, leaves, strict=True)
                    self.noises += [[*zip(leaves, x, strict=True)] for x in zip(*root, strict=True)]
                for i, j in np.ndindex(size, size):
                    self.known[f"{matrix}({first + i},{first + j})"] = dot(root[i], root[j])
                first += size
        self.sizes[matrix] = first - 1
        for i, j in np.ndindex(first - 1, first - 1):
            self.known.setdefault(f"{matrix}({i + 1},{j + 1})", ZERO)

    def _root(self, block: _Block, matrix: str, variable: str, first: int) -> list[list[Expr]]:
        """The Cholesky factor, from variances and partial correlations: any values are valid."""
        size, comments = len(block.matrix), iter(block.names)
        if not block.matrix.any() and block.fixed:
            return [[ZERO] * size] * size
        block = _positive_definite(block)
        start = np.linalg.cholesky(block.matrix)
        labels, root = [self._name(f"{variable}({first + i})") for i in range(size)], []
        rows = range(first, first + size)
        places = [[f"{matrix}({max(i, j)},{min(i, j)})" for j in rows] for i in rows]
        for i in range(size):
            *others, name = (self._name(place, next(comments)) for place in places[i][: i + 1])
            variance = self._value(name, Shared(float(block.matrix[i, i]), 0.0), block.fixed)
            row, left, elements = list[Expr](), variance**0.5, {variance: (places, i, i)}
            for j in range(i):
                label = f"corr({labels[j]},{labels[i]}{'|' * bool(j)}{','.join(labels[:j])})"
                value = Shared(_partial(start, i, j), -1.0, 1.0)
                # The zeros of a band matrix stay zero.
                partial = self._value(label, value, block.fixed or not start[i, : j + 1].any())
                row, left = [*row, left * partial], left * (ONE - partial * partial) ** 0.5
                elements[partial] = places, i, j
            self._places |= {x: place for x, place in elements.items() if x in self.shared}
            root.append([*row, left] + [ZERO] * (size - i - 1))
            self.named |= {other: dot(root[i], root[j]) for j, other in enumerate(others)}
            self.named[name] = variance
        return root

    def _add_etas(
        self, references: list[str], root: list[list[Expr]], fixed: bool, occasion: int | None
    ) -> None:
        standard, block = list[Expr](), list[Expr]()
        for i, (reference, row) in enumerate(zip(references, root, strict=True)):
            eta = self.known[reference] = ZERO if row[i] is ZERO else site(self._name(reference))
            if eta is not ZERO:
                block += [eta] * (not fixed and occasion is None)
                self.etas[eta] = Eta(mean := dot(standard, row), row[i], block, occasion)
                standard.append((eta - mean) / row[i])


def _partial(root: np.ndarray, i: int, j: int) -> float:
    """The correlation of i and j given the rows before j, from a Cholesky factor."""
    return float(root[i, j] / np.linalg.norm(root[i, j:]))


def _informed(
    stream: Stream, thetas: list[_Theta], blocks: dict[str, list[_Block]]
) -> Informed | None:
    """Take the prior's values off the ends of the model's, where the old form writes them."""
    if (prior := stream.optional("PRIOR")) is None:
        for record in (x for name in OF_THE_PRIOR for x in stream.records[name]):
            raise record.refusal("this needs $PRIOR NWPRI.")
        return None
    options = stream.settings("PRIOR")
    if "NWPRI" not in options or options.get("NPEXP", "1") not in ("0", "1"):
        raise prior.refusal("only NWPRI is supported, with one prior experiment.")

    def count(key: str, surmised: int) -> int:
        if not re.fullmatch(r"\d{1,3}", value := options.get(key, str(surmised))):
            raise prior.refusal(f"{key}={value} is no count.")
        return int(value) or surmised

    def taken(these: list[_Block], key: str, surmised: int) -> list[_Block]:
        """Off the front."""
        ends = np.cumsum([0, *(_rows([x]) for x in these)]).tolist()
        if (rows := count(key, surmised)) not in ends:
            raise prior.refusal(f"{key}={rows} does not end where a block does.")
        return [these.pop(0) for _ in range(ends.index(rows))]

    def matrix(these: list[_Block]) -> np.ndarray:
        matrices = (_positive_definite(x).matrix for x in these for _ in range(x.copies))
        return block_diag(np.zeros((0, 0)), *matrices)

    names = Abbreviations(stream)
    means, *degrees = (
        _all_thetas(stream.records[x], names) for x in ("THETAP", "OMEGAPD", "SIGMAPD")
    )
    spread, omegas, sigmas = (
        _blocks(stream, x, names, ()) for x in ("THETAPV", "OMEGAP", "SIGMAP")
    )
    modelled, size = count("NTHETA", len(thetas)), count("NTHP", len(means))
    values = [x.start for _, x, _ in (*thetas[modelled:], *means, *degrees[0], *degrees[1])]
    del thetas[modelled:]
    rest = {"OMEGA": blocks["OMEGA"] + spread + omegas, "SIGMA": blocks["SIGMA"] + sigmas}
    for name, key in (("OMEGA", "NETA"), ("SIGMA", "NEPS")):
        blocks[name][:] = taken(rest[name], key, _rows(blocks[name]))
    covariance = matrix(taken(rest["OMEGA"], "NTHP", size))
    modes = {
        name: matrix(taken(rest[name], key, _rows(rest[name])))
        for name, key in (("OMEGA", "NETP"), ("SIGMA", "NEPP"))
    }
    surplus = any(len(modes[x]) > _rows(blocks[x]) or rest[x] for x in modes)
    if surplus or size > min(len(thetas), len(values)):
        raise prior.refusal("its values do not match those of the model in number.")
    return Informed(values[:size], covariance, modes, values[size:])


def _rows(blocks: list[_Block]) -> int:
    return sum(len(x.matrix) * x.copies for x in blocks)


def _positive_definite(block: _Block) -> _Block:
    """Like NONMEM, add to the diagonal of a block that only rounding keeps from being so."""
    variances = block.matrix.diagonal()
    if np.isfinite(block.matrix).all() and variances.min() > 0:
        scales = np.sqrt(variances)
        least = np.linalg.eigvalsh(block.matrix / scales / scales[:, None])[0]
        if least > 1e-12:
            return block
        if least > -0.01:
            problem = f"its diagonal is raised by {1e-3 - least:.2%}, to make it positive definite."
            warnings.warn(str(block.record.refusal(problem)), stacklevel=2)
            return block._replace(matrix=block.matrix + np.diag(variances) * (1e-3 - least))
    raise block.record.refusal("the block is not positive definite.")


def _unlabelled(record: Record, names: Abbreviations, before: int, *arrays: str) -> Record:
    """Without the labels of its values, which go to ``names``, and with its repeats written out."""
    _check_counts(record)
    theta, block, count = record.name == "THETA", re.search(r"\bBLO", record.code), 0

    def plain(match: re.Match[str]) -> str:
        nonlocal count
        text, row = match[0], (math.isqrt(8 * count + 1) - 1) // 2 if block else count
        for i, label in enumerate(re.findall(r"\w+", match["names"] or match["label"] or "")):
            names.label(label.upper(), before + row + i + 1, *arrays)
        if match["names"] or match["label"] or match["idle"]:
            return "\n" * text.count("\n") or " "
        if group := match["group"]:
            times, values = int(match["times"] or 1), re.findall(_NUMBER, group, re.I)
            count += times * (1 if theta else len(values))
            if theta and len(values) == 2 and re.search(r",\s*,", group):  # NONMEM would search
                return f"({values[0]},{sum(map(float, values)) / 2},{values[1]})" * times
            return f" {group.replace(',', ' ')} " * times if not theta and len(values) > 1 else text
        count += bool(match["number"])
        return text

    return record._replace(text=_PARTS.sub(plain, re.sub(r"(?i)\bUNINT\b", "", record.text)))


def _check_counts(record: Record) -> None:
    for match in re.finditer(r"(?:\)\s*X|(?:SAME|BLO\w*)\s*\()\s*(\d+)", record.code):
        if len(match[1]) > 6 or int(match[1]) > _MOST:
            raise record.refusal(f"{match[1][:20]} values are more than the limit of {_MOST}.")


def _all_thetas(records: list[Record], names: Abbreviations, *arrays: str) -> list[_Theta]:
    thetas: list[_Theta] = []
    for record in records:
        thetas += _thetas(_unlabelled(record._replace(name="THETA"), names, len(thetas), *arrays))
    return thetas


def _thetas(record: Record) -> Iterator[_Theta]:
    parsed = record.parsed()
    for option in map(str, parsed.root.subtrees("option")):
        raise record.refusal(f"{option.strip()} is not supported.")
    with record.parsing():
        columns = parsed.comment_names, parsed.inits, parsed.bounds, parsed.fixs
    for name, start, (low, high), fixed in zip(*columns, strict=True):
        if not (fixed or low <= start <= high):
            raise record.refusal(f"the initial value {start:g} is not within ({low:g}, {high:g}).")
        yield name, Shared(start, low, high), fixed or low == high


def _blocks(
    stream: Stream, name: str, names: Abbreviations, arrays: tuple[str, ...]
) -> list[_Block]:
    blocks: list[_Block] = []
    if not (records := stream.records[name]) and arrays:  # NONMEM then finds initial estimates
        code = stream.code("PK", "PRED", "ERROR")
        used = re.findall(rf"\b(?:{'|'.join(arrays)})\((\d{{1,2}})\)", code)
        records = [Record(name, " 0.1" * max(map(int, used)), ("left out",))] if used else []
    for written in records:
        written = written if arrays else written._replace(name="OMEGA")
        record = _unlabelled(written, names, _rows(blocks), *arrays)
        if same := re.search(r"\bSAME(?:\s*\(\s*(\d+))?", record.code):
            record.parsed()
            if not blocks:
                raise record.refusal("SAME needs a block before it.")
            blocks[-1] = blocks[-1]._replace(copies=blocks[-1].copies + int(same[1] or 1))
            continue
        parsed = _with_values(record).parsed()
        with record.parsing():
            try:
                entries = parsed.parse()
            except ValueError:
                raise record.refusal("the values do not fill a block.") from None
            for comments, values, fixed, _ in entries:
                matrix = np.zeros((size := math.isqrt(2 * len(values)), size))
                if len(values) != size * (size + 1) // 2:
                    raise record.refusal(f"{len(values)} values do not fill a block.")
                matrix[np.tril_indices(size)] = values
                blocks.append(_Block(record, comments, matrix + np.tril(matrix, -1).T, fixed))
    if _rows(blocks) > _MOST:
        raise records[-1].refusal(f"the matrix has more rows than the limit of {_MOST}.")
    return blocks


def _with_values(record: Record) -> Record:
    """``BLOCK(n) VALUES(diagonal, other)``, written out."""
    match = re.search(
        r"(?s)BLO\w*\s*\((\d+)\).*?(VALUES\s*\(\s*([^\s,]+)[\s,]+([^\s)]+)\s*\))", record.code
    )
    if match is None:
        if bare := re.fullmatch(r"\s*(BLO|DIA)\w*\s*\((\d+)\)\s*", record.code):  # with no values
            values = " VALUES(0.1,0.01)" if bare[1] == "BLO" else " 0.1" * int(bare[2])
            return _with_values(record._replace(text=record.code + values))
        return record
    rows = (f"{match[4]} " * i + match[3] for i in range(int(match[1])))
    flags = record.code[match.end() :]
    return record._replace(text=f"{record.code[: match.start(2)]} {flags} {' '.join(rows)}\n")
