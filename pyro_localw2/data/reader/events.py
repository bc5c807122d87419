"""NONMEM's event columns: what each row is, and the dose that it gives."""

import numpy as np
import pandas as pd

from ..doses import MAX_ADDITIONAL, MODELLED_DURATION, MODELLED_RATE
from .table import Table

# What a row that gives no dose has in place of one.
NO_DOSE = dict.fromkeys(("amounts", "rate", "duration", "additional", "interval"), 0.0)
NO_DOSE |= dict.fromkeys(("steady_state", "superposed", "switch"), 0.0)


def read_events(table: Table, ids: np.ndarray, unit: float) -> pd.DataFrame:
    """For each row: whether it is ``observed`` or an ``event``, and the arguments of `Doses`.

    ``ids`` holds each row's subject.
    """
    amt = table.find("amt")
    amounts = table.numbers(amt, 0.0)
    negative = amounts < 0
    table.refuse(amt, negative, f"the dose of subject {ids[negative.argmax()]} cannot be negative.")
    evid, coded = _read_evid(table, amounts)
    dose, reset = np.isin(evid, (1, 4)), np.isin(evid, (3, 4))
    if amt is not None and not dose.any():
        table.notices.append(f"The table has the column {table.names[amt]!r}, but no dose.")
    doses = table.take(dose)
    given = {
        "amounts": amounts[dose],
        "compartment": _read_compartments(doses, coded[dose]),
        **_read_infusions(doses, amounts[dose], unit),
        **_read_repeats(doses, amounts[dose], unit),
    }
    events = pd.DataFrame(given, index=np.flatnonzero(dose), dtype=float)
    events = events.reindex(range(len(table)), fill_value=0.0)
    # The steady state of nothing at all is a fresh start.
    nothing = (events["amounts"] == 0) & (events["rate"] == 0)
    empty = (nothing & (events["steady_state"] > events["superposed"])).to_numpy()
    if (ss := table.find("ss")) is not None:
        table.notice(ss, empty, "with no AMT or RATE, this returns to the initial state.")
    reset |= empty
    switch, state = _read_switches(table, evid, ids)
    return events.assign(
        compartment=np.where(switch != 0, state, events["compartment"]),
        switch=switch,
        observed=evid == 0,
        event=dose | reset | ((switch != 0) & (evid != 0)),
        reset=reset,
        origin=0.0,
    )


def with_closures(records: pd.DataFrame) -> pd.DataFrame:
    """A sample with a negative CMT is taken first. An event of its own then empties the state."""
    closing = records[records["observed"] & (records["switch"] != 0)]
    if closing.empty:
        return records
    closures = closing.assign(observed=False, event=True).set_axis(closing.index + len(records))
    return pd.concat([records, closures]).sort_values("row", kind="stable")


def _read_switches(
    table: Table, evid: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """-1 where a row switches a state off and 1 where it switches one on again, and that state."""
    column = table.find("cmt")
    cmt = np.zeros(len(table)) if column is None else np.nan_to_num(table.parse(column)[0])
    off = cmt < 0
    if not off.any():
        return np.zeros(len(table)), cmt
    reason = "a negative CMT is not supported on a dose or a reset. Put it on a row with EVID 2."
    table.refuse(column, off & ~np.isin(evid, (0, 2)), reason)
    table.refuse(column, off & ((cmt % 1 != 0) | (cmt < -10_000)), "CMT counts the states from 1.")
    ever_off = pd.Series(off).groupby([ids, np.abs(cmt)]).transform("any").to_numpy()
    return np.where(off, -1.0, ever_off & (evid == 2)), np.abs(cmt) - 1


def _is_constant(table: Table) -> np.ndarray:
    """Whether SS and a RATE, with no II, speak of an infusion that has always run."""
    ss, rate, ii = (
        np.zeros(len(table)) if (column := table.find(name)) is None else table.parse(column)[0]
        for name in ("ss", "rate", "ii")
    )
    return (ss > 0) & ((rate > 0) | (rate == MODELLED_RATE)) & ~(ii > 0)


def _read_evid(table: Table, amounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """EVID from 0 to 4, and the compartment that one of rxode's codes names, else 0."""
    column, amt = table.find("evid"), table.find("amt")
    evid = table.numbers(column)
    constant = _is_constant(table) & (amounts == 0) & (amt is not None)
    # Beside a measurement, the same cells are those of a dose above, copied down.
    dv = table.find("dv")
    unmeasured = dv is None or np.nan_to_num(table.parse(dv)[0]) == 0
    evid = np.where(np.isnan(evid), (amounts > 0) | (constant & unmeasured), evid)
    classic = (evid > 100) & (evid < 10_000) & (evid % 100 == 1)
    table.refuse(
        column,
        ~classic & ~np.isin(evid, range(5)),
        "this EVID is not supported. Use 0 (observation), 1 (dose, with RATE for an infusion), "
        "2 (other), 3 (reset), 4 (reset and dose) or rxode's bolus codes 101, 201, ...",
    )
    dose = classic | np.isin(evid, (1, 4))
    table.refuse(amt, ~dose & (amounts > 0), "EVID says that this row is no dose. Correct one.")
    if amt is None:
        table.refuse(column, dose, "a dose needs a column AMT. Pass rename={'yours': 'AMT'}.")
    table.refuse(amt, dose & ~constant & np.isnan(table.numbers(amt)), "a dose needs an amount.")
    return np.where(classic, 1, evid), np.where(classic, evid // 100, 0)


def _read_compartments(doses: Table, coded: np.ndarray) -> np.ndarray:
    column = doses.find("cmt")
    if column is not None:
        reason = "named compartments are not supported. Number them, with 1 for the first state."
        doses.refuse(column, doses.parse(column)[1], reason)
    cmt = doses.numbers(column, 0.0)
    doses.refuse(column, (cmt % 1 != 0) | (cmt > 10_000), "CMT counts the states from 1.")
    doses.refuse(
        column,
        (coded > 0) & (cmt > 0) & (cmt != coded),
        "the row's EVID names another compartment. Correct one of the two.",
    )
    if (adm := doses.find("adm")) is not None and column is None:
        reason = "ADM is not supported. If it numbers the states, pass rename={'ADM': 'CMT'}."
        doses.refuse(adm, doses.numbers(adm, 1.0) > 1, reason)
    return np.maximum(np.maximum(cmt, coded), 1) - 1


def _read_infusions(doses: Table, amounts: np.ndarray, unit: float) -> dict[str, np.ndarray]:
    column, dur = doses.find("rate"), doses.find("dur", "tinf")
    rate, duration = doses.numbers(column, 0.0), doses.numbers(dur, 0.0)
    doses.refuse(
        column,
        (rate < 0) & ~np.isin(rate, (MODELLED_RATE, MODELLED_DURATION)),
        "a negative RATE is -1 or -2, which leave the rate or the duration to the model.",
    )
    doses.refuse(
        column,
        (rate > 0) & (amounts == 0) & ~_is_constant(doses),
        "an infusion needs an amount, unless it is a constant one at steady state: SS 1 and II 0.",
    )
    doses.refuse(dur, duration < 0, "a duration cannot be negative.")
    doses.refuse(
        dur,
        (rate > 0) & (duration > 0) & ~np.isclose(rate * duration, amounts, rtol=0.01, atol=0),
        "this disagrees with AMT / RATE. Correct it, or list one of the columns in ignore=[...].",
    )
    if dur is not None:
        doses.notice(
            dur,
            (rate < 0) & (duration > 0),
            "this is not read, since RATE leaves the infusion to the solver's rate= or duration=.",
        )
    return {
        "rate": np.where(rate > 0, rate * unit, rate),
        "duration": np.where(rate == 0, duration / unit, 0.0),
    }


def _read_repeats(doses: Table, amounts: np.ndarray, unit: float) -> dict[str, np.ndarray]:
    addl, ii, ss = (doses.find(name) for name in ("addl", "ii", "ss"))
    additional, interval, steady = (doses.numbers(column, 0.0) for column in (addl, ii, ss))
    placeholders = [doses.names[column] for column in (ss, ii) if column is not None]
    doses.refuse(
        ss,
        ~np.isin(steady, (0, 1, 2, 3)),
        "SS is 0, 1 or 3 (a steady state), or 2 (its superposition). If it is a placeholder, pass "
        f"ignore={placeholders}.",
    )
    if doses.roles:  # Pmetrics writes a steady state as ADDL -1
        steady, additional = np.where(additional == -1, 1, steady), additional + (additional == -1)
    doses.refuse(
        addl,
        (additional < 0) | (additional % 1 != 0) | (additional > MAX_ADDITIONAL),
        f"ADDL counts further doses, from 0 to {MAX_ADDITIONAL:,}.",
    )
    doses.refuse(ii, interval < 0, "the time between doses cannot be negative.")
    for column, count in ((addl, additional), (addl if ss is None else ss, steady)):
        lacking = (count > 0) & (interval == 0) & (amounts > 0)
        doses.refuse(column, lacking, "this needs the time between doses, in a column II.")
    return {
        "additional": additional,
        "interval": interval / unit,
        "steady_state": steady > 0,
        "superposed": steady == 2,
    }
