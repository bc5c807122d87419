import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize

import pyro_localw2 as lw
from benchmarks.intercepts import intercept, log_likelihood, study


def bolus(data):
    noise = pyro.sample("noise", dist.HalfNormal(0.3))[..., None]
    with pyro.plate("subjects", len(data)):
        cl = pyro.sample("cl", dist.LogNormal((data.covariates["wt"] / 14).log(), 0.3))
        v = pyro.sample("v", dist.LogNormal(math.log(50), 0.2))
        pyro.deterministic("half_life", math.log(2) * v / cl)
        x = lw.solve_ode(
            lambda t, x, k: -k * x, [0.0], data.times, args=(cl / v,), doses=data.doses
        )
        level = x[..., 0] / v[..., None]
        lw.observe("c", dist.Normal(level, noise * level), data)


def patient(weight=70.0, levels=(16.0, 5.0)):
    values = None if levels is None else torch.tensor(levels)[None, :, None]
    return lw.Trajectories(
        [1.0, 9.0], values, doses=lw.Doses(0.0, 1000.0), covariates={"wt": [weight]}
    )


@pytest.mark.parametrize("spelling", ["centred", "noncentred"])
def test_the_likelihood_is_that_at_the_stated_values(spelling):
    found = lw.from_model(intercept(spelling), study(), {"mu": 0.3, "tau": 2.0})
    assert found.likelihood.value == pytest.approx(log_likelihood(study(), 0.3, 2.0, 1.0), abs=1e-3)
    assert found.likelihood.parameters == 0
    assert found.estimates()["se"].isna().all()


@pytest.mark.filterwarnings("error")
def test_a_model_stated_for_one_design_serves_any_other_subject(tmp_path):
    lw.from_model(bolus, patient(levels=None)).save(tmp_path / "x.fit")
    found = lw.load(tmp_path / "x.fit", bolus)
    assert found.likelihood is None and "no fitting" in repr(found)
    assert found.summary()["median"]["noise"] == pytest.approx(0.3 * 0.67449, rel=1e-4)
    cl = lw.simulate(found, patient(140.0, None), 4000, seed=0).parameters["cl"].log()
    assert (float(cl.mean()), float(cl.std())) == pytest.approx((math.log(10), 0.3), abs=0.015)
    slow = lw.probability(found, patient(140.0, None), lambda x: x.parameters["cl"] < 10, seed=0)
    assert slow.estimate == pytest.approx(0.5, abs=0.02)


def test_one_patients_modes_and_dose():
    found = lw.from_model(bolus, patient(), {"noise": 0.1})

    def cost(eta):
        cl, v = np.exp(eta) * [5, 50]
        level = 1000 / v * np.exp(-cl / v * np.array([1, 9]))
        misfit = np.square(([16, 5] - level) / (0.1 * level)) + 2 * np.log(level)
        return misfit.sum() + np.square(eta / [0.3, 0.2]).sum()

    cl, v = np.exp(optimize.minimize(cost, np.zeros(2)).x) * [5, 50]
    modes = lw.individuals(found, patient(), seed=0).modes
    right = {"cl": cl, "v": v, "half_life": math.log(2) * v / cl}
    assert {name: x.item() for name, x in modes.items()} == pytest.approx(right, rel=1e-3)
    target = lw.Target(auc=(90, 110))
    best = lw.best_dose(found, patient(), target, [400, 800, 1200], [12]).best
    assert best["amount"] == round(100 * cl / 400) * 400


def test_the_modes_are_nonmems_etas(shared_data):
    def oral(data):
        with pyro.plate("subjects", len(data)):
            cl, v, ka = (
                pyro.sample(k, dist.LogNormal(math.log(x), 0.2**0.5)) for k, x in typical.items()
            )

            def rates(t, x, ka, k):
                return torch.stack([-ka * x[..., 0], ka * x[..., 0] - k * x[..., 1]], -1)

            x = lw.solve_ode(rates, [0.0, 0.0], data.times, args=(ka, cl / v), doses=data.doses)
            level = x[..., 1] / v[..., None]
            lw.observe("c", dist.Normal(level, 0.05**0.5 * level), data)

    typical, data = {"cl": 4.0, "v": 70.0, "ka": 1.0}, lw.read_table(shared_data / "monitoring.csv")
    modes = lw.individuals(lw.from_model(oral, data), data, seed=0).modes
    etas = np.stack([(modes[name] / x).log() for name, x in typical.items()], 1)
    theirs = pd.read_csv(shared_data / "monitoring.phi", sep=r"\s+", skiprows=1).filter(like="ETA")
    assert etas == pytest.approx(theirs.to_numpy(), abs=1e-3)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"cl": 4.0}, r"\['cl'\], but the shared values are \['noise'\]"),
        ({"noise": -0.1}, "outside its support"),
        ({"noise": [0.1, 0.2]}, "2 numbers, and it has 1"),
    ],
)
def test_a_bad_value_is_named(values, words):
    with pytest.raises(ValueError, match=words):
        lw.from_model(bolus, patient(), values)
