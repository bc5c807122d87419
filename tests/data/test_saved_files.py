"""What else a saved table holds: summaries, more sheets, formulas and flags; SAS and Parquet."""

import io
import sys
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
import torch

from pyro_localw2.data import read_table
from pyro_localw2.data.reader import binary, sources

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("ids", [("1", "2"), ("Rex", "Bo")])
@pytest.mark.parametrize("names", [("Mean", "SD"), ("Geometric mean", "CV%"), ("N", "Total:")])
def test_summary_rows_are_left_out_by_name(read, ids, names):
    content = "ID,0.5,1\n{},5,4\n{},5.5,4.5\n{},6,5\n{},7%,7%\n"
    content = content.format(ids[0], names[0], ids[1], names[1])
    for source in (read, lambda x: read_table(pd.read_csv(io.StringIO(x)))):
        with pytest.warns(UserWarning, match=f"summaries.*{names[0]}"):
            data = source(content)
        assert sorted(data.values.flatten().tolist()) == [4, 5, 5, 6]


def test_summary_columns_are_left_out_by_name(read):
    with pytest.warns(UserWarning, match="columns 'Average', 'SE'"):
        data = read("time,m1,m2,Average,SE\n0,1,3,2,1\n1,2,4,3,1\n")
    assert data.ids.tolist() == ["m1", "m2"]


def test_summary_rows_and_renamed_flags_of_a_long_table(read):
    content = "ID,TIME,DV,Lost\n1,0,5,FALSE\n1,1,9,TRUE\nMean,0,5,\nMean,1,9,\n"
    with pytest.warns(UserWarning, match="summaries.*rows '4', '5'"):
        data = read(content, rename={"Lost": "MDV"})
    assert data.values[data.mask].tolist() == [5]


def test_names_and_initials_are_subjects(read):
    assert len(read("ID,1,2\nMax,5,4\nSD,6,5\nSummer,4,3\n")) == 3
    assert len(read("time,count 1,count 2\n0,5,4\n1,6,5\n")) == 2


def test_times_in_exponent_notation_name_columns(read):
    assert read("ID,5E-01,1.0E+01\n1,5,4\n").times.tolist() == [0.5, 10]


def save(path, *rows, stored=None):
    """``stored`` is the XML that takes the place of a formula's missing result."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            content = old.read(name).decode()
            for empty in ("</f><v />", "</f><v/>", "</f><v></v>") if stored else ():
                content = content.replace(empty, f"</f>{stored}")
            new.writestr(name, content)
    return path


@pytest.mark.parametrize("stored", [None, "<v>0</v>"])
def test_a_formula_with_no_stored_value_is_named(tmp_path, stored):
    rows = ["ID", "TIME", "DV"], [1, 0, 5], [1, 2, "=C2*0.8"]
    with pytest.raises(ValueError, match=r"Row 3, column 'DV'.*formula.*C2\*0\.8.*save it"):
        read_table(save(tmp_path / "a.xlsx", *rows, stored=stored))
    data = read_table(save(tmp_path / "a.xlsx", *rows, stored="<v>4</v>"))
    assert data.values.flatten().tolist() == [5, 4]


def test_such_a_formula_in_an_unread_column_is_only_announced(tmp_path):
    path = save(tmp_path / "a.xlsx", ["ID", "TIME", "DV", "log"], [1, 0, 5, "=LN(C2)"])
    with pytest.warns(UserWarning, match="column 'log'.*formula"):
        assert read_table(path).values.item() == 5


def test_a_sheet_that_is_not_read_is_announced(tmp_path):
    book = openpyxl.load_workbook(
        path := save(tmp_path / "a.xlsx", ["ID", "TIME", "DV"], [1, 0, 5])
    )
    book.create_sheet("Empty")
    book.create_sheet("Continued").append([2, 0, 6])
    book.save(path)
    with pytest.warns(UserWarning, match="and not 'Continued'. Name"):
        assert len(read_table(path)) == 1
    assert len(read_table(path, sheet="Sheet")) == 1


def test_words_in_a_column_of_flags_are_numbers():
    frame = pd.DataFrame({"MDV": ["TRUE", "false", "Yes", "N", "."], "SMOKER": ["TRUE"] * 5})
    table = sources.with_flags(sources.from_frame(frame))
    assert table.numbers(0, 0.0).tolist() == [1, 0, 1, 0, 0]
    assert table.labels(1)[1] == ["TRUE"]


STUDY = pd.DataFrame({"ID": ["a", "a", "b"], "TIME": [0.0, 1, 0], "DV": [0.0, None, 2.5]})


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", ["5.xpt", "8.XPT", "study.parquet"])
def test_sas_and_parquet_keep_zeros_and_gaps(tmp_path, name):
    path = tmp_path / name
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
        STUDY.to_parquet(path)
    else:
        write = pytest.importorskip("pyreadstat").write_xport
        write(STUDY, str(path), file_format_version=int(name[0]))
    data = read_table(path, dtype=torch.float64)
    assert data.times.tolist() == [0, 1] and data.values[data.mask].tolist() == [0, 2.5]
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="not a readable"):
        binary.read_frame(path, "utf-8-sig")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(ImportError, match=r"needs pyreadstat.*pyro-localw2\[files\]"):
        binary.read_frame(tmp_path / "study.sas7bdat", "utf-8-sig")


def test_repeated_cells_share_their_memory(tmp_path):
    rows = (f"{i // 10},{i % 10}.25,{i % 997}.5,70.5,100.0\n" for i in range(10_000))
    (path := tmp_path / "study.csv").write_text("ID,TIME,DV,WT,AMT\n" + "".join(rows))
    tracemalloc.start()
    table = sources.from_text(path, {"id"}, "utf-8", None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) == 10_000 and peak < 8 * path.stat().st_size
