"""Tables as people save them."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .stepwise import check_hold
from .trajectories import Trajectories

if TYPE_CHECKING:
    import pandas as pd

    from .reader.table import Table


def read_table(
    path_or_dataframe: "str | os.PathLike[str] | pd.DataFrame",
    *,
    id: str | None = None,
    time: str | None = None,
    value: str | Sequence[str] | None = None,
    covariates: Sequence[str] = (),
    varying: Sequence[str] = (),
    channel: str | None = None,
    occasion: str | None = None,
    wide: bool | None = None,
    where: Mapping[str, Any] | None = None,
    ignore: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    lower: float | Mapping[str, float] | None = None,
    upper: float | Mapping[str, float] | None = None,
    missing: Sequence[str | float] = (),
    date: str | None = None,
    date_format: str | None = None,
    time_unit: str | float | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    dtype: torch.dtype | None = None,
    hold: str = "previous",
    start: float | None = None,
) -> Trajectories:
    """Read delimited text, an ``.xlsx`` workbook, a SAS or Parquet file, or a DataFrame.

    NONMEM's columns (ID, TIME, DV, AMT, EVID, CMT, RATE, ADDL, II, SS, MDV, DVID, CENS) and
    Pmetrics' need no arguments, and all names match in any letter case. Rows may come in any order:
    subjects are sorted by id, and rows at the same time keep the file's order. ``times`` is
    ``(T,)`` if the subjects follow a common schedule, with NaN values in the gaps, and ``(N, T)``
    otherwise.

    Args:
        path_or_dataframe: The table.
        id: The column of subjects. By default ID or SUBJECT.
        time: The column of times: numbers, dates or clock times. By default TIME or DATE.
        value: The column of measurements, or one for each channel, or ``[]`` for a design. By
            default DV, or the only column left.
        covariates: Columns with one value for each subject, numeric or text.
        varying: Numeric columns that change over time, each read as a `Stepwise`.
        channel: The column that names each row's channel. By default DVID or YTYPE, or CMT if
            the observations have several.
        occasion: The column of occasions. One that restarts the clock is moved past the one
            before, and begins with a reset. ``varying[occasion]`` counts them from 0.
        wide: Whether there is a column for each subject, or for each time. By default, if there
            is no id or no time column and the other names differ only in a number.
        where: Keep only the rows in which each of these columns has the value, or one of a list.
        ignore: Columns to read as if they were absent.
        rename: New names for columns, as in ``{"Dose": "AMT"}``.
        lower: The lower limit of quantification, for all channels or by name. By default the
            column LLOQ or LOQ, or what CENS or cells like ``<0.5`` state.
        upper: The same from above, by default from ULOQ.
        missing: What marks a missing value, besides an empty cell, ``.``, NA, N/A, NaN and NULL.
        date: The column of dates that goes with times of day. By default DATE, DAT1 to DAT3
            or DAY.
        date_format: A ``strptime`` format, for dates that are unusual or ambiguous.
        time_unit: For dates and clock times, which count from each subject's first row: ``"s"``,
            ``"min"``, ``"h"`` (the default) or ``"d"``. For plain numbers, one to divide them
            by, such as 3600 from seconds to hours; II and RATE follow.
        decimal: ``"."`` or ``","``, where the table leaves it open.
        delimiter: The character between cells, ``" "`` for any white space. By default found.
        encoding: Of a text or SAS file.
        sheet: Of a workbook, where several could hold the table.
        dtype: Of values and covariates. By default it is torch's, or float64 for those whose
            changes that would blur. Times have it too, unless only float64 can hold them.
        hold: Whose value a ``varying`` covariate has between two records: the ``"previous"``
            record's, or as in NONMEM the ``"next"`` one's.
        start: When every subject's initial state holds. By default at its first row, of any kind.

    Raises:
        ValueError: For a table that cannot be read as asked, with the row, column and cause.

    >>> import pandas as pd
    >>> frame = pd.DataFrame({"ID": [1, 1, 2], "TIME": [1, 2, 1], "DV": [5.0, "<0.5", 4.0]})
    >>> data = read_table(frame)
    >>> data.times.tolist(), data.values[..., 0].tolist()
    ([1.0, 2.0], [[5.0, 0.5], [4.0, nan]])
    """
    from .reader import assembly, cells, layout, names, selection, sources

    _check_options(time_unit, decimal, delimiter, dtype, where, rename)
    check_hold(hold)
    request = assembly.Request(
        covariates=_listed(covariates),
        varying=_listed(varying),
        channel=channel,
        occasion=occasion,
        date=date,
        time_unit=time_unit,
        date_format=date_format,
        lower=lower,
        upper=upper,
        dtype=dtype,
        hold=hold,
        start=start,
    )
    values = None if value is None else _listed(value)
    named = [id, time, *(values or ()), *request.columns, *(rename or ()), *layout.KNOWN]
    wanted = {cells.fold(name) for name in named if name is not None}
    table = load_table(path_or_dataframe, wanted, encoding, delimiter, sheet)
    table = table.with_notation(decimal, _listed(missing))
    asked = [name for name in (id, time, *(values or ()), *request.columns) if name is not None]
    table = selection.select(table, where or {}, _listed(ignore), rename or {}, asked)
    claimed = [table.require(name, argument) for name, argument in request.columns.items()]
    table = names.with_roles(sources.with_flags(table), claimed)
    parts = layout.find_layout(table, id, time, values, wide, claimed)
    data = assembly.assemble(parts, request)
    if parts.table.names is table.names:
        chosen = [column for name in where or () if (column := table.find(name)) is not None]
        names.notice_unread(table, [parts.id, parts.time, *parts.values, *claimed, *chosen])
    for notice in dict.fromkeys(table.notices):
        warnings.warn(notice, stacklevel=2)
    return data


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _check_options(
    time_unit: Any, decimal: Any, delimiter: Any, dtype: Any, where: Any, rename: Any
) -> None:
    from .reader.clock import SECONDS

    if time_unit is not None and not (
        time_unit in SECONDS if isinstance(time_unit, str) else 0 < time_unit < float("inf")
    ):
        raise ValueError(f"time_unit={time_unit!r} must be positive, or one of {list(SECONDS)}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal={decimal!r} must be '.' or ','.")
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"delimiter={delimiter!r} must be one character, ' ' for white space.")
    if dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"dtype={dtype!r} must be torch.float32 or torch.float64.")
    if not isinstance(where, Mapping | None):
        raise TypeError(f"where={where!r} must map columns to values, as in {{'SD': 1}}.")
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename={rename!r} must map names to new ones, as in {{'Dose': 'AMT'}}.")


def load_table(
    source: Any, wanted: set[str], encoding: str, delimiter: str | None, sheet: str | None
) -> "Table":
    import pandas as pd

    from .reader import binary, sources

    if isinstance(source, pd.DataFrame):
        return sources.from_frame(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"read_table takes a path or a pandas DataFrame, but got {type(source).__name__}."
        )
    path = Path(source).expanduser()
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return sources.from_workbook(path, wanted, sheet)
    if path.suffix.lower() in binary.SUFFIXES:
        return sources.from_frame(binary.read_frame(path, encoding))
    if path.suffix.lower() in (".xls", ".ods", ".gz", ".zip"):
        raise ValueError(
            f"{path.name} is neither text nor .xlsx. Open it with pandas and pass the DataFrame."
        )
    return sources.from_text(path, wanted, encoding, delimiter)
