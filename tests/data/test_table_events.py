"""NONMEM's event columns."""

import pytest

pytestmark = pytest.mark.filterwarnings("error")


def test_event_columns_become_doses(read):
    data = read("""
        ID TIME EVID AMT CMT RATE ADDL II SS MDV DV
        1  0    1    100 2   50   2    12 1  1   0
        1  5    0    0   2   0    0    0  0  0   7
        1  6    0    0   2   0    0    0  0  1   99
        1  7    2    0   2   0    0    0  0  1   0
        1  30   3    0   0   0    0    0  0  1   0
        1  40   301  10  3   0    0    0  0  1   0
    """)
    events = data.doses.events
    assert data.values[data.mask].tolist() == [7]
    assert events.times.tolist() == [[0, 12, 24, 30, 40]]
    assert events.amounts.tolist() == [[100, 100, 100, 0, 10]]
    assert events.compartment.tolist() == [[1, 1, 1, 0, 2]]
    assert events.rate.tolist() == [[50, 50, 50, 0, 0]]
    assert events.steady_state.tolist() == [[True, False, False, False, False]]
    assert events.reset.tolist() == [[False, False, False, True, False]]


def test_other_names_durations_and_units(read):
    table = "id,time,dose,dur,addl,ii,dv\n1,60,100,30,1,720,.\n1,90,0,0,0,0,5\n"
    events = read(table, rename={"dose": "AMT"}, time_unit=60).doses.events
    assert events.times.tolist() == [[1, 13]]
    assert events.rate[0].tolist() == pytest.approx([200, 200])


def test_row_order_decides_a_tie(read):
    data = read("ID,TIME,AMT,DV\n1,0.1,0,1\n1,0.1,5,.\n2,0.1,5,.\n2,0.1,0,1\n")
    assert data.doses.events.observed_first.tolist() == [[True], [False]]
    assert (data.doses.events.times == data.times.double()).all()


def test_a_sample_at_an_additional_dose_is_a_trough(read):
    data = read("ID,TIME,AMT,ADDL,II,DV\n1,0,5,1,12,.\n1,0,0,0,0,1\n1,12,0,0,0,2\n")
    assert data.doses.events.observed_first.tolist() == [[False, True]]


def test_a_trough_and_a_peak_around_one_dose(read):
    data = read("ID,TIME,AMT,DV\n1,12,0,1\n1,12,5,.\n1,12,0,6\n")
    assert data.doses.events.observed_first.item()
    assert data.values.flatten().tolist() == [1, 6]
    assert data.times[0] == data.doses.events.times.item() == 12 < data.times[1] < 12.0001


CROSSOVER = """
    ID,OCC,TIME,AMT,ADDL,II,DV,WT
    1,1,0,5,9,10,.,70
    1,1,24,0,0,0,1,70
    1,2,0,7,0,0,.,71
    1,2,2,0,0,0,2,71
    2,1,24,0,0,0,3,50
    2,2,2,0,0,0,4,51
"""


def test_occasions_are_laid_end_to_end(read):
    data = read(CROSSOVER, occasion="OCC", varying=["WT"])
    events = data.doses.events
    assert data.times.tolist() == [24, 27]
    assert data.values[..., 0].tolist() == [[1, 2], [3, 4]]
    assert events.times[0].tolist() == [0, 10, 20, 25, 25]
    assert events.amounts[0].tolist() == [5, 5, 5, 0, 7]
    assert events.times[events.reset].tolist() == [25, 0, 25]
    assert data.varying["OCC"].at([24, 25]).tolist() == [[0, 1], [0, 1]]
    assert data.varying["WT"].at([24, 25]).tolist() == [[70, 71], [50, 51]]


def test_occasions_on_one_clock_do_not_reset(read):
    data = read("ID,OCC,TIME,DV\n1,1,1,1\n1,2,30,2\n", occasion="OCC")
    assert data.doses is None and data.times.tolist() == [1, 30]


def test_a_reset_may_restart_the_clock(read):
    data = read("ID,TIME,EVID,AMT,DV\n1,0,1,5,.\n1,24,0,0,1\n1,0,4,7,.\n1,2,0,0,2\n")
    assert data.times.tolist() == [24, 27]
    assert data.doses.events.times.tolist() == [[0, 25]]
    assert data.doses.events.reset.tolist() == [[False, True]]


def test_doses_listed_after_the_observations_are_no_restart(read):
    data = read("ID,TIME,EVID,AMT,DV\n1,24,0,0,1\n1,0,4,7,.\n")
    assert data.times.tolist() == [24] and data.doses.events.times.tolist() == [[0]]


def test_a_restart_without_an_occasion_is_named(read):
    with pytest.raises(ValueError, match=r"Row 4.*subject 1 starts again.*occasion="):
        read(CROSSOVER)
    with pytest.raises(ValueError, match="subject a starts again"):
        read("id,time,dv\na,0,1\na,1,2\na,0,3\na,1,4\n")
    with pytest.warns(UserWarning, match="subject a may start again"):
        read("id,time,dv\n" + "".join(f"a,{t},1\n" for t in (1, 3, 5, 2, 4, 6)))


def test_a_value_on_a_dose_row_is_announced(read):
    with pytest.warns(UserWarning, match="Row 2, column 'DV' holds '3': this is left out"):
        read("ID,TIME,AMT,DV\n1,0,5,3\n1,1,0,2\n")


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("EVID", 5, "not supported"),
        ("EVID", 10101, "not supported"),
        ("EVID", 0, "no dose"),
        ("CMT", -2, "not supported"),
        ("CMT", "depot", "named compartments"),
        ("RATE", -3, "-1 or -2"),
        ("SS", 9, r"superposition.*ignore=\['SS'\]"),
        ("SS", 1, "column II"),
        ("ADDL", 3, "column II"),
        ("ADDL", 1.5, "counts further doses"),
        ("MDV", 7, "1 for a missing value"),
        ("ADM", 2, "not supported"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(read, column, cell, message):
    with pytest.raises(ValueError, match=f"Row 2, column '({column}|AMT)'.*{message}"):
        read(f"ID,TIME,AMT,{column},DV\n1,0,5,{cell},.\n1,1,0,0,2\n")


def test_a_negative_amount_names_its_subject(read):
    with pytest.raises(ValueError, match=r"Row 2, column 'AMT'.*subject rex.*negative"):
        read("ID,TIME,AMT,DV\nrex,0,-5,.\nrex,1,0,2\n")
