"""Other names for NONMEM's columns: those that are read, and those that only look like them."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from . import cells
from .table import Table

_PMETRICS = {"dose": "amt", "input": "cmt", "out": "dv", "outeq": "dvid"}
_UNIT = r"([\W_].*|\d+)?"
_LOOKALIKES = {
    "AMT": rf"(amt|amount|dose|dosage){_UNIT}",
    "EVID": rf"(evid|ev_id|event_?(id|type)){_UNIT}",
    "CMT": rf"(cmt|comp|compartment|input){_UNIT}",
    "RATE": rf"(rate|inf(usion)?[ _]?rate){_UNIT}",
    "DUR": rf"(dur|duration|tinf|inf(usion)?[ _]?(time|dur|duration)){_UNIT}",
    "ADDL": rf"(addl|additional){_UNIT}",
    "II": rf"(ii|tau|interval){_UNIT}",
    "SS": rf"(ss|steady[ _]?(state)?){_UNIT}",
    "MDV": rf"mdv{_UNIT}",
    "CENS": rf"(cens|censor|censored|censoring|bloq){_UNIT}",
    "DVID": rf"(dvid|ytype|outeq){_UNIT}",
}
_SAME = {"DUR": ("dur", "tinf", "rate"), "DVID": ("dvid", "ytype"), "CENS": ("cens", "blq", "bql")}
_OF_DOSES = ("CMT", "RATE", "DUR", "ADDL", "II", "SS")
_UNREAD = re.compile(r"pcmt|cont|flag|ignored?|excluded?|excl|omit|drop").fullmatch


def with_roles(table: Table, claimed: Collection[int]) -> Table:
    """Make Pmetrics' columns answer to NONMEM's names, unless the caller uses them otherwise."""
    if table.find("outeq") is None and (table.find("out") is None or table.find("dv") is not None):
        return table
    roles = {
        role: column
        for name, role in _PMETRICS.items()
        if (column := table.find(name)) not in (None, *claimed) and table.find(role) is None
    }
    return replace(table, roles=roles, missing=table.missing | {"-99"})  # type: ignore[arg-type]


def notice_unread(table: Table, used: Collection[int]) -> None:
    """Name each column that looks like an event code, says something, and has no effect."""
    dosed = table.find("amt") is not None
    for column, name in enumerate(table.names):
        word = cells.fold(name)
        usual = next((x for x, form in _LOOKALIKES.items() if re.fullmatch(form, word)), None)
        if column in used or word.endswith(("=drop", "=skip")) or not (usual or _UNREAD(word)):
            continue
        if usual is None:
            fix = "Select the rows that you want with where="
        elif usual in _OF_DOSES and not dosed:
            if word != usual.lower() or usual == "CMT":
                continue
            fix = "Doses need a column AMT: name it with rename="
        elif table.find(*_SAME.get(usual, (usual,))) is None:
            fix = f"If it means {usual}, pass rename={{{name!r}: {usual!r}}}"
        else:
            continue
        numbers, other = table.parse(column)
        table.notice(
            column,
            other | (np.nan_to_num(numbers) != 0),
            f"this column looks like an event code, but is not read. {fix}, or else pass "
            f"ignore=[{name!r}].",
        )
