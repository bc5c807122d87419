import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from benchmarks.intercepts import ROWS, TIMES, fit, intercept, study


def exact_errors(tau, noise, subjects, size=4):
    """Of the mean, the SD and the noise of a random intercept."""
    between, within = tau**2 + noise**2 / size, noise**2 * (2 / subjects / (size - 1)) ** 0.5
    of_variance = math.hypot(between * (2 / subjects) ** 0.5, within / size)
    return [(between / subjects) ** 0.5, of_variance / (2 * tau), within / (2 * noise)]


@pytest.mark.parametrize("spelling", ["free", "centred"])
def test_the_errors_are_those_of_the_closed_form(spelling):
    found = fit(intercept(spelling), study())
    table = lw.evaluate_design(found, lw.Trajectories(TIMES, subjects=50)).loc[list(ROWS[spelling])]
    assert table["se"].tolist() == pytest.approx(exact_errors(*table["estimate"][1:], 50), rel=0.06)


def test_popeds_warfarin_design():
    def oral(data):
        noise = pyro.sample("noise", dist.LogNormal(math.log(0.1), 0.5))[..., None]
        with pyro.plate("subjects", len(data)):
            cl, v, ka = (
                pyro.sample(name, dist.LogNormal(math.log(median), variance**0.5))[..., None]
                for name, median, variance in [("cl", 0.15, 0.07), ("v", 8, 0.02), ("ka", 1, 0.6)]
            )
            curve = (-cl / v * data.times).exp() - (-ka * data.times).exp()
            level = 70 * ka / (v * ka - cl) * curve
            lw.observe("c", dist.Normal(level, noise * level), data)

    design = lw.Trajectories([0.5, 1, 2, 6, 24, 36, 72, 120], subjects=32)
    table = lw.evaluate_design(lw.from_model(oral, design), design)
    rows = [(site, kind) for kind in ("median", "sd_log") for site in ("cl", "v", "ka")]
    percent = (100 * table["se"] / table["estimate"])[rows].tolist()
    assert percent == pytest.approx([4.7, 2.8, 13.9, 12.8, 15.1, 12.9], rel=0.1)


def line(data):
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))[..., None]
    slope = pyro.sample("slope", dist.Normal(0.1, 1.0))[..., None]
    with pyro.plate("subjects", len(data)):
        a = pyro.sample("a", dist.Normal(3.0, 1.0))[..., None]
        lw.observe("y", dist.Normal(a + slope * data.times, noise), data)


def test_the_best_times_for_a_slope_are_the_ends_of_their_windows():
    design = lw.Trajectories([1.5, 2.5], subjects=30, start=0.0)
    found = lw.optimise_design(
        lw.from_model(line, design), design, [(0, 2), (2, 4)], rows=["slope"]
    )
    assert found.design.times.tolist() == pytest.approx([0, 4], abs=0.1)
    assert found.efficiency == pytest.approx(16, rel=0.15)
    assert found.table.loc[("slope", "value"), "se"] == pytest.approx((2 / 30) ** 0.5 / 4, rel=0.06)


def test_power_is_that_of_a_paired_test():
    design = lw.Trajectories([0.0, 4.0], subjects=50)
    found = lw.power(lw.from_model(line, design), design, "slope")
    effect = 0.4 / 2**0.5
    assert found.power == pytest.approx(stats.norm.cdf(effect * 50**0.5 - 1.96), abs=0.03)
    assert found.needed == pytest.approx((2.8 / effect) ** 2, rel=0.08)
    assert found.table["power"][found.needed] == pytest.approx(0.8, abs=0.01)


def test_a_design_that_cannot_identify_a_row_names_it():
    design = lw.Trajectories([2.0, 2.0], subjects=30)
    with pytest.warns(UserWarning, match=r"cannot identify \['slope', \('a', 'median'\)\]"):
        table = lw.evaluate_design(lw.from_model(line, design), design, n=512)
    assert table["se"].isna().tolist() == [False, True, True, False]


@pytest.mark.parametrize("exact", [True, False])
def test_an_events_rate_is_known_by_the_number_of_events(exact):
    def survival(data):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            lw.observe("event", lw.Hazard(rate * data.times, rate if exact else None), data)

    design = lw.Trajectories([2.0], subjects=100, start=0.0)
    error = lw.evaluate_design(lw.from_model(survival, design), design)["se"].item()
    share = 1 - np.exp(-2)
    information = share if exact else 4 * (1 - share) / share
    assert error == pytest.approx((100 * information) ** -0.5, rel=0.06)


def test_a_design_may_be_plain_tensors():
    def plain(y):
        with pyro.plate("subjects", len(y)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(a, 1.0), obs=y)

    blank = torch.zeros(200)
    table = lw.evaluate_design(lw.from_model(plain, blank), blank)
    assert table["se"].tolist() == pytest.approx([0.1, 0.1], rel=0.06)
