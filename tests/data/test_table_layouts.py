"""Where each measurement ends up: grids, channels, wide tables, times and limits."""

from math import inf, nan

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pyro_localw2.data import read_table

row = st.tuples(st.integers(1, 4), st.integers(0, 6), st.sampled_from("ab"))


@given(st.lists(row, min_size=1, max_size=25), st.booleans())
def test_every_measurement_comes_back_once(rows, replicates):
    rows = sorted(rows) if replicates else list(dict.fromkeys(rows))
    rows = [(*keys, value) for value, keys in enumerate(rows)]
    data = read_table(pd.DataFrame(rows, columns=["ID", "TIME", "DVID", "DV"]))
    times = data.times.expand(data.mask.shape[:2])
    found = [
        (data.ids[n], times[n, t].item(), data.channels[d], data.values[n, t, d].item())
        for n, t, d in data.mask.nonzero().tolist()
    ]
    assert sorted(found) == sorted(rows)


@pytest.mark.parametrize(
    ("schedules", "times"),
    [
        ([[0, 1, 2], [0, 2], [1, 2]], [0, 1, 2]),
        ([[0, 1, 2, 3, 4, 5], [0], [0], [0]], [0, 1, 2, 3, 4, 5]),
        ([[1, 2], [3], [4, 5]], [[1, 2], [3, 3], [4, 5]]),
        ([[1, 1, 2], [1, 2]], [1, 1, 2]),
    ],
)
def test_a_common_schedule_shares_one_grid(schedules, times):
    rows = [(subject, t, 1.0) for subject, own in enumerate(schedules) for t in own]
    assert read_table(pd.DataFrame(rows, columns=["id", "time", "y"])).times.tolist() == times


def test_a_subject_without_measurements_stays(read):
    data = read("ID,TIME,AMT,DV\n1,1,0,5\n2,7,10,.\n3,2,0,6\n4,3,0,7\n")
    assert data.mask.flatten().tolist() == [True, False, True, True]
    assert data.times.flatten().tolist() == [1, 7, 2, 3]


def test_channels_come_from_columns_or_compartments(read):
    wide = read("id,time,a,b\n1,0,1,2\n1,1,3,\n", value=["b", "a"])
    long = read("id,time,cmt,dv\n1,0,3,1\n1,1,3,3\n1,0,2,2\n")
    assert wide.channels == ("b", "a") and long.channels == ("2", "3")
    for data in (wide, long):
        assert_array_equal(data.values, [[[2, 1], [nan, 3]]])


def test_a_design_needs_no_values(read):
    design = read("ID,TIME,AMT\n1,0,5\n1,1,0\n1,2,0\n", value=[])
    assert design.values is None and design.times.tolist() == [1, 2]


def test_rows_are_selected_and_placeholders_dropped(read):
    table = "id,time,dv,arm,part\n1,0,-99,A,1.0\n1,1,2,A,1\n2,0,3,B,1\n3,0,4,a,2\n"
    data = read(table, where={"ARM": ["a"], "part": 1}, missing=[-99])
    assert_array_equal(data.values, [[[nan], [2]]])
    with pytest.raises(ValueError, match="never holds 'C', only 'A', 'B'"):
        read(table, where={"arm": "C"})


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("hours,rat1,rat2\n0,1,3\n0.5,2,\n", {}),
        (
            "Date,1 May,,\nhours,rat1,rat2,mean\n0,1,3,2\n0.5,2,,2\n",
            {"ignore": ["mean"], "time": "hours"},
        ),
        ("time,rat1,rat2\n30,2,\n0,1,3\n", {"time_unit": 60}),
        (
            "rat1,t,rat2,notes\n1,0,3,x\n2,0.5,,y\n",
            {"time": "t", "value": ["rat1", "rat2"], "wide": True},
        ),
        ("id,0,0.5\nrat1,1,2\nrat2,3,\n", {}),
        ("rat;0 h;0,5 h;sex\nrat1;1;2;f\nrat2;3;;m\n", {"id": "rat", "covariates": ["sex"]}),
    ],
)
def test_wide_tables(read, content, options):
    data = read(content, **options)
    assert data.ids.tolist() == ["rat1", "rat2"] and data.times.tolist() == [0, 0.5]
    assert_array_equal(data.values[..., 0], [[1, 2], [3, nan]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("mouse,time,volume\n1,0,5\n", "wide=True"),
        ("mouse,day 1,day 2\n1,4,5\n", "id='mouse'.*time='mouse'"),
        ("time,a1,a2\n0,1,2\n1,3,oops\n", "Row 3, column 'a2' holds 'oops'"),
        ("time,a1,a2\n0,1,2\n#REF!,3,4\n2,5,6\n", "Row 3, column 'time' holds '#REF!'"),
        ("time,a1,,a3\n0,1,2,3\n", "unnamed 3"),
    ],
)
def test_a_doubtful_wide_table_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("first", "second", "options", "elapsed"),
    [
        ("2024-02-28 08:00", "2024-03-01T09:30:00", {}, 49.5),
        ("2024-03-31T00:00+01:00", "2024-03-31T04:00+02:00", {}, 3),
        ("28/02/2024 8:00", "01/03/2024 9:30", {}, 49.5),
        ("2/28/2024 11:00 AM", "2/28/2024 12:30 PM", {}, 1.5),
        ("28 Feb 2024", "1 Mar 2024", {"time_unit": "d"}, 2),
        ("01/02/2024", "02/02/2024", {"date_format": "%m/%d/%Y", "time_unit": "d"}, 31),
        ("8:00", "9:30:30", {"time_unit": "min"}, 90.5),
    ],
)
def test_dates_count_from_the_first_row(read, first, second, options, elapsed):
    assert read(f"id,time,dv\n1,{first},1\n1,{second},2\n", **options).times.tolist() == [
        0,
        elapsed,
    ]


def test_dates_beside_clock_times_and_in_dataframes(read):
    assert read("ID,DATE,TIME,DV\n1,2,1:00,2\n1,1,22:00,1\n").times.tolist() == [0, 3]
    for times in (pd.to_datetime(["2024-01-01", "2024-01-03"]), pd.to_timedelta([0, 2], unit="D")):
        assert read_table(pd.DataFrame({"id": 1, "time": times, "dv": 1})).times.tolist() == [0, 48]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("01/02/2024", "02/02/2024", "Row 2.*date_format='%d/%m/%Y' or '%m/%d/%Y'"),
        ("2024-02-28", "2024-02-30", "Row 3.*'2024-02-30'"),
        ("2024-02-28", "today", "Row 3.*'today'"),
        ("23:00", "1:00", "Row 3.*midnight"),
    ],
)
def test_doubtful_dates_are_refused(read, first, second, message):
    with pytest.raises(ValueError, match=message):
        read(f"id,time,dv\n1,{first},1\n1,{second},2\n")


def test_epoch_seconds_keep_their_resolution(read):
    data = read("id,time,dv\n1,1700000000,1\n1,1700000001,2\n")
    assert data.times.diff().item() == 1 and data.values.dtype == torch.float32


@pytest.mark.parametrize(
    ("header", "above", "below", "options"),
    [
        ("DV", "3", "<0.5", {}),
        ("DV", "3", "BLQ", {"lower": 0.5}),
        ("DV", "3", "0.1", {"lower": {"dv": 0.5}}),
        ("DV,LLOQ", "3,0.5", "<LOQ,0.5", {}),
        ("DV,CENS", "3,0", "0.5,1", {}),
        ("DV,BLQ,LOQ", "3,0,.", "0,1,0.5", {}),
    ],
)
def test_a_limit_censors_and_holds_for_all_subjects(read, header, above, below, options):
    data = read(f"ID,TIME,{header}\n1,1,{above}\n2,1,{below}\n", **options)
    assert data.values.flatten().tolist() == [3, 0.5]
    assert data.lower.flatten().tolist() == [0.5, 0.5] and data.upper is None


def test_a_limit_that_was_inferred_never_censors_a_measured_value(read):
    data = read("ID,TIME,DV\n1,1,<2\n1,2,>9\n2,1,1\n2,2,5\n")
    assert data.values.flatten().tolist() == [2, 9, 1, 5]
    assert data.lower.flatten().tolist() == [2, 2, -inf, 2]
    assert data.upper.unique().tolist() == [9]


def test_a_limit_stays_in_its_channel(read):
    data = read("ID,TIME,DVID,DV,CENS\n1,1,1,2,-1\n1,1,2,7,0\n")
    assert data.upper.flatten().tolist() == [2, inf]


def test_an_unknown_limit_is_asked_for(read):
    with pytest.raises(ValueError, match=r"Row 3, column 'DV' holds '<LOQ'.*lower="):
        read("ID,TIME,DV\n1,1,3\n1,2,<LOQ\n")


def test_a_varying_covariate_keeps_its_changes(read):
    data = read("ID,TIME,DV,WT\n1,4,1,72\n1,0,1,70\n1,2,1,.\n1,6,1,72\n2,2,1,50\n", varying=["WT"])
    assert data.varying["WT"].at([0, 3, 4, 9]).tolist() == [[70, 70, 72, 72], [50] * 4]
    assert data.varying["WT"].times.shape == (2, 2)
