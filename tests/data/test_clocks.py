"""A study's start and its table's own times survive whatever is done with the data."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.data.clocks import own_occasions, own_times


def decayed(times, rate=1.0, **options):
    return lw.solve_ode(lambda t, x, k: -k * x, [1.0], times, args=(rate,), **options)[..., 0]


@pytest.mark.parametrize("start", [0.0, [0.0, 0.5]])
@pytest.mark.parametrize(
    ("change", "rate"),
    [
        (lambda t: t.double(), 1),
        (lambda t: t.to(torch.float64).clone().contiguous().float(), 1),
        (lambda t: t[None].detach(), 1),
        (lambda t: t / 24, 24),
        (lambda t: 60 * t + 5, 1 / 60),
        (copy.deepcopy, 1),
        (lambda t: pickle.loads(pickle.dumps(t)), 1),
    ],
)
def test_a_cast_a_copy_or_another_unit_keeps_the_start(change, rate, start):
    data = lw.Trajectories([[1.0, 2.0], [1.5, 3.0]], start=start)
    expected = (data.start[..., None] - data.times).exp().flatten().tolist()
    assert decayed(change(data.times), float(rate)).flatten().tolist() == pytest.approx(
        expected, 1e-4
    )


def test_rows_take_their_starts_along_and_later_times_are_plain():
    data = lw.Trajectories([[1.0, 2.0], [1.5, 3.0], [4.0, 5.0]], start=[0.0, 0.5, 1.0])
    assert decayed(data.times[[2, 0]])[:, 0].log().tolist() == pytest.approx([-3, -1], 1e-4)
    assert decayed(data.times[:, 1:]).flatten().tolist() == [1, 1, 1]
    assert repr(data.times).startswith("tensor(") and type(data.times.exp()) is torch.Tensor


@pytest.mark.parametrize(
    "change", [lambda t: t.tolist(), lambda t: t.numpy() / 24, lambda t: t.clamp(min=0)]
)
def test_times_that_lost_their_start_are_refused_with_the_rewrite(change):
    def model(data, t0=None):
        x = lw.solve_ode(lambda t, x: -x, [[1.0]], change(data.times), t0=t0)
        return lw.observe("y", pyro.distributions.Delta(x), data)

    late, traced = lw.Trajectories([1.0, 2.0], subjects=1, start=0), pyro.poutine.trace(model)
    with pytest.raises(ValueError, match=r"start at 0, but the solver began.*t0=data.start"):
        traced(late)
    assert traced(late, 0.0)[0, 0] < 0.97 and traced(late.replace(times=[0.0, 2.0]))[0, 0] == 1


def test_what_is_corrected_in_place_is_what_is_solved():
    data = lw.Trajectories(
        [2.0, 4.0], torch.ones(1, 2, 1), doses=lw.Doses([0.0], [1.0], duration=1)
    )
    before = decayed(data.times, doses=data.doses) - decayed(data.times, t0=0.0)
    assert data.mask.all() and data.doses.events.amounts == 1
    data.doses.amounts[0], data.values[0, 0] = 3.0, torch.nan
    after = decayed(data.times, doses=data.doses) - decayed(data.times, t0=0.0)
    assert after.tolist() == pytest.approx((3 * before).tolist(), 1e-4)
    assert data.mask.sum() == 1 and data.doses.events.amounts == 3
    data.times.div_(4)
    assert data.start == 0.5


def test_a_sample_before_a_reset_belongs_to_the_next_period():
    rows = [(0, 1, 100, None), (2, 0, 0, 1), (8, 0, 0, 2), (0.5, 0, 0, 3), (1, 4, 50, None)]
    frame = pd.DataFrame([*rows, (3, 0, 0, 4)], columns=["TIME", "EVID", "AMT", "DV"])
    data = lw.read_table(frame.assign(ID=1))
    x = lw.solve_ode(lambda t, x: -0.1 * x, [0.0], data.times, doses=data.doses).flatten()
    assert x.tolist() == pytest.approx(np.exp([-0.2, -0.8, 0, -0.2]) * [100, 100, 0, 50], 1e-4)
    assert own_times(data).tolist() == [[2, 8, 0.5, 3]]


def test_the_tables_own_times_come_back_exactly():
    plan = [(0, 0, 1.0), (0, 5, None), (0, 0, 2.0), (1 / 12, 0, 3.0), (24.1, 0, 4.0)]
    rows = [(i, period, *row) for i in "ab" for period in (10, 20) for row in plan]
    frame = pd.DataFrame(rows, columns=["ID", "OCC", "TIME", "AMT", "DV"])
    data = lw.read_table(frame, occasion="OCC")[1].to(torch.float64).replace(lower=0.5)
    assert own_times(data).tolist() == [[0, 0, 1 / 12, 24.1] * 2]
    assert own_occasions(data).tolist() == [[10] * 4 + [20] * 4]


def test_small_changes_of_a_large_value_are_kept():
    hertz, day = 1e7 + 0.05 * np.arange(6), np.repeat([20240101, 20240102], 3)
    frame = pd.DataFrame({"ID": [1, 1, 1, 2, 2, 2], "TIME": [0, 1, 2] * 2, "DV": hertz})
    data = lw.read_table(frame.assign(BATCH=day, WT=70.1), covariates=["BATCH", "WT"])
    assert data.values.flatten().tolist() == hertz.tolist()
    assert data.covariates["BATCH"].diff() == 1 and data.covariates["WT"].dtype == torch.float32
    assert lw.Trajectories([0, 1], [[[1e7], [1e7 + 0.05]]]).values.diff(dim=1) > 0
