"""Event tables, read and solved: against NONMEM, closed forms and a plain simulator."""

import io
from math import exp

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyro_localw2.data import Trajectories, read_table
from pyro_localw2.dynamics import solve_ode, solve_sde

pytestmark = pytest.mark.filterwarnings("error")


def frame(text):
    return pd.read_csv(io.StringIO("\n".join(text.split())), na_values=".")


def turnover(t, amount, made, k):
    return made - k * amount


def oral(t, y, weight):
    return [-1.5 * y[0], 1.5 * y[0] - 1.1 * (weight / 70) ** 0.75 / 20 * y[1]]


def amounts(data, made=0.0, k=0.1, **options):
    args = made, torch.full((len(data),), k, dtype=torch.float64)
    states = solve_ode(turnover, torch.zeros(1), data.times, args=args, doses=data.doses, **options)
    return states[data.mask].tolist()


def near(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_nonmems_dosing_scenarios(shared_data):
    table = pd.read_csv(shared_data / "dosing_scenarios.csv").assign(
        DV=1.0, MDV=lambda x: x.EVID > 0
    )
    first = table.groupby("ID").first()
    own = {"lag": "LAGT", "bioavailability": "BIOAV", "rate": "RAT2", "duration": "DUR2"}
    own = {name: {1: torch.tensor(first[column].to_numpy(float))} for name, column in own.items()}
    data = read_table(table)
    states = solve_ode(oral, torch.zeros(2), data.times, args=(70.0,), doses=data.doses, **own)
    found = 50 * states[..., 1:][data.mask]
    assert_allclose(found, table.NONMEM[table.EVID == 0], rtol=2e-4, atol=1e-6)


def test_nonmems_changing_weight(shared_data):
    table = pd.read_csv(shared_data / "varying_weight.csv")
    data = read_table(table, value=[], varying=["WT"], hold="next")
    states = solve_ode(
        oral, torch.zeros(2), data.times, args=(data.varying["WT"],), doses=data.doses
    )
    assert_allclose(50 * states[0, :, 1], table.NONMEM[table.EVID == 0], rtol=2e-4)


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        (
            "ID,TIME,AMT,II,ADDL,SS,DV 1,0,100,12,5,0,. 1,30,50,12,0,1,. 1,40,0,0,0,0,1",
            {},
            [50 * exp(-1) / (1 - exp(-1.2))],
        ),
        ("ID,TIME,EVID,DV 1,0,2,. 1,2,0,1", {"made": 10.0}, [100 - 100 * exp(-0.2)]),
        ("ID,TIME,EVID,AMT,CMT,DV 1,0,1,100,1,. 1,2,2,0,-1,. 1,4,0,0,1,1", {"made": 1.0}, [0]),
        (
            "ID,TIME,EVID,CMT,DV 1,0,2,1,. 1,2,0,-1,1 1,2,2,1,. 1,5,0,-1,1 1,6,0,1,1",
            {"made": 1.0, "k": 0.0},
            [2, 3, 0],
        ),
        ("ID,TIME,AMT,RATE,SS,II,DV 1,0,0,10,1,0,. 1,2,0,0,0,0,1", {}, [100 * exp(-0.2)]),
        (
            "ID,TIME,AMT,TINF,DV 1,0,100,4,. 1,2,0,0,1",
            {"bioavailability": 0.5},
            [125 * (1 - exp(-0.2))],
        ),
        (
            "ID,TIME,EVID,AMT,DV 1,0,1,100,. 1,12,1,100,. 1,1,4,50,. 1,3,0,0,1 1,14,0,0,1",
            {},
            [50 * exp(-0.2), 50 * exp(-1.3)],
        ),
        (
            "ID,TIME,DOSE,ADDL,II,OUT 1,0,100,-1,12,. 1,2,.,.,.,1 1,3,.,.,.,-99",
            {},
            [100 * exp(-0.2) / (1 - exp(-1.2))],
        ),
    ],
    ids=["SS cancels", "EVID 2", "off", "urine", "constant", "TINF", "restart", "Pmetrics"],
)
def test_closed_forms(table, options, expected):
    assert amounts(read_table(frame(table)), **options) == near(expected)


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("first", "interval"), [(0.7, 0.1), (0.0, 0.3)])
def test_samples_at_decimal_repeats_are_troughs(first, interval, dtype, compiled):
    rows = " ".join(f"1,{first + n * interval:.1f},0,0,0,1" for n in range(1, 11))
    table = frame(f"ID,TIME,AMT,II,ADDL,DV 1,{first},100,{interval},30,. {rows}")
    found = amounts(read_table(table, dtype=dtype), k=0.0, compiled=compiled)
    assert found == near([100 * n for n in range(1, 11)])


@pytest.mark.parametrize("compiled", [True, False])
def test_the_function_sees_a_restarted_clock(compiled):
    data = read_table(frame("ID,TIME,EVID,AMT,DV 1,0,4,100,. 1,2,0,0,1 1,0,4,100,. 1,2,0,0,1"))
    options = {"doses": data.doses, "compiled": compiled}
    states = solve_ode(lambda t, a: -(0.1 + 0.01 * t) * a, torch.zeros(1), data.times, **options)
    assert states.flatten().tolist() == near([100 * exp(-0.22)] * 2)


def test_an_id_used_again_is_another_subject():
    table = frame("ID,TIME,AMT,DV 1,0,100,. 1,2,0,1 2,0,100,. 2,2,0,1 1,1,50,. 1,3,0,1")
    with pytest.warns(UserWarning, match="Row 4.*another subject"):
        data = read_table(table)
    assert data.ids.tolist() == ["1", "1#2", "2"]
    assert amounts(data) == near([dose * exp(-0.2) for dose in (100, 50, 100)])
    assert len(read_table(table.sort_values("TIME"))) == 2


def test_a_subjects_start_is_its_own_and_a_doubtful_one_is_named():
    table = frame("ID,TIME,DV 1,2,1 1,4,1 1,6,1 2,0,1 2,2,1 2,4,1 2,6,1")
    joined, alone = read_table(table), read_table(table[:3])
    for data in (joined, joined[0], alone):
        with pytest.warns(UserWarning, match="t0=0"):
            assert amounts(data, 1.0, 0.0)[:3] == near([0, 2, 4])
        assert amounts(data, 1.0, 0.0, t0=data.start)[:3] == near([0, 2, 4])
    paths = solve_sde(lambda t, y: 1.0, None, torch.zeros(2, 1), joined.times, t0=joined.start)
    assert paths[joined.mask].tolist() == near([0, 2, 4, 0, 2, 4, 6])
    assert amounts(read_table(table[:3], start=0), 1.0, 0.0) == near([2, 4, 6])


def test_other_times_start_where_the_study_did():
    study = Trajectories([0.0, 2.0, 6.0], subjects=3)
    late = study.replace(times=[6.0], values=torch.ones(3, 1, 1))
    assert amounts(late[1:].to(torch.float64), 1.0, 0.0) == near([6, 6])
    with pytest.raises(ValueError, match="start=3 is after the first time of subject 0"):
        study.replace(start=3.0)


def simulate(rows, k, lag, f, rate, duration):
    """Keep a list of every dose ever given, and add up what is left of each."""
    doses, found = [], []

    def left(now, given, amount, code, trough):
        begin, amount = given + lag, amount * f
        if not code:
            arrived = begin < now or (begin == now and not (trough and lag == 0))
            return amount * exp(-k * (now - begin)) if arrived else 0
        length = duration if code == -2 else amount / (rate if code == -1 else code)
        low, high = min(begin, now), min(begin + length, now)
        return amount / length / k * (exp(-k * (now - high)) - exp(-k * (now - low)))

    for time, evid, amount, code, addl, ii, ss in rows:
        if evid == 0:
            found.append(sum(left(time, *dose) for dose in doses))
        if evid >= 3 or (evid == 1 and ss == 1):
            doses = []
        if evid in (1, 4):
            doses += [
                (time + n * ii, amount, code, n > 0) for n in range(-150 * bool(ss), addl + 1)
            ]
    return found


row = st.tuples(
    st.integers(0, 6),
    st.sampled_from([0, 0, 0, 1, 1, 1, 2, 3, 4]),
    st.integers(1, 9),
    st.sampled_from([0, 0, 0.5, 4, -1, -2]),
    st.integers(0, 3),
    st.integers(1, 5),
    st.sampled_from([0, 0, 1, 2]),
)


@settings(max_examples=40)
@given(
    st.lists(st.lists(row, min_size=1, max_size=8), min_size=1, max_size=3),
    st.sampled_from([0.0, 0.25, 2.0, 7.5]),
)
def test_random_tables_against_a_plain_simulator(subjects, lag):
    records, expected = [], []
    for subject, drawn in enumerate(subjects):
        rows, time = [], 0
        for wait, evid, *dose in [(0, 1, 1, -1, 0, 1, 0), *drawn, (3, 0)]:
            time += wait
            rows.append((time, evid, *(dose if evid in (1, 4) else [0] * 5)))
        expected += simulate(rows, 0.2, lag, 0.75, 1.5, 6.5)
        records += [(subject, 0 if x[1] else 1, *x) for x in rows]
    columns = ["ID", "DV", "TIME", "EVID", "AMT", "RATE", "ADDL", "II", "SS"]
    data = read_table(pd.DataFrame(records, columns=columns), dtype=torch.float64)
    found = amounts(data, k=0.2, lag=lag, bioavailability=0.75, rate=1.5, duration=6.5)
    assert found == near(expected)
