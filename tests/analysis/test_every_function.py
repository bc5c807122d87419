"""What must not matter to any function that takes a fit and data.

The subjects have hardly any spread or noise, so each function has a closed form to reach. Each
property changes the circumstances, and then asks a function for its answer again.
"""

import html
import inspect
import math
import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

NOISE, TIMES, FACTORS = 0.004, (0.7, 2.1, 8.3), {"f": 1.0, "m": 1.5, "x": 0.6}


def plainly(t, x, k, half):
    return -2 * half * k * x


def in_place(t, x, k, half):
    def drain(rates, amount):
        rates[0] -= amount

    rates = torch.zeros_like(x)
    view = rates[:1]
    k *= half
    drain(view, k * x[0])
    drain(rates, k * x[0])
    return rates


def model(data, spelling="plainly", compiled=True):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(math.log(0.1), NOISE))
        weight = data.covariates["WT"]
        k = k * weight / weight.median() * torch.tensor([*FACTORS.values()])[data.covariates["SEX"]]
        options = {"args": (k, 0.5), "doses": data.doses, "compiled": compiled}
        x = lw.solve_ode(globals()[spelling], [0.0], data.times.double(), **options)
        lw.observe("y", dist.LogNormal(x.log(), NOISE), data)


def rows_of(periods=1):
    rng, rows = np.random.default_rng(0), []
    for i, weight in enumerate([40, 50, 55, 60, 70, 75, 85, 100, 120]):
        sex, dose = "fmx"[i % 3], 100 + 10 * i
        k = 0.1 * weight / 70 * FACTORS[sex]
        own = k * rng.lognormal(0, NOISE)
        for period in range(1, periods + 1):
            rows.append((f"p{i}", period, 0, dose, None, weight, sex, k, dose))
            for t in TIMES:
                value = dose * rng.lognormal(-own * t, NOISE)
                rows.append((f"p{i}", period, t, 0, value, weight, sex, k, dose))
    return pd.DataFrame(rows, columns="ID OCC TIME AMT DV WT SEX k given".split())  # noqa: SIM905


def read(rows):
    return lw.read_table(rows, covariates=["WT", "SEX"], occasion="OCC")


def near(values):
    return pytest.approx(np.asarray(values, dtype=float).ravel().tolist(), rel=0.03)


def flat(values):
    return np.asarray(values, dtype=float).ravel().tolist()


def simulate(fit, data, truth, _):
    cohort, first = lw.simulate(fit, data, seed=0), truth.groupby("ID").first()
    assert flat(cohort.times) == flat(truth.TIME) and flat(cohort.predictions) == near(truth.DV)
    assert flat(cohort.auc(0, 500, occasion=1)) == near(first.given / first.k)


def probability(fit, data, truth, _):
    expected = torch.tensor(truth.DV.to_numpy()).view(len(data), -1, 1)

    def wrong(cohort):
        return ((cohort.predictions / expected[cohort.rows] - 1).abs() > 0.04).any(1)

    assert lw.probability(fit, data, wrong, 50, seed=0).estimate == 0


def rare_probability(fit, data, truth, _):
    subject = truth[data.ids[0] == truth.ID].iloc[-1]
    limit = subject.given * math.exp(-subject.k * subject.TIME * fit.summary()["median"]["k"] / 0.1)
    found = lw.rare_probability(
        fit, data[0], lambda x: x.predictions[:, -1, 0] - limit, solves=20_000
    )
    assert found.estimate == pytest.approx(0.5, abs=0.05)


def individuals(fit, data, truth, _):
    people = lw.individuals(fit, data, draws=32, seed=0)
    assert people.ids.tolist() == truth.ID.unique().tolist()
    assert flat(people.summary().k) == near([0.1] * len(data))
    assert flat(people.predict(data[torch.arange(len(data)).flip(0)]).mean(0)) == near(truth.DV)


def residuals(fit, data, truth, _):
    table = lw.residuals(fit, data, n=100)
    joined = truth.merge(table, left_on=["ID", "OCC", "TIME"], right_on=["id", "occasion", "time"])
    assert len(joined) == len(truth) and flat(joined.pred) == near(joined.DV)


def predictive_check(fit, data, truth, _):
    points = lw.predictive_check(fit, data, 40, level=0.95, seed=0).points
    keys = ["subject", "occasion", "time"]
    assert len(truth.merge(points, left_on=["ID", "OCC", "TIME"], right_on=keys)) == len(truth)
    assert points.inside.mean() > 0.6


def goodness_of_fit(fit, data, truth, _):
    found = lw.goodness_of_fit(fit, data, 3, seed=0)
    assert found.loss < found.null.max() + 3


def identifiability(fit, data, truth, _):
    # Each value tells log k with an error of NOISE / (k t).
    left = lw.identifiability(fit, data).table.iloc[0, 0]
    information = (truth.k * truth.TIME).pow(2).groupby(truth.ID).sum()
    spread = (fit.summary().sd_log["k"] / NOISE) ** 2
    total = (information / (1 + spread * information)).sum()
    assert left == pytest.approx((1 + total) ** -0.5, rel=0.2)  # it is a Monte Carlo figure


def forecast(fit, data, truth, _):
    future, first = lw.forecast(fit, data, [9.1], draws=32), truth.groupby("ID").first()
    assert flat(future.times) == near([9.1] * len(data)) and flat(future.now) == [8.3] * len(data)
    assert flat(future.mean) == near(first.given * np.exp(-9.1 * first.k))


def best_dose(fit, data, truth, _):
    subject = truth.iloc[0]
    best = lw.best_dose(fit, data[0], lw.Target(peak=(0, None)), [10], [6], doses=1, n=32).best
    assert [best["peak"]] == near(10 + subject.given * math.exp(-8.3 * subject.k))


def attainment(fit, data, truth, _):
    rates = truth.groupby("ID").k.first()
    target = lw.Target(auc=(9.7 / rates.iloc[0], 10.3 / rates.iloc[0]), also=lambda x: x.rows == 0)
    assert [lw.attainment(fit, data, target, [10], [6], n=32).best["probability"]] == near(
        1 / len(data)
    )


def bootstrap(fit, data, truth, _):
    refits = lw.bootstrap(fit, data, 3, steps=5, seed=0, progress=False).refits
    assert [x.summary()["median"]["k"] for x in refits] == near([0.1] * 3)


def cross_validate(fit, data, truth, _):
    folds = lw.cross_validate(fit, data, 2, steps=5, draws=32, seed=0, progress=False)
    expected = -np.log(NOISE * truth.DV).groupby(truth.ID).sum()
    assert (folds.log_likelihood.numpy() > expected - 60).all()


def select_covariates(fit, data, truth, _):
    effects = lw.select_covariates(fit, data, ["WT"], log=["WT"]).table.effect
    assert abs(effects[0]) < 0.05


def error_of_the_median(fit, truth):
    """As in `identifiability`, of log k."""
    information = (truth.k * truth.TIME / NOISE).pow(2).groupby(truth.ID).sum()
    return (1 / (1 / information + fit.summary().sd_log["k"] ** 2)).sum() ** -0.5


def evaluate_design(fit, data, truth, _):
    error = lw.evaluate_design(fit, data, n=512).se["k", "median"]
    assert error == pytest.approx(0.1 * error_of_the_median(fit, truth), rel=0.2)


def power(fit, data, truth, _):
    table = lw.power(fit, data, ("k", "median"), null=0.09, subjects=[len(data)]).table
    assert table.se.item() == pytest.approx(0.1 * error_of_the_median(fit, truth), rel=0.2)


def optimise_design(fit, data, truth, _):
    held = [(float(x), float(x)) for x in torch.atleast_2d(data.times)[0]]
    simulate(fit, lw.optimise_design(fit, data, held).design, truth, _)


def profile(fit, data, truth, _):
    found = lw.profile(fit, data, ("k", "median"))
    assert [found.low, found.high] == near([0.1, 0.1])


def posterior(fit, data, truth, _):
    assert [lw.posterior(fit, data, draws=100, seed=0).draws["k", "median"].mean()] == near(0.1)


def report(fit, data, truth, folder):
    lw.report(fit, data, folder / "report.html")
    text = html.unescape((folder / "report.html").read_text(encoding="utf-8"))
    assert "0.7 to 8.3" in text and f"of {truth.given.min()} to {truth.given.max()}" in text


QUICK = [simulate, probability, individuals, residuals, predictive_check, goodness_of_fit]
QUICK += [identifiability, forecast, best_dose, attainment]
SLOW = [rare_probability, bootstrap, cross_validate, select_covariates, report]
SLOW += [evaluate_design, power, optimise_design, profile, posterior]
OF_AN_SDE = {"assimilate", "feedback_policy"}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    path = tmp_path_factory.mktemp("every") / "study.fit"
    with pyro.get_param_store().scope():
        guide = lw.AutoGaussianPopulation(model)
        lw.fit(model, read(rows_of()), guide=guide, seed=0, progress=False).save(path)
    return lw.load(path, model)


def ask(function, fit, folder, *, company=False, clocks=False, stale=False, spelled=False):
    pick, rows = random.Random(function.__name__), rows_of(1 + clocks)
    if company:  # with another median weight, and other codes
        others = [f"p{i}" for i in (1, 2, 4, 5, 7, 8)]
        rows = rows[rows.ID.isin([*pick.sample(others[:2], 1), *others[3:]])]
    data = read(rows.assign(AMT=rows.AMT / (1 + stale)))
    if stale:
        lw.simulate(fit, data)
        data.doses.amounts.numpy()[:] *= 2
    fit.kwargs = {"spelling": "in_place" if spelled else "plainly"}
    function(fit, data, rows.dropna(subset="DV").reset_index(drop=True), folder)


def test_no_function_is_left_out():
    functions = {x: getattr(lw, x) for x in lw.__all__ if inspect.isfunction(getattr(lw, x))}
    arguments = {name: [*inspect.signature(x).parameters] for name, x in functions.items()}
    taking = {
        k for k, x in arguments.items() if x[0] == "fit" and {"data", "design", "patient"} & {*x}
    }
    assert taking == {x.__name__ for x in QUICK + SLOW} | OF_AN_SDE


@pytest.mark.parametrize("function", QUICK)
@pytest.mark.parametrize("change", ["company", "clocks", "stale", "spelled"])
def test_each_change_alone(fit, function, change, tmp_path):
    ask(function, fit, tmp_path, **{change: True})


@pytest.mark.parametrize("function", SLOW)
def test_all_changes_at_once(fit, function, tmp_path):
    other = function not in (bootstrap, profile, posterior)  # which take only the study itself
    ask(function, fit, tmp_path, company=other, clocks=other, stale=True, spelled=True)


def drifting(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(0.0, NOISE), infer={"keep_prior": True})
        weight, push = data.covariates["WT"], data.covariates["push"]
        gain = (
            k * weight / weight.median() * torch.tensor([*FACTORS.values()])[data.covariates["SEX"]]
        )

        def drift(t, x, gain, push):
            rates = torch.zeros_like(x)
            view = rates[:1]
            view += gain * push
            return rates

        x = lw.solve_sde(
            drift, lambda *_: NOISE, [0.0], data.times.double(), args=(gain, push), dt=0.5
        )
        lw.observe("y", dist.Normal(x, 1.0), data)


def test_all_changes_at_once_to_the_functions_of_an_sde(at_prior):
    def subjects(weights, sexes):
        covariates = {"WT": weights, "SEX": [*sexes], "push": [1.0] * len(sexes)}
        return lw.Trajectories(
            [1.0, 2.0], torch.ones(len(sexes), 2, 1), covariates=covariates, start=0
        )

    fit, one = at_prior(drifting, subjects([40.0, 70, 140], "fmx")), subjects([70.0], "m")
    lw.simulate(fit, one)
    one.covariates["WT"].numpy()[:] = 140  # so its gain is 2 * 1.5
    assert flat(lw.assimilate(fit, one, members=16).mean) == near([3, 6])
    # The least of 2 u² + (6 u - 6)² is at u = 18 / 19.
    costs = (lambda t, x, u: u[:, 0] ** 2), lambda x: (x[:, 0] - 6) ** 2
    policy = lw.feedback_policy(fit, one, "push", *costs, particles=200)
    assert flat(policy(0.0, torch.zeros(1, 1))) == near(18 / 19)
