"""An id that is used again further down, which to NONMEM is another subject."""

import numpy as np
import pandas as pd

from .table import Table


def split_reused_ids(
    table: Table, id: int, records: pd.DataFrame, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """New subjects and ids, if some id's blocks of rows are each a course of their own.

    Rows may come in any order, so that takes a table in which no block steps back in time but at
    a reset, and blocks that each have doses and samples and go back to an earlier time.
    """
    subject = records["subject"]
    opens = subject.diff() != 0
    back = (records["time"].diff() < 0) & ~opens & ~records["reset"]
    if opens.sum() == len(ids) or (back & (records["series"].diff() == 0)).any():
        return None
    block = opens.cumsum() - 1
    blocks = records.groupby(block).agg(
        subject=("subject", "first"),
        begin=("time", "min"),
        end=("time", "max"),
        dosed=("event", "any"),
        samples=("observed", "sum"),
    )
    whose = blocks["subject"]
    later, earlier_end = whose.duplicated(), blocks["end"].groupby(whose).shift()
    whole = (blocks["dosed"] & (blocks["samples"] > 0)).groupby(whose).transform("all")
    restarts = (~later | (blocks["begin"] < earlier_end)).groupby(whose).transform("all")
    new = later & whole & restarts
    long = (blocks["samples"] > 1).groupby(whose).transform("all") & restarts
    long &= records["series"].nunique() == 1 and not records["event"].any()
    again = opens.to_numpy()
    table.notice(
        id,
        again & (later & (whole | long) & ~new).to_numpy()[block],
        "this ID was used further up, and both are read as one subject. If they are two, as NONMEM "
        "would take them, give each its own id. If not, sort the rows by id.",
    )
    if not new.any():
        return None
    table.notice(
        id,
        again & new.to_numpy()[block],
        "this ID was used further up and its clock starts again, so as in NONMEM it is another "
        "subject, with '#2' after its id. If it is the same one, name a column with occasion=. If "
        "the table holds several studies, choose one with where=.",
    )
    keys = np.column_stack([whose, new.groupby(whose).cumsum()])
    distinct, codes = np.unique(keys, axis=0, return_inverse=True)
    labels = [f"{ids[old]}#{use + 1}" if use else str(ids[old]) for old, use in distinct]
    return codes.reshape(-1)[block], np.array(labels)
