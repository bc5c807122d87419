"""Dates, durations, flagged rows and other programs' names for columns."""

from contextlib import nullcontext
from math import nan

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from pyro_localw2.data import read_table

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("name", "days"),
    [
        ("DATE", ("1", "2", "3")),
        ("DATE", ("03/14/2021", "03/15/2021", "03/16/2021")),
        ("DATE=DROP", ("03/14/2021", "03/15/2021", "03/16/2021")),
        ("DAT1", ("1-3-21", "2-3-21", "3-3-21")),
        ("DAT2", ("2021-03-14", "2021-03-15", "2021-03-16")),
        ("DAT3", ("2021-01-03", "2021-02-03", "2021-03-03")),
    ],
)
def test_dates_count_beside_numeric_times(name, days):
    table = pd.DataFrame({"ID": 1, name: days, "TIME": [8, 9.5, 10], "DV": 1})
    with pytest.warns(match="hours within these dates") if name == "DATE" else nullcontext():
        assert read_table(table).times.tolist() == [0, 25.5, 50]


def test_dates_beside_elapsed_times_are_not_counted_twice(read):
    with pytest.warns(UserWarning, match="elapsed time.*date='DATE'"):
        assert read("ID,DATE,TIME,DV\n1,1,0,5\n1,3,48,4\n").times.tolist() == [0, 48]
    assert read("ID,DAY,TIME,DV\n1,1,0,5\n1,2,24,4\n").times.tolist() == [0, 24]


@pytest.mark.parametrize("times", [("8:00", "9:00", "9:00", 25), (8, 9, 7, 23)])
def test_a_day_beside_the_clock(read, times):
    data = read("ID,DAY,TIME,DV\n1,1,{},5\n1,1,{},4\n1,2,{},1\n".format(*times))
    assert data.times.tolist() == [0, 1, times[-1]]


@pytest.mark.parametrize(
    "times",
    [
        pd.to_timedelta([0.5, 26], unit="h"),
        ["0:30", "26:00"],
        ["0 days 00:30:00", "1 days 02:00:00"],
        ["30 min", "26 h"],
        ["PT30M", "P1DT2H"],
    ],
)
def test_durations_keep_their_origin(times):
    assert read_table(pd.DataFrame({"ID": 1, "TIME": times, "DV": 1})).times.tolist() == [0.5, 26]


def test_rows_flagged_c_are_left_out(read):
    table = pd.DataFrame({"C": [None, "C", None], "ID": 1, "TIME": [1, 2, 3], "DV": [5, 999, 3]})
    with pytest.warns(UserWarning, match="Left out.*rows '1'"):
        assert read_table(table).values.flatten().tolist() == [5, 3]
    with pytest.warns(UserWarning, match="Left out.*rows '3'"):
        assert read("C,ID,TIME,DV\n.,1,1,5\nC outlier,1,2,x\n.,1,3,3\n").values.numel() == 2


def test_pmetrics_and_double_names(read):
    data = read("""
        POPDATA DEC_11
        #ID,EVID,TIME,DUR,DOSE,INPUT,OUT,OUTEQ
        1,1,0,2,100,2,.,.
        1,0,2,.,.,.,8,1
        1,0,2,.,.,.,300,2
    """)
    assert data.values.tolist() == [[[8, 300]]]
    assert data.doses.compartment.item() == 1 and data.doses.duration.item() == 2
    data = read("ID,TIME,CONC=DV,DOSE=AMT,RATE=DROP\n1,0,.,100,7\n1,2,8,0,7\n")
    assert (data.values.item(), data.doses.amounts.item(), data.doses.rate.item()) == (8, 100, 0)


@pytest.mark.parametrize(
    "columns", ["DOSE,WT", "WT,Amt (mg)", "AMT,TAU", "AMT,INF_RATE", "WT,ADDL", "WT,IGNORE"]
)
def test_a_column_that_looks_like_an_event_code_is_named(read, columns):
    table = f"ID,TIME,{columns},DV\n1,0,5,1,.\n1,1,0,0,2\n"
    (name,) = set(columns.split(",")) - {"WT", "AMT"}
    with pytest.warns(UserWarning, match="looks like an event code"):
        read(table)
    assert read(table, ignore=[name]).mask.sum() == 1


def test_interval_censoring(read):
    header = "ID,TIME,DV,CENS,LIMIT\n"
    data = read(header + "1,1,2,1,0.5\n1,2,5,0,0\n1,3,9,-1,12\n1,4,2,1,.\n")
    assert data.values.flatten().tolist() == [2, 5, 9, 2]
    assert data.lower[0, 0] == 2 and data.upper[0, 2] == 9
    assert_array_equal(data[0].limit.flatten(), [0.5, nan, 12, nan])
    assert data.replace(times=[1.0], values=None).limit is None
    with pytest.raises(ValueError, match=r"Row 2, column 'LIMIT'.*far end"):
        read(header + "1,1,2,1,3\n")
