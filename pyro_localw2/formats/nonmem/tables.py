"""The columns of ``$TABLE``: any variable of the code, at each data record."""

import re
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...analysis import residuals
from ...compiler.expression import ZERO, Expr, load
from ...infer import Fit
from ..formulas import Formulas, expand, leaves, name_of, number
from .reading import Study
from .records import SUBPOPULATION
from .stream import Record

_SWITCHES = re.compile(
    r"(NO)?(PRI(NT?)?|APP(END)?|FORWARD|HEAD(ER)?|TITLE|LABEL)|ONE(HEAD\w*)?|(FIRST|LAST)\w*(ONLY|REC\w*)"
    r"|(UN)?CONDITIONAL|OMITTED|WRESCHOL|BY"
)
_APPENDED = ["DV", "PRED", "RES", "WRES"]
_OF_RESIDUALS = {"CWRESI?": "cwres", "NPDE": "npde", "C?IWRESI?": "iwres"}


class Tables:
    """``values`` are the shared sites, and for each subject of the data its ETAs and class."""

    def __init__(self, study: Study, fit: Fit, values: Mapping[Expr, Tensor]) -> None:
        self.study, self.fit, self.values, self.records = study, fit, values, study.design.records
        self.probes = study.numbered(every=True)
        self.typical = dict(values) | dict.fromkeys(self.records.parameters.etas, number(0.0))
        study.memory.definitions[load("previous", "MIXEST")] = SUBPOPULATION + 1

    def texts(self) -> Iterator[tuple[str, str]]:
        """Each file's name and content."""
        for index, record in enumerate(self.study.stream.records["TABLE"], 1):
            text = re.sub(";.*", "", record.text)
            if name := re.search(r"""\bFILE\s*=\s*["']?([^\s"';]+)""", text, re.I):
                yield re.split(r"[/\\]", name[1])[-1], self._text(record, index)

    def _text(self, record: Record, index: int) -> str:
        code = self.study.memory.program.names.written_out(record.code)
        form = re.search(r"\bFORMAT\s*=\s*([,STQC]?)(?:\S*E\d+\.(\d\d?))?", code)
        code = re.sub(r"\w+\s*=\s*\S+", " ", re.sub(r"\bETAS\s*\(([^)]*)\)", self._etas, code))
        words = re.findall(r"\w+(?:\(\d+\))?", code)
        names = [re.sub(r"^ETA\((\d+)\)", r"ETA\1", x) for x in words if not _SWITCHES.fullmatch(x)]
        if not any(x.startswith("NOAPP") for x in words):
            names = [x for x in names if x not in _APPENDED[1:]] + _APPENDED
        table = np.reshape([self._column(record, x) for x in names], (-1, len(self.records.rows))).T
        first, last = (self.records.subject.diff(x).to_numpy() != 0 for x in (1, -1))
        if only := re.search(r"\b(FIRST)?(LAST)?(ONLY|REC)", code):
            table = table[first & bool(only[1]) | last & bool(only[2])]
        between = {",": ",", "C": ",", "Q": ",", "T": "\t"}.get(form[1] if form else "", " ")
        digits = int(form[2]) if form and form[2] else 4
        lead, lines = " " * (between == " "), []
        if not re.search(r"\bNO(HEAD|TITLE)", code):
            lines.append(f"TABLE NO.{index:3d}")
        if not re.search(r"\bNO(HEAD|LABEL)", code):
            lines.append(
                lead + between.join(x.ljust((digits + 7) * len(lead)) for x in names).rstrip()
            )
        lines += [lead + between.join(f"{x:{digits + 7}.{digits}E}" for x in row) for row in table]
        return "\n".join(lines) + "\n"

    def _etas(self, match: re.Match[str]) -> str:
        text = match[1].replace("LAST", str(self.records.parameters.sizes["OMEGA"]))
        spans = re.findall(r"(\d{1,3})(?:\s*(?::|TO)\s*(\d{1,3}))?", text)
        return " ".join(f"ETA{i}" for a, b in spans for i in range(int(a), int(b or a) + 1))

    def _column(self, record: Record, name: str) -> np.ndarray:
        program, measured = self.study.memory.program, self.records.measured.to_numpy()
        reference = re.sub(r"^ETA?(\d+)$", r"ETA(\1)", name)
        formula = program.variables.get(name, program.known.get(reference))
        formula = load("previous", name) if name == "MIXEST" else formula
        y, dv = program.variables["Y"], self.records.rows["DV"].to_numpy()
        try:
            if formula is not None:
                return self._at(formula, self.values)
            if re.fullmatch(r"N?PREDI?|C?IPREDI?|IPRD", name):
                return self._at(y, self.typical if "I" not in name[:2] else self.values)
            if re.fullmatch(r"N?RESI?|C?IRESI?", name):
                return np.where(measured, dv - self._column(record, name.replace("RES", "PRED")), 0)
            if name in ("WRES", "WRESI"):
                return self._weighted()
            for column in (x for words, x in _OF_RESIDUALS.items() if re.fullmatch(words, name)):
                return self._residuals[column].fillna(0).to_numpy()
        except ValueError as error:
            warnings.warn(str(error), stacklevel=2)
        warnings.warn(str(record.refusal(f"{name} is not computed, and is NaN.")), stacklevel=2)
        return np.full(len(dv), np.nan)

    def _at(self, formula: Expr, values: Mapping[Expr, Tensor]) -> np.ndarray:
        records, rows = self.records, self.probes.values[..., 0].nan_to_num(-1).long()  # type: ignore[index]
        (formula,) = self.study.memory.settled([formula], records.subject < 0)
        formulas = Formulas(expand([formula], dict.fromkeys(leaves([formula], "eps"), ZERO)))
        subject, slot = (x[rows[rows >= 0].argsort()] for x in (rows >= 0).nonzero(as_tuple=True))
        known = {leaf: x[subject] if x.dim() else x for leaf, x in values.items()}
        for leaf in leaves(formulas.outputs, "column"):
            known[leaf] = torch.tensor(records.rows[name_of(leaf)].to_numpy(float))
        if self.study.compartments and leaves(formulas.outputs, "amount", "earlier"):
            given = {load("covariate", k): x for k, x in self.probes.covariates.items()}
            path = self.study.compartments.solve(
                self.probes, {**values, **given}, self.probes.times
            )
            known |= {state: x.expand(rows.shape)[subject, slot] for state, x in path.items()}
            for leaf, (state, time) in records.earlier.items():
                keys = [records.subject.to_numpy(), records.time.to_numpy()]
                amounts = pd.Series(known[state].numpy()).groupby(keys).first()
                wanted = [*zip(records.subject, records.rows[name_of(time)], strict=True)]
                known[leaf] = torch.tensor(amounts[wanted].to_numpy())
        return formulas(known)[0].expand(len(subject)).numpy()

    def _weighted(self) -> np.ndarray:
        """The residuals, decorrelated in the model that is linearised where the ETAs are 0."""
        records, labels = self.records, self.study.observations.labels
        y, sd = self.study.memory.program.variables["Y"], np.zeros(len(labels))
        for label, channel in self.study.observations.channels.items():
            sd = np.where(labels == label, self._at(channel.sd, self.typical), sd)
        etas, known = records.parameters.etas, records.parameters.known
        places = [k[4:-1] for k, x in known.items() if k.startswith("ETA(") and x in etas]
        centre = self._at(y, self.typical)
        used = (sd > 0) & self.study.observations.limits.isna().to_numpy()
        moved = [self._at(y, self.typical | {known[f"ETA({i})"]: number(1e-4)}) for i in places]
        slopes = (np.reshape(moved, (-1, len(sd))) - centre).T / 1e-4
        omega = Formulas(known[f"OMEGA({i},{j})"] for i in places for j in places)(self.values)
        weighted, gaps = np.zeros(len(sd)), records.rows["DV"].to_numpy() - centre
        for places_in_used in labels[used].groupby(records.subject[used]).indices.values():
            rows = np.flatnonzero(used)[places_in_used]
            covariance = slopes[rows] @ np.reshape(omega, (len(places),) * 2) @ slopes[rows].T
            sizes, axes = np.linalg.eigh(np.nan_to_num(covariance) + np.diag(sd[rows] ** 2))
            weighted[rows] = axes @ (gaps[rows] @ axes / np.sqrt(sizes))
        return weighted

    @cached_property
    def _residuals(self) -> pd.DataFrame:
        numbered = self.study.numbered(every=False)
        rows = numbered.values[numbered.mask].long().numpy()  # type: ignore[index]
        table = residuals(self.fit, self.study.data).set_axis(rows)
        return table.reindex(range(len(self.records.rows)))
