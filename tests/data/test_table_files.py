"""The same study, saved in the ways that people save it."""

import datetime
import random
import re
import traceback
import warnings
from math import nan

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

from pyro_localw2.data import read_table
from pyro_localw2.data.reader import sources

CLEAN = """ID,TIME,AMT,DV,WT,SEX
1,0,1500,.,70.5,m
1,0.5,0,1204.25,70.5,m
1,2,0,8.5,70.5,m
2,0,1200,.,61,f
2,0.5,0,-0.75,61,f
"""
SEMICOLONS = CLEAN.replace(",.,", ",,").replace(",", ";").replace(".", ",")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
COVARIATES = ["WT", "SEX"]


def check(data):
    assert data.ids.tolist() == [1, 2]
    assert data.times.tolist() == [0.5, 2]
    assert_array_equal(data.values[..., 0], [[1204.25, 8.5], [-0.75, nan]])
    assert data.doses.amounts.tolist() == [[1500], [1200]]
    assert data.covariates["WT"].tolist() == [70.5, 61]
    assert [data.levels["SEX"][code] for code in data.covariates["SEX"]] == ["m", "f"]


SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "".join("  " + line for line in CLEAN.replace(",", " \t ").splitlines(True)),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": SEMICOLONS,
    "grouped by spaces": SEMICOLONS.replace("1500", "1\N{NO-BREAK SPACE}500"),
    "grouped by commas": CLEAN.replace("1500", '"1,500"')
    .replace("1204", '"1,204')
    .replace(".25", '.25"'),
    "lower case": CLEAN.lower(),
    "byte-order mark": "\N{BYTE ORDER MARK}" + CLEAN.replace("\n", "\r\n"),
    "title": "Dose and time by subject, study 7\nDate,1 May\n\n" + CLEAN,
    "title over semicolons": "Time, dose, id\n" + SEMICOLONS,
    "commented header": "#" + CLEAN,
    "empty rows": CLEAN.replace("\n2,0,", "\n\n,,,,,\n  \n2,0,") + ",,,,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "reversed": HEADER + "".join(reversed(ROWS)),
    "NA": CLEAN.replace(",.,", ",NA,").replace(",0,8.5", ",N/A,8.5"),
    "ids as floats": CLEAN.replace("\n1,", "\n1.0,").replace("\n2,", "\n2.0000E+00,"),
    "covariate stated once": CLEAN.replace("8.5,70.5,m", "8.5,,"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_result(read, name):
    check(read(SPELLINGS[name], covariates=COVARIATES))


def test_dataframes_of_any_dtype(tmp_path):
    (path := tmp_path / "study.csv").write_text(CLEAN)
    frame = pd.read_csv(path, na_values=".")
    for variant in (frame, frame.convert_dtypes(), frame.set_index("ID"), frame.astype(object)):
        check(read_table(variant, covariates=COVARIATES))
    data = read_table(frame.astype({"WT": "category"}), covariates=["WT"], dtype=torch.float64)
    assert data.levels["WT"] == ("61", "70.5") and data.values.dtype == torch.float64


def test_a_workbook_is_searched_for_its_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "none"])
    sheet = book.create_sheet("data")
    for row in [["A title"], [], *(line.split(",") for line in CLEAN.splitlines())]:
        sheet.append([None, *(float(x) if x[-1].isdigit() else x for x in row)])
    book.save(path := tmp_path / "study.XLSX")
    with pytest.warns(UserWarning, match="Only sheet 'data'"):
        check(read_table(path, covariates=COVARIATES))
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match="Choose one with sheet="):
        read_table(path)
    check(read_table(path, covariates=COVARIATES, sheet="data"))
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="not a readable workbook"):
        read_table(path)


def test_a_workbook_keeps_dates_and_clock_times(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["id", "date", "time", "dv"])
    book.active.append([1, datetime.date(2024, 2, 28), datetime.time(23, 0), 1.0])
    book.active.append([1, datetime.date(2024, 3, 1), datetime.time(0, 30), 2.0])
    book.save(path := tmp_path / "study.xlsx")
    assert read_table(path).times.tolist() == [0, 25.5]


def test_another_encoding_must_be_named(tmp_path):
    (path := tmp_path / "study.csv").write_text("Étude\n" + CLEAN, encoding="cp1252")
    with pytest.raises(ValueError, match="encoding='cp1252'"):
        read_table(path)
    check(read_table(path, covariates=COVARIATES, encoding="cp1252"))


def test_unclear_decimal_marks_are_not_guessed(read):
    grouped = SEMICOLONS.replace("1500", "1.500")
    with pytest.raises(ValueError, match=r"Row 2, column 'AMT' holds '1\.500'.*decimal=','"):
        read(grouped)
    with pytest.raises(ValueError, match=r"Row 2, column 'AMT' holds '1\.500'"):
        read(grouped.replace("70,5", "70.5"))
    check(read(grouped, covariates=COVARIATES, decimal=","))
    with pytest.raises(ValueError, match="decimals or thousands"):
        read("ID\tTIME\tDV\n1\t0\t1,234\n")


def test_comment_rows_are_announced(read):
    with pytest.warns(UserWarning, match="as comments.*'5'"):
        check(read(CLEAN.replace("\n2,0,", "\n#1,3,0,9,70.5,m\n2,0,"), covariates=COVARIATES))


def test_labels_that_look_alike_are_announced(read):
    with pytest.warns(UserWarning, match="kept apart"):
        assert len(read("id,time,dv\nRex,0,1\nrex,1,2\n")) == 2


def test_text_ids_keep_their_spelling(read):
    assert read("id,time,dv\nm10,0,1\nm2,0,2\n").ids.tolist() == ["m2", "m10"]
    assert read("id,time,dv\n1.1,0,1\n1.10,0,2\n007,0,3\n").ids.tolist() == ["1.1", "1.10", "007"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows of data"),
        ("1,0,5\n1,1,6\n", "has no header"),
        (CLEAN.replace("8.5", "8..5"), r"Row 4, column 'DV' holds '8\.\.5'"),
        (CLEAN.replace("8.5", "inf"), "Row 4, column 'DV' holds 'inf'"),
        (CLEAN.replace("8.5", "1e40"), "Row 4.*float64"),
        (CLEAN.replace("8.5", "8,5"), "Row 4 has 7 cells"),
        (CLEAN.replace("8.5", '"8.5'), "Row 4 cannot be split"),
        (CLEAN[:-8], "Row 6 has 4 cells"),
        (CLEAN.replace("1,2,", "1,,"), "Row 4, column 'TIME' is empty"),
        (CLEAN.replace("1,2,", ",2,"), "Row 4, column 'ID' is empty"),
        (CLEAN.replace("8.5,70.5", "8.5,7o.5"), "Row 4, column 'WT' holds '7o.5'"),
        (CLEAN.replace("8.5,70.5", "8.5,71"), r"Row 4.*subject 1.*varying=\['WT'\]"),
        (CLEAN.replace(",61,", ",,"), "subject 2 has no value"),
        ("NOTE,ID,TIME,DV,WT,SEX\n,1,0,5,9,m\nSum,1,1,5,9,m\n", "Row 3.*summarises"),
        (CLEAN.replace("AMT", "DV"), "both called"),
        (CLEAN.replace("ID", "Mouse"), "Name it with id="),
        (CLEAN.replace("WT", "W"), "covariates names 'WT'"),
    ],
)
def test_a_fault_is_named_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, covariates=COVARIATES)


def test_sizes_past_the_limit_are_refused(tmp_path, read, monkeypatch):
    with open(path := tmp_path / "huge.csv", "wb") as file:
        file.truncate(sources.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="at most 100 MB"):
        read_table(path)
    monkeypatch.setattr(sources, "MAX_CELLS", 3)
    with pytest.raises(ValueError, match="Padded to its longest subject"):
        read(CLEAN)


FUZZED = [
    (CLEAN, {"covariates": COVARIATES}),
    (SEMICOLONS, {"varying": ["WT"]}),
    ("time,a1,a2\n0,1,2\n1,3,<1\n", {}),
    ("id,t0,t1\na,1,2\nb,3,4\n", {}),
    ("id,date,time,dv,blq\n1,13/01/2024,8:00,1,0\n1,14/01/2024,9:30,2,1\n", {"lower": 1}),
    (
        "ID OCC TIME EVID AMT RATE ADDL II SS CMT DVID CENS MDV DV\n"
        "1 1 0 1 9 3 2 4 1 1 . 0 1 .\n1 1 4 0 0 0 0 0 0 2 1 1 0 2\n1 2 0 4 9 0 0 0 0 1 . 0 1 .\n"
        "1 2 1 0 0 0 0 0 0 2 2 0 0 3\n2 1 1 0 0 0 0 0 0 2 1 0 0 4\n",
        {"occasion": "OCC"},
    ),
]
JUNK = [
    *',;\t\n"#.0134 ',
    "",
    "-1",
    "1e308",
    "1e-320",
    "nan",
    "inf",
    "<LOQ",
    ">2",
    "8:30",
    "é",
    "²",
]
JUNK += ["2024-01-01", "101", "9" * 30, "\0", "time", "id", "1,5", "today"]


def mutate(content, rng):
    pieces = re.split(r"([,; \n])", content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(pieces))
        pieces[at if rng.random() < 0.2 else at // 2 * 2] = rng.choice(JUNK)
    return "".join(pieces)


@pytest.mark.parametrize("seed", range(len(FUZZED)))
def test_damaged_tables_give_a_result_or_our_own_error(read, seed):
    rng = random.Random(seed)
    content, options = FUZZED[seed]
    for _ in range(40):
        damaged = mutate(content, rng)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                data = read(damaged, **options)
        except ValueError as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            assert "pyro_localw2" in last.filename and "raise" in last.line, damaged
        else:
            assert np.isfinite(data.values[data.mask].numpy()).all(), damaged
