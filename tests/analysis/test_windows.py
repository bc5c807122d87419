"""Areas, peaks and troughs against closed forms, whatever times the design has."""

import math
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_localw2 as lw
from pyro_localw2.analysis.running import running


def bolus(data, lagged=False):
    gain = pyro.param("gain", torch.tensor(1.0))
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(-1.6, 0.3))
        args, lag = (k * 1, data.varying.get("renal", 1.0)), 10 * k if lagged else None
        x = lw.solve_ode(
            lambda t, x, k, r: -k * r * x, [0.0], data.times, args=args, doses=data.doses, lag=lag
        )
        lw.observe("y", dist.Normal(gain * x, 0.01), data)


@pytest.fixture(scope="module")
def fit(at_prior):
    values = 100 * torch.exp(-torch.tensor([[0.15], [0.2], [0.3]]) * torch.tensor([1.0, 4.0]))
    data = lw.Trajectories([1.0, 4.0], values[..., None], doses=lw.Doses(0.0, 100.0))
    return at_prior(bolus, data, guide=lw.AutoGaussianPopulation(bolus))


def close(values):
    return pytest.approx(np.asarray(values), rel=1e-3)


@settings(max_examples=8)
@given(
    st.lists(st.integers(0, 400), min_size=1, max_size=5),
    st.sampled_from([12.0, 0.1, 7.3]),
    st.booleans(),
)
def test_a_dosing_interval_has_its_own_dose_and_not_the_next(fit, tenths, interval, troughs):
    doses = lw.Doses(0.0, 100.0, additional=9, interval=interval, observed_first=troughs)
    design = lw.Trajectories([x / 10 for x in sorted(tenths)], doses=doses, subjects=1)
    cohort = lw.simulate(fit, design, 4, seed=0)
    k, window = cohort.parameters["k"].double(), (2 * interval, 3 * interval)
    fall = (-k * interval).exp()
    peak = 100 * (1 + fall + fall**2)
    assert cohort.peak(*window).numpy() == close(peak)
    assert cohort.trough(*window).numpy() == close(peak * fall)
    assert cohort.auc(*window).numpy() == close(peak * (1 - fall) / k)


def test_a_dose_that_arrives_at_each_subjects_own_time(at_prior):
    data = lw.Trajectories([1.0, 9.0], torch.ones(2, 2, 1), doses=lw.Doses(0.0, 100.0))
    cohort = lw.simulate(at_prior(bolus, data, kwargs={"lagged": True}), data, 30, seed=0)
    k = cohort.parameters["k"].double()
    assert cohort.auc(0, 500).numpy() == close(100 / k)
    assert cohort.peak().numpy() == close([100] * 30)


def test_a_window_without_an_end_follows_the_curve_until_it_vanishes(fit, at_prior):
    design = lw.Trajectories([1.0], doses=lw.Doses([0.0, 90.0], [100.0, 300.0]), subjects=1)
    cohort = lw.simulate(fit, design, 4, seed=0)
    design.doses.amounts.mul_(2)  # a cohort is of the design as it was
    assert cohort.auc(0, math.inf).numpy() == close(400 / cohort.parameters["k"])
    assert cohort.peak(0, math.inf).numpy() == close([300] * 4)
    with pytest.raises(ValueError, match="must be times"):
        cohort.auc(math.nan, 3)

    def level(data):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("own", dist.LogNormal(0.0, 0.3))[..., None]
            lw.observe("y", dist.Normal(own + 0 * data.times, 0.1), data)

    data = lw.Trajectories([0.0, 2.0], torch.ones(2, 2, 1))
    with pytest.raises(ValueError, match="has not vanished"):
        lw.simulate(at_prior(level, data), data).auc(0, math.inf)


def test_a_window_far_from_time_zero(fit):
    doses, window = lw.Doses([1.7e9, 1.7e9 + 12], 100.0), (1.7e9, 1.7e9 + 12)
    cohort = lw.simulate(fit, lw.Trajectories([1.7e9 + 1], doses=doses, subjects=1), 3, seed=0)
    assert cohort.trough(*window).numpy() == close(100 * (-12 * cohort.parameters["k"]).exp())
    with pytest.raises(ValueError, match="too coarse for so short a window"):
        lw.simulate(fit, lw.Trajectories([1.7e9], doses=doses, subjects=1)).auc(*window)


def test_a_cohort_without_its_model_does_not_count_the_next_dose(fit):
    design = lw.Trajectories(torch.arange(25.0), doses=lw.Doses([0.0, 12.0], 100.0), subjects=1)
    cohort = pickle.loads(pickle.dumps(lw.simulate(fit, design, 4, seed=0)))
    assert cohort.peak(0, 11).numpy() == close([100] * 4)
    with pytest.raises(ValueError, match="at 12 has a dose that the window leaves out"):
        cohort.trough(0, 12)


def test_a_model_of_shared_times_has_its_peak_between_them(at_prior):
    def oral(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(-1.0, 0.3))
            lw.observe("y", dist.Normal(data.times * torch.outer(-k, data.times).exp(), 0.1), data)

    data = lw.Trajectories([0.0, 24.0], torch.zeros(2, 2, 1))
    cohort = lw.simulate(at_prior(oral, data), data, 7, seed=0)
    k = cohort.parameters["k"].double()
    assert cohort.peak().numpy() == close(1 / (math.e * k))
    assert cohort.auc(0, 200).numpy() == close(1 / k**2)


def test_a_model_that_counts_its_times_is_joined_by_lines(at_prior):
    def steps(data):
        with pyro.plate("subjects", len(data)):
            step = pyro.sample("step", dist.LogNormal(0.0, 0.3))[..., None]
            lw.observe("y", dist.Normal(step * torch.ones_like(data.times).cumsum(-1), 0.1), data)

    data = lw.Trajectories([0.0, 2.0, 4.0], torch.ones(2, 3, 1))
    cohort = lw.simulate(at_prior(steps, data), data, 3, seed=0)
    for each in (cohort, pickle.loads(pickle.dumps(cohort))):
        assert each.auc(1, 3).numpy() == close(4 * cohort.parameters["step"])
        with pytest.raises(ValueError, match="from 0 to 12 is not within the design's times"):
            each.auc(0, 12)


def table(rows, **options):
    frame = pd.DataFrame(rows, columns=["ID", "OCC", "TIME", "EVID", "AMT", "DV", "renal"])
    return lw.read_table(frame, varying=["renal"], **options)


@pytest.fixture(scope="module")
def crossover():
    rows = []
    for occasion, dose, renal in (("a", 100, 1.0), ("b", 50, 0.5)):
        rows += [(7, occasion, 0, 1, dose, None, renal)]
        rows += [(7, occasion, t, 0, 0, dose * math.exp(-0.2 * renal * t), renal) for t in (2.1, 8)]
    return table(rows, occasion="OCC")


def test_a_window_is_on_the_clock_of_its_occasion(fit, crossover):
    cohort = lw.simulate(fit, crossover, 3, seed=0)
    k = cohort.parameters["k"].double()
    assert cohort.times[0].tolist() == [2.1, 8, 2.1, 8]
    assert cohort.auc(0, 24, occasion="a").numpy() == close(-100 * (-24 * k).expm1() / k)
    assert cohort.trough(occasion="b").numpy() == close(50 * (-4 * k).exp())
    assert cohort.peak().numpy() == close(100 * (-2.1 * k).exp())
    with pytest.raises(ValueError, match=r"\['a', 'b'\]. Where the clock restarts"):
        cohort.auc(0, 24)


def test_a_forecast_goes_on_with_the_last_occasion_and_its_covariates(fit, crossover):
    design = lw.Trajectories([10.0, 14.0], varying={"renal": lw.Stepwise([12], [2.0])}, subjects=1)
    future = lw.forecast(fit, crossover, design.replace(doses=lw.Doses(13.0, 10.0)), draws=32)
    assert future.times.tolist() == [[10, 14]] and future.now.tolist() == [8]
    later = 50 * math.exp(-1.2 - 0.8) + 10 * math.exp(-0.4)
    assert future.mean.flatten().numpy() == close([50 * math.exp(-1), later])


def test_one_subjects_doses_do_not_decide_what_anothers_replace(fit):
    data = lw.Trajectories([5.0], torch.full((2, 1, 1), 100 / math.e), doses=lw.Doses(0.0, 100.0))
    design = lw.Trajectories([10.0], doses=lw.Doses([[5.0], [0.0]], 10.0), ids=["b", "a"])
    means = lw.forecast(fit, data.replace(ids=["a", "b"]), design, draws=32).mean.flatten()
    assert means.numpy() == close([10 / math.e**2, 100 / math.e**2 + 10 / math.e])
    with pytest.raises(ValueError, match="Subject a has another row in the design"):
        lw.forecast(fit, data.replace(ids=["a", "c"]), design)


def test_a_value_is_named_by_the_tables_own_time(fit, crossover):
    with running(fit, crossover, 0) as fitted:
        assert fitted.study().locate(0, 2, 0).endswith("subject 7 at time 2.1 of occasion b")


@pytest.mark.parametrize("hold", ["previous", "next"])
def test_a_regimen_follows_the_last_row_at_the_latest_covariate(fit, hold):
    rows = [(1, 1, 0, 1, 100, None, 1), (1, 1, 5, 0, 0, 100 / math.e, 1)]
    patient = table([*rows, (1, 1, 30, 2, 0, None, 0.25)], hold=hold, ignore=["OCC"])
    best = lw.best_dose(fit, patient, lw.Target(trough=(1, None)), [100], [12], n=32).best
    assert [best["trough"], best["auc"]] == close([100 / math.expm1(0.6), 2000])


def test_a_regimen_follows_a_time_that_was_corrected_in_place(fit):
    patient = table([(1, 1, 0, 1, 100, None, 1), (1, 1, 2, 0, 0, 100 / math.e, 1)], ignore=["OCC"])
    patient.times[..., 0] = 5
    best = lw.best_dose(fit, patient, lw.Target(peak=(1, None)), [100], [12], doses=1, n=32).best
    assert best["peak"] == close(100 + 100 / math.e)
