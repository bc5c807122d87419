"""What NONMEM knows at each data record, and the formulas of a stream evaluated there."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...compiler.expression import Expr, load
from ..formulas import TIME, Formulas, expand, leaves, name_of, number
from .dataset import Dataset
from .kinetics import Kinetics
from .parameters import Parameters, site

ADDED = ("NEWIND", "NIREC", "NDREC", "MDV", "EVID", "A_0FLG")
SUBPOPULATION = site("subpopulation")
"""MIXNUM, counted from 0."""


def column(name: str) -> Expr:
    return load("column", name)


def from_data(formula: Expr) -> bool:
    return all(leaf.value[0] == "column" for leaf in leaves([formula]))


class Records:
    """``rows`` has the data items, those that NM-TRAN adds, and then the variables it carries."""

    def __init__(
        self, dataset: Dataset, kinetics: Kinetics | None, parameters: Parameters, simulated: bool
    ) -> None:
        """A stream that is ``simulated`` may have no observation, and is then a design."""
        self.refuse, self.parameters, self.kinetic = dataset.refuse, parameters, bool(kinetics)
        rows = self.rows = dataset.rows.copy()
        first = rows["ID"].diff() != 0
        self.subject, self.classes = first.cumsum(), 1
        rows["NEWIND"] = np.where(first, np.arange(len(rows)) > 0, 2.0)
        rows["NIREC"] = 1.0 * self.subject
        rows["NDREC"] = rows.groupby(self.subject).cumcount() + 1.0
        self.dose = self.subject < 0
        if kinetics is not None:
            self._add_events(kinetics, first)
        elif "MDV" not in rows:
            rows["MDV"] = 0.0
        self.time = self._clock(kinetics is not None)
        self.moment = (first | (self.time.diff() != 0)).cumsum()
        self.restarts = bool((self.time.groupby(self.subject).diff() < 0).any())
        self.refuse(~rows["MDV"].isin([0, 1]), "MDV must be 0, 1, 100 or 101.")
        self.measured = rows["MDV"] == 0
        self.planned = simulated and not self.measured.any()
        if self.planned:
            self.measured = ~self.dose & (self.item("EVID") != 3)
        if not self.measured.any():
            raise ValueError(f"{dataset.path.name} has no observation. Check EVID, MDV and AMT.")
        dataset.notice_blanks("DV", rows["MDV"] == 0, "If it is missing, give the row MDV 1.")
        self.known = {name: column(name) for name in ADDED if name in rows}
        self.known |= {name: column(other) for name, other in dataset.synonyms.items()}
        self.earlier: dict[Expr, tuple[Expr, Expr]] = {}
        """For each leaf that is an amount at an earlier record: the amount, and that time."""

    def at(self, rows: pd.Series, name: str, label: str) -> Expr:
        """A column as it was at the subject's latest of these rows, or else as it is."""
        values = self.rows[name]
        held = values.where(rows).groupby(self.subject).ffill().fillna(values)
        if held.equals(values):
            return column(name)
        self.rows[f"{name} at {label}"] = held
        return column(f"{name} at {label}")

    def ever(self, condition: Expr) -> bool:
        """Whether it may hold at some record."""
        return not from_data(condition) or bool(self.evaluate([condition]).any())

    def item(self, name: str) -> pd.Series:
        """A data item, which is 0 if the data lacks it."""
        return self.rows.get(name, 0.0 * self.subject)

    def _clock(self, kinetic: bool) -> pd.Series:
        """TIME; or under ``$PRED``, where that does not order a subject's rows, their number.

        Rows that share an L2 have one number.
        """
        steps = self.item("TIME").groupby(self.subject).diff()
        if kinetic or ("TIME" in self.rows and not (steps <= 0).any()):
            return self.rows["TIME"]
        new = self.rows.get("L2", self.rows["NDREC"]).groupby(self.subject).diff() != 0
        return new.groupby(self.subject).cumsum() - 1.0

    def _add_events(self, kinetics: Kinetics, first: pd.Series) -> None:
        rows, item = self.rows, self.item
        if "TIME" not in rows:
            raise kinetics.record.refusal("an ADVAN needs TIME in $INPUT.")
        if "EVID" not in rows:
            dose = (item("AMT") != 0) | (item("RATE") != 0) | (item("SS") != 0)
            rows["EVID"] = np.where(dose, 1.0, 2.0 * (item("MDV") != 0))
        if "MDV" not in rows:
            rows["MDV"] = (rows["EVID"] != 0).astype(float)
        self.refuse(~rows["EVID"].isin(range(5)), "EVID must be from 0 to 4.")
        self.refuse((rows["EVID"] != 0) & (rows["MDV"] == 0), "only EVID 0 can have MDV 0.")
        self.dose, starts = rows["EVID"].isin([1, 4]), first | (rows["EVID"] >= 3)
        rows["A_0FLG"] = starts.astype(float)
        back = (rows["TIME"].diff() < 0) & ~starts
        self.refuse(back, "TIME steps back. Sort the rows, or restart it with EVID 3 or 4.")
        default = np.where(self.dose, kinetics.dosed, kinetics.observed)
        self.compartment = item("CMT").where(item("CMT") != 0, default)
        seen = self.compartment.abs().where(rows["EVID"] == 0, item("PCMT"))
        rows["observed compartment"] = seen.where(seen > 0, kinetics.observed)
        number = self.compartment.abs()
        self.refuse(
            ~number.isin(range(1, kinetics.size + 1)) & (self.dose | (rows["MDV"] == 0)),
            f"CMT must be one of the {kinetics.size} compartment(s). The output compartment is "
            "not supported.",
        )
        self.refuse(self.dose & number.isin(kinetics.undosed), "this compartment has NODOSE.")

    def evaluate(
        self, outputs: Iterable[Expr], changes: Mapping[Expr, float] | None = None, trial: int = 0
    ) -> np.ndarray:
        """``(outputs, rows)``, at the initial estimates, with made-up amounts and ETAs.

        That shows what a formula depends on in this study, with no solve. Each ``trial`` has
        other made-up values, and moves the estimates a little.
        """
        formulas, values = Formulas(outputs), dict[Expr, Tensor]()
        for leaf in formulas.leaves:
            if leaf is TIME or leaf.value[0] == "column":
                name = "TIME" if leaf is TIME else name_of(leaf)
                values[leaf] = torch.tensor(self.rows[name].to_numpy())
            elif changes and leaf in changes:
                values[leaf] = number(changes[leaf])
            elif leaf is SUBPOPULATION:
                classes = (self.subject.to_numpy() + trial) % self.classes
                values[leaf] = torch.tensor(classes).double()
            elif leaf in self.parameters.shared:
                values[leaf] = number(self.parameters.shared[leaf].start * (1 - 0.01 * trial))
            else:
                noise = np.random.default_rng([trial, *name_of(leaf).encode()]).uniform(0.5, 1.5)
                values[leaf] = number(noise / 10 if leaf in self.parameters.etas else noise)
        columns = [x.cpu().expand(len(self.rows)).numpy() for x in formulas(values)]
        return np.array(columns).reshape(-1, len(self.rows))

    def advancing(self, rates: Sequence[Expr]) -> Sequence[Expr]:
        """The rates, for the way to each record.

        After ``IF (AMT.GT.0) TDOSE = TIME``, NONMEM advances to a dose with that dose's TDOSE, so
        ``T - TDOSE`` is negative. Where that leaves no number, the earlier value is the one meant.
        """
        names = [x for x in map(name_of, leaves(rates, "column")) if f"previous {x}" in self.rows]
        if not names:
            return rates
        steps = self.rows["TIME"].groupby(self.subject).diff()
        self.rows["half way"] = self.rows["TIME"] - steps / 2
        for name in names:
            before = self.rows[name].groupby(self.subject).shift()
            self.rows[f"{name} so far"] = before.fillna(self.rows[name])
        held = expand(rates, {column(x): column(f"{x} so far") for x in names})
        later, earlier = (
            np.isfinite(self.evaluate(expand(x, {TIME: column("half way")}))[:, steps > 0]).all()
            for x in (rates, held)
        )
        if later or not earlier:
            return rates
        warnings.warn(
            f"$DES gives no number with the {', '.join(names)} of the record that is being "
            "advanced to, which NONMEM would use. Each value holds from its own record on instead.",
            stacklevel=2,
        )
        return held
