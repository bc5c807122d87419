"""NONMEM's event columns: what each row is, and the dose that it gives."""

import numpy as np
import pandas as pd

from ..doses import MAX_ADDITIONAL
from .table import Table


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
        "rate": _read_rates(doses, amounts[dose]) * unit,
        **_read_repeats(doses, amounts[dose], unit),
    }
    events = pd.DataFrame(given, index=np.flatnonzero(dose), dtype=float)
    events = events.reindex(range(len(table)), fill_value=0.0)
    return events.assign(observed=evid == 0, event=dose | reset, reset=reset)


def _read_evid(table: Table, amounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """EVID from 0 to 4, and the compartment that one of rxode's codes names, else 0."""
    column, amt = table.find("evid"), table.find("amt")
    evid = table.numbers(column)
    evid = np.where(np.isnan(evid), amounts > 0, evid)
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
    table.refuse(amt, dose & np.isnan(table.numbers(amt)), "a dose needs an amount.")
    return np.where(classic, 1, evid), np.where(classic, evid // 100, 0)


def _read_compartments(doses: Table, coded: np.ndarray) -> np.ndarray:
    column = doses.find("cmt")
    if column is not None:
        reason = "named compartments are not supported. Number them, with 1 for the first state."
        doses.refuse(column, doses.parse(column)[1], reason)
    cmt = doses.numbers(column, 0.0)
    doses.refuse(column, cmt < 0, "switching a compartment off is not supported.")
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


def _read_rates(doses: Table, amounts: np.ndarray) -> np.ndarray:
    column, dur = doses.find("rate"), doses.find("dur", "tinf")
    rate, duration = doses.numbers(column, 0.0), doses.numbers(dur, 0.0)
    doses.refuse(
        column,
        rate < 0,
        "a RATE of -1 or -2, which leaves the rate or duration to the model, is not supported. "
        "Give the rate itself.",
    )
    doses.refuse(
        column,
        (rate > 0) & (amounts == 0),
        "an infusion without an amount, as at a constant steady state, is not supported.",
    )
    doses.refuse(dur, duration < 0, "a duration cannot be negative.")
    doses.refuse(
        dur,
        (rate > 0) & (duration > 0) & ~np.isclose(rate * duration, amounts, rtol=0.01, atol=0),
        "this disagrees with AMT / RATE. Correct it, or list one of the columns in ignore=[...].",
    )
    return np.divide(amounts, duration, out=rate, where=(rate == 0) & (duration > 0))


def _read_repeats(doses: Table, amounts: np.ndarray, unit: float) -> dict[str, np.ndarray]:
    addl, ii, ss = (doses.find(name) for name in ("addl", "ii", "ss"))
    additional, interval, steady = (doses.numbers(column, 0.0) for column in (addl, ii, ss))
    placeholders = [doses.names[column] for column in (ss, ii) if column is not None]
    doses.refuse(
        ss,
        ~np.isin(steady, (0, 1)),
        "only SS 0 and 1 are supported, not 2 (superposition) or other codes. If it is a "
        f"placeholder, pass ignore={placeholders}.",
    )
    doses.refuse(
        addl,
        (additional < 0) | (additional % 1 != 0) | (additional > MAX_ADDITIONAL),
        f"ADDL counts further doses, from 0 to {MAX_ADDITIONAL:,}.",
    )
    doses.refuse(ii, interval < 0, "the time between doses cannot be negative.")
    for column, count in ((addl, additional), (ss, steady)):
        lacking = (count > 0) & (interval == 0) & (amounts > 0)
        doses.refuse(column, lacking, "this needs the time between doses, in a column II.")
    return {"additional": additional, "interval": interval / unit, "steady_state": steady}
