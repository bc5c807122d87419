import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import pyro_localw2 as lw

LATER = lw.Trajectories([10.0], subjects=1)


def test_a_new_regimen(at_prior):
    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(-1.0, 0.3))
            amount = lw.solve_ode(
                lambda t, y, k: -k * y, torch.zeros(1), data.times, args=(k,), doses=data.doses
            )
            lw.observe("amount", dist.Normal(amount, 0.1), data)

    data = lw.Trajectories([1.0, 2.0], torch.rand(8, 2, 1), doses=lw.Doses(0.0, 1.0))
    design = lw.Trajectories([5.0], doses=lw.Doses([0.0, 3.0], [[10.0], [20.0]]))
    cohort = lw.simulate(at_prior(model, data), design, 1001, seed=0)
    k, dose = cohort.parameters["k"], 10 * (1 + cohort.rows)
    assert_close(cohort.predictions[:, 0, 0], dose * ((-5 * k).exp() + (-2 * k).exp()))
    assert (cohort.values - cohort.predictions).std() == pytest.approx(0.1, rel=0.1)
    assert cohort.rows[:3].tolist() == [0, 1, 0] and k.log().std() == pytest.approx(0.3, rel=0.1)


@pytest.mark.filterwarnings("error")
def test_a_probability_and_its_interval(boot):
    truth = stats.norm.sf(14, 12, math.hypot(0.5, 3))
    found = lw.probability(boot, LATER, lambda c: c.predictions[:, 0, 0] > 14, seed=0)
    assert found.low < min(truth, found.estimate) and max(truth, found.estimate) < found.high
    assert 0.06 < found.high - found.low < 0.25 and found.unsolved == 0
    alone = lw.probability(boot.fit, LATER, lambda c: c.predictions[:, 0, 0] > 14, seed=0)
    assert alone.estimate == found.estimate and math.isnan(alone.low)


def test_a_rare_event_is_called_extrapolation(boot):
    with pytest.warns(UserWarning, match="extrapolation.* 1 in 80"):
        found = lw.probability(boot, LATER, lambda c: c.values > 100, 1000)
    assert found.estimate == found.low == 0 < found.high


def test_an_unsolved_draw_is_no_survivor(at_prior):
    """y' = k y^2 from 1 ends at time 1/k, and the solver then holds a finite value."""

    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.3))
            y = lw.solve_ode(
                lambda t, y, k: k * y * y, torch.ones(1), data.times, args=(k,), t0=0.0
            )
            lw.observe("y", dist.Normal(y, 0.1), data)

    fit = at_prior(model, lw.Trajectories([0.1], 1 + torch.rand(20, 1, 1)))
    design = lw.Trajectories([1.0], subjects=1)
    with pytest.warns(UserWarning, match="could not be solved"):
        cohort = lw.simulate(fit, design, 400, seed=0)
        found = lw.probability(fit, design, lambda c: c.values[:, 0, 0] < -5, 400, seed=0)
    assert (cohort.failed == (cohort.parameters["k"] > 1)).float().mean() > 0.99
    assert torch.equal(cohort.values.isnan().flatten(), cohort.failed)
    assert found.estimate == found.unsolved == pytest.approx(0.5, abs=0.08)


def test_an_event_must_be_one_boolean_each(lines):
    for event in (lambda c: c.values[:, 0, 0], lambda c: c.values > 0):
        with pytest.raises(ValueError, match="one boolean for each of the 50"):
            lw.probability(lines.fit, lines.data, event, 50)


def test_every_feature_at_once(clinic):
    design = lw.Trajectories([1.0], covariates={"weight": [70.0]}, channels=clinic.data.channels)
    cohort = lw.simulate(clinic.fit, design, 2000, seed=0)
    assert cohort.channels == clinic.data.channels
    assert_close(cohort.predictions[..., 1], 2 * cohort.predictions[..., 0])
    assert cohort.parameters["fast"].mean() == pytest.approx(0.3, abs=0.03)
    with pytest.raises(ValueError, match=r"conditional on .'weight'."):
        lw.simulate(clinic.fit, LATER)
