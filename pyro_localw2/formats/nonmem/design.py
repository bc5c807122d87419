"""The data as `Trajectories`, with each item that a formula reads where that formula looks.

NONMEM runs ``$PK`` at every record, and advances to a record with that record's values. A dose
takes its own record's, and so does an observation.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import fields

import numpy as np
import pandas as pd
import torch

from ...compiler.expression import Expr, load
from ...data import Doses, Trajectories, read_table
from ..formulas import TIME, expand, leaves, name_of
from .dataset import EVENT_ITEMS, RESERVED
from .model import Modifier
from .observations import Observations
from .records import ADDED, Records
from .stream import Stream

_MOST_KINDS, _MOST_SUBJECTS = 50, 100_000
_TRICKLE = 1e-200
"""An infusion too slow to matter, whose steady state is the one that the body reaches alone."""


def _repeats_first(doses: Doses, written: Doses) -> Doses:
    """NONMEM gives an ADDL dose before a sample at its time. Repeats follow those ``written``."""
    padding = 0, doses.amounts.shape[-1] - written.amounts.shape[-1]
    repeat = doses.amounts != torch.nn.functional.pad(written.amounts, padding)
    given = {field.name: getattr(doses, field.name) for field in fields(doses)}
    given["times"] = doses.times.where(~repeat, doses.times.round(decimals=10))  # 0.1 + 0.2
    return Doses(**given | {"observed_first": doses.observed_first & ~repeat})


class Design:
    """Each method turns the columns in some formulas into ``"covariate"`` or ``"varying"`` ones."""

    def __init__(self, records: Records) -> None:
        self.records, rows = records, records.rows
        self.steady = rows.groupby(records.subject).nunique().max() == 1
        items = [x for x in rows if x not in (*RESERVED, *ADDED) and " " not in x]
        self.covariates = {name: rows[name] for name in items if self.steady[name]}
        self.varying: dict[str, pd.Series] = {}

    def over_time(self, outputs: Iterable[Expr]) -> list[Expr]:
        records, definitions = self.records, {}
        for leaf in leaves(outputs := list(outputs), "column"):
            name, values = name_of(leaf), records.rows[name_of(leaf)]
            definitions[leaf] = self._add(name, values, self.steady[name])
            records.refuse(
                (records.item("SS") > 0) & self._changes_at_once(values),
                f"{name} changes between this steady-state dose and a row at the same time, "
                "which is not supported.",
            )
        return expand(outputs, definitions)

    def at_samples(self, outputs: Iterable[Expr], rows: pd.Series, label: str) -> list[Expr]:
        """For the channel that these rows are."""
        records, definitions = self.records, {}
        for leaf in leaves(outputs := list(outputs), "column"):
            name, values = name_of(leaf), records.rows[name_of(leaf)]
            if name == "TIME" and values.equals(records.time) and not records.restarts:
                definitions[leaf] = TIME
            elif (self._changes_at_once(values) & rows).any():
                records.refuse(
                    rows & self._changes_at_once(values.where(rows)),
                    f"Y reads {name}, which differs between replicates. That is not supported.",
                )
                sampled = values.where(records.measured)
                alike = not (self._changes_at_once(sampled) & records.measured).any()
                among = records.measured if alike else rows
                values = values.where(among | ~among.groupby(records.subject).transform("any"))
                name += " at samples" if alike else f" at samples of {label}"
                definitions[leaf] = self._add(name, values, False)
            else:
                definitions[leaf] = self._add(name, values, self.steady[name])
        return expand(outputs, definitions)

    def kinds(self, formula: Expr, rows: pd.Series) -> pd.Series:
        """For each of ``rows``, which of its subject's values the formula takes there, from 0."""
        records = self.records
        values = records.evaluate([formula])[0] + records.evaluate([formula], trial=1)[0] * math.pi
        by_subject = pd.Series(values, rows.index)[rows].fillna(0).groupby(records.subject)
        return by_subject.rank(method="dense") - 1

    def changes_while_due(self, formula: Expr, doses: pd.Series, lagged: bool) -> bool:
        """NONMEM gives a repeat or a lagged dose the values of a later record than its own."""
        records = self.records
        kinds, time = self.kinds(formula, records.subject > 0), records.time
        ends = (time + records.item("ADDL") * records.item("II")).where(doses)
        due = time.groupby(records.subject).shift() < ends.groupby(records.subject).transform(
            lambda x: x.cummax().ffill().shift()
        )
        due |= lagged & ~doses & doses.groupby(records.subject).shift(fill_value=False)
        given = kinds.where(doses).groupby(records.subject).transform(lambda x: x.ffill().shift())
        return bool((due & (kinds != given)).any())

    def at_rows(self, formula: Expr, rows: pd.Series, label: str) -> Expr:
        """For what the solver takes once for each subject: as at the first of these rows."""
        records, definitions = self.records, {}
        for leaf in leaves([formula], "column"):
            name, values = name_of(leaf), records.rows[name_of(leaf)]
            if not self.steady[name]:
                first = values.where(rows).groupby(records.subject).transform("first")
                name, values = f"{name} at {label}", first.fillna(values[rows].iloc[0])
            definitions[leaf] = self._add(name, values, True)
        return expand([formula], definitions)[0]

    def by_dose(self, name: str, formula: Expr, rows: pd.Series) -> Modifier:
        """A value for each kind of dose that a subject gets, and which dose is of which kind."""
        records, kinds = self.records, self.kinds(formula, rows).reindex(rows.index)
        if kinds.max() == 0:
            return Modifier([self.at_rows(formula, kinds == 0, f"the doses of {name}")], None)
        records.refuse(
            kinds.notna() & self._changes_at_once(kinds),
            f"two doses at one time have different values of {name}, which is not supported.",
        )
        records.refuse(
            kinds >= _MOST_KINDS, f"{name} takes over {_MOST_KINDS} values in a subject."
        )
        dosed = kinds.notna().groupby(records.subject).transform("any")
        return Modifier(
            [self.at_rows(formula, kinds == k, f"{name} {k}") for k in range(int(kinds.max()) + 1)],
            self._add(f"which {name}", kinds.where(dosed, 0), False),
        )

    def _changes_at_once(self, values: pd.Series) -> pd.Series:
        return values != values.groupby(self.records.moment).transform("first")

    def _add(self, name: str, values: pd.Series, steady: bool) -> Expr:
        self.records.refuse(np.isinf(values) | values.isna() & steady, f"{name} is no number.")
        (self.covariates if steady else self.varying)[name] = values
        return load("covariate" if steady else "varying", name)

    def table(self, observations: Observations, endogenous: bool, steady: bool) -> pd.DataFrame:
        """Only an ``endogenous`` model moves without a dose. ``steady`` is I_SS."""
        records, rows = self.records, self.records.rows
        table = pd.DataFrame({"ID": self._ids(), "TIME": records.time, "MDV": 1 - records.measured})
        if records.kinetic:
            table = table.join(rows[[x for x in EVENT_ITEMS if x in rows]])
            table["CMT"] = records.compartment.where(records.dose, records.item("CMT"))
            table["EVID"] = table["EVID"].mask(records.measured, 0)
            undosed = (records.item("SS") > 0) & (records.item("AMT") == 0) & records.dose
            if endogenous and (undosed := undosed & (records.item("RATE") == 0)).any():
                table = table.assign(
                    AMT=records.item("AMT"), II=records.item("II").mask(undosed, 0)
                )
                table["RATE"] = records.item("RATE").mask(undosed, _TRICKLE)
        below = observations.limits.notna()
        table["DV"] = rows["DV"].where(records.measured).mask(below, observations.limits)
        table["DVID"] = observations.labels
        if below.any():
            table["CENS"] = below.astype(int)
        # Under other names, so that none is taken for an item of the table's own.
        columns = enumerate([*self.covariates.values(), *self.varying.values()])
        table = table.assign(**{f"x{i}": values for i, values in columns})
        if steady:
            records.refuse(rows["EVID"] >= 3, "a reset is not supported with I_SS.")
            given = {"EVID": 1, "SS": 1, "RATE": _TRICKLE, "CMT": 1, "MDV": 1, "DV": np.nan}
            starts = table[rows["NEWIND"] < 2].assign(AMT=0, II=0, ADDL=0).assign(**given)
            table = pd.concat([starts, table]).sort_index(kind="stable")
            table = table.fillna(dict.fromkeys(EVENT_ITEMS, 0))
        return table

    def numbered(self, table: pd.DataFrame, every: bool) -> Trajectories:
        """With its row's number in place of each measurement; or with one after ``every`` row."""
        numbers = self.records.rows.index.get_indexer(table.index).astype(float)
        table = table.drop(columns="CENS", errors="ignore").assign(DV=numbers)
        if every:
            table = table.assign(DVID="row")
            event = table.get("EVID", 0 * table["MDV"]) > 0
            items = dict.fromkeys((x for x in EVENT_ITEMS if x in table), 0)
            after = table[event & ~table.index.duplicated(keep="last")].assign(MDV=0, **items)
            table = pd.concat([table.assign(MDV=1 * event), after]).sort_index(kind="stable")
        return self.trajectories(table.assign(DV=table["DV"].where(table["MDV"] == 0)))

    def order(self, table: pd.DataFrame) -> np.ndarray:
        """For each subject of the `trajectories`, its place in the file."""
        numbers = self.numbered(table, every=True).values
        return numbers[..., 0].nan_to_num(np.inf).amin(1).argsort().argsort().numpy()  # type: ignore[index]

    def trajectories(self, table: pd.DataFrame) -> Trajectories:
        names = {f"x{i}": name for i, name in enumerate([*self.covariates, *self.varying])}
        covariates, varying = np.split(list(names), [len(self.covariates)])
        columns = {"covariates": covariates.tolist(), "varying": varying.tolist()}
        data = read_table(table, **columns, hold="next", dtype=torch.float64)
        if data.doses is not None and self.records.item("ADDL").any():
            written = read_table(table.assign(ADDL=0), **columns, dtype=torch.float64).doses
            data = data.replace(doses=_repeats_first(data.doses, written), start=data.start)  # type: ignore[arg-type]
        return data.replace(
            covariates={names[key]: x for key, x in data.covariates.items()},
            varying={names[key]: x for key, x in data.varying.items()},
            start=data.start,
            values=None if self.records.planned else data.values,
        )

    def groups(self, table: pd.DataFrame, data: Trajectories, stream: Stream) -> Trajectories:
        """The study of ``$DESIGN``: GROUPSIZE copies of each subject, shared out by STRATF.

        DV only marks where each channel is measured, and stays if that is not everywhere.
        """
        record, options = stream.records["DESIGN"][-1], stream.settings("DESIGN")
        if not re.fullmatch(r"\d+\.?\d*", size := options.get("GROUPSIZE", "1")):
            raise record.refusal(f"GROUPSIZE={size} is no number.")
        firsts = self.records.rows[self.records.rows["NEWIND"] < 2]
        counts = pd.Series(float(size), firsts.index)
        if "STRATF" in options:
            items = [self.records.known.get(options.get(x, "")) for x in ("STRAT", "STRATF")]
            if not all(items):
                raise record.refusal("STRAT and STRATF must each name an item of $INPUT.")
            strata, shares = (firsts[name_of(x)] for x in items if x)
            shares = shares.groupby(strata).transform(lambda x: x.iloc[0] / len(x))
            counts = counts.sum() * shares / shares.sum()
        if not (counts.min() >= 0 and 1 <= counts.round().sum() <= _MOST_SUBJECTS):
            raise record.refusal(f"the groups must have from 1 to {_MOST_SUBJECTS:,} subjects.")
        copies = counts.round().to_numpy(int)[self.order(table)]
        labels = [f"{x}.{i + 1}" for x, n in zip(data.ids, copies, strict=True) for i in range(n)]
        data = data[np.repeat(np.arange(len(data)), copies)].replace(ids=labels)
        return data.replace(values=None) if data.mask.all() else data

    def _ids(self) -> pd.Series:
        """In NONMEM an ID that comes again further down is another subject."""
        ids, subject = self.records.rows["ID"], self.records.subject
        again = subject.groupby(ids).rank(method="dense").astype(int)
        if again.max() == 1:
            return ids
        return ids.map("{:.15g}".format) + again.map(lambda n: f"#{n}" if n > 1 else "")
