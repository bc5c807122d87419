"""Standard errors and the stated error of the likelihood, beside quadrature and closed forms."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import pyro_localw2 as lw

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
Z = np.linspace(-7, 7, 141)
LOG_WEIGHTS = special.log_softmax(-Z * Z / 2)
VISITS = np.array([0, 1, 2, 3, 6, 9, 12.0])


def fit(model, times, y, gaussian=True, **more):
    data = lw.Trajectories(
        torch.tensor(times).float(), torch.tensor(y).float()[..., None], start=0.0, **more
    )
    guide = lw.AutoGaussianPopulation(model, correlated=False) if gaussian else None
    return lw.fit(model, data, guide=guide, steps=10, seed=0, progress=False)


def exact_errors(each, at):
    """The larger of the information's and the sandwich's."""

    def slopes(f, p):
        return np.stack([(f(p + h) - f(p - h)) / 2e-4 for h in 1e-4 * np.eye(len(p))], -1)

    inverse, scores = np.linalg.inv(-slopes(lambda p: slopes(each, p).sum(0), at)), slopes(each, at)
    return np.sqrt(np.maximum(np.diag(inverse), np.diag(inverse @ scores.T @ scores @ inverse)))


def logistic(data):
    b = pyro.sample("b", dist.Normal(0.0, 1.0))[..., None]
    with pyro.plate("subjects", len(data)):
        a = pyro.sample("a", dist.Normal(0.0, 2.0))[..., None]
        lw.observe("y", dist.Bernoulli(logits=a + b * data.times), data)


def logistic_maximum(y):
    patterns, which = np.unique(y, axis=0, return_inverse=True)

    def each(p):
        logit = p[0] + p[1] * Z[:, None, None] + p[2] * VISITS
        terms = (patterns * logit - np.logaddexp(0, logit)).sum(-1) + LOG_WEIGHTS[:, None]
        return special.logsumexp(terms, 0)[which.ravel()]

    return each, optimize.minimize(lambda p: -each(p).sum(), [-1.5, 3, -0.4])


@pytest.mark.parametrize(
    ("seed", "mu", "sd", "n"), [(1, -1.6, 4, 300), (3, -1, 2, 300), (2, -1.6, 4, 2000)]
)
def test_binary_outcomes(seed, mu, sd, n):
    random = np.random.default_rng(seed)
    y = 1.0 * (
        random.random((n, 7)) < special.expit(mu + sd * random.normal(size=(n, 1)) - 0.4 * VISITS)
    )
    (each, best), result = logistic_maximum(y), fit(logistic, VISITS, y)
    found = result.estimates().loc[[("a", "median"), ("a", "sd"), ("b", "value")]]
    assert list(found["se"]) == pytest.approx(exact_errors(each, best.x), rel=0.05)
    assert (abs(found["estimate"] - best.x) < 0.15 * found["se"]).all()
    assert result.likelihood.ofv == pytest.approx(2 * best.fun, abs=0.4)


def test_the_gaussian_row_of_the_shapes_is_its_maximum_though_another_wins():
    random = np.random.default_rng(0)
    a = random.choice([-7.0, 0.0, 5.0], (300, 1), p=[0.55, 0.37, 0.08]) + 0.5 * random.normal(
        size=(300, 1)
    )
    y = 1.0 * (random.random((300, 7)) < special.expit(a - 0.4 * VISITS))
    found = fit(logistic, VISITS, y, gaussian=False).likelihood.shapes["log_likelihood"]
    assert found["Gaussian, independent"] == pytest.approx(-logistic_maximum(y)[1].fun, abs=0.5)


def test_toenail_as_a_textbook_writes_it(shared_data):
    rows = pd.read_csv(shared_data / "toenail.csv")
    data = lw.read_table(
        rows[["id", "time", "y", "treatment"]], value="y", covariates=["treatment"]
    )

    def model(data):
        b = pyro.sample("b", dist.Normal(torch.zeros(4), 5.0).to_event(1)).unbind(-1)
        sd, arm = pyro.sample("sd", dist.HalfNormal(5.0)), data.covariates["treatment"][:, None]
        with pyro.plate("patients", len(data)):
            own = pyro.sample("own", dist.Normal(0.0, sd))[..., None]
            logit = b[0] + own + b[1] * data.times + b[2] * arm + b[3] * arm * data.times
            lw.observe("y", dist.Bernoulli(logits=logit), data)

    result = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), seed=0, progress=False)
    found = result.estimates().xs("value", level=1)
    assert result.likelihood.value == pytest.approx(-625.40, abs=0.1)
    assert list(found["estimate"]) == pytest.approx(
        [-1.618, -0.391, -0.161, -0.137, 4.007], abs=0.03
    )
    assert list(found["se"]) == pytest.approx([0.463, 0.071, 0.660, 0.129, 0.496], rel=0.04)


def test_the_objective_of_counts_has_no_gaussian_constant():
    def model(data):
        with pyro.plate("subjects", len(data)):
            rate = pyro.sample("rate", dist.LogNormal(1.0, 0.5))[..., None] + 0 * data.times
            lw.observe("y", dist.Poisson(rate), data)

    likelihood = fit(
        model, VISITS, np.random.default_rng(0).poisson(np.arange(1, 21)[:, None], (20, 7))
    ).likelihood
    assert likelihood.ofv == -2 * likelihood.value


def bolus(data):
    noise = pyro.sample("noise", dist.LogNormal(-1.2, 0.5))[..., None]
    with pyro.plate("subjects", len(data)):
        cl, v = (
            pyro.sample(x, dist.LogNormal(m, 0.4))[..., None] for x, m in (("cl", 1.4), ("v", 3.7))
        )
        level = 100 / v * torch.exp(-cl / v * data.times)
        lw.observe("y", dist.Normal(level, noise * level), data)


@pytest.mark.parametrize(("count", "times"), [(100, [3.0, 9.0, 16.0]), (3000, [2.0, 12.0, 24.0])])
def test_sparse_data_have_their_errors_and_a_likelihood_within_its_own(count, times):
    random, times = np.random.default_rng(2), np.array(times)
    cl, v = np.exp(
        [[[1.6]], [[3.9]]] + np.array([[[0.4]], [[0.3]]]) * random.normal(size=(2, count, 1))
    )
    y = 100 / v * np.exp(-cl / v * times) * (1 + 0.2 * random.normal(size=(count, len(times))))
    z = np.mgrid[-6:6:81j, -6:6:81j].reshape(2, -1, 1)

    def each(p):
        cl, v = p[1] * np.exp(p[2] * z[0]), p[3] * np.exp(p[4] * z[1])
        mean = (100 / v * np.exp(-cl / v * times)).clip(1e-30)
        sd, prior = p[0] * mean, special.log_softmax(-(z**2).sum((0, 2)) / 2)
        constant = (0.5 / p[0] ** 2 + np.log(sd) + math.log(2 * math.pi) / 2).sum(1)
        return special.logsumexp(
            y @ (mean / sd**2).T - y**2 @ (0.5 / sd**2).T - constant + prior, 1
        )

    result = fit(bolus, times, y)
    rows = [("noise", "value"), *((x, kind) for x in ("cl", "v") for kind in ("median", "sd_log"))]
    found, likelihood = result.estimates().loc[rows], result.likelihood
    assert (
        result.converged
        and abs(likelihood.value - each(found["estimate"].values).sum()) < likelihood.error < 1
    )
    if count == 100:
        assert list(found["se"]) == pytest.approx(
            exact_errors(each, found["estimate"].values), rel=0.08
        )


def level(data):
    noise = pyro.sample("noise", dist.LogNormal(-0.7, 0.7))[..., None]
    with pyro.plate("subjects", len(data)):
        own = pyro.sample("level", dist.Normal(0.0, 2.0))[..., None] + 0 * data.times
        lw.observe("y", dist.Normal(own, noise), data)


def test_unmeasured_subjects_do_not_narrow_an_interval():
    random = np.random.default_rng(0)
    values = random.normal(1, 1, (8, 1)) + random.normal(0, 0.5, (8, 4))
    with pytest.warns(UserWarning, match="no measurements"):
        result = fit(level, VISITS[:4], np.concatenate([values, np.full((24, 4), np.nan)]))
    row = result.estimates(0.95).loc["level", "median"]
    assert row["high"] - row["low"] == pytest.approx(
        2 * stats.t.ppf(0.975, 7) * stats.sem(values.mean(1)), rel=0.03
    )


@pytest.mark.parametrize("spelling", ["free", "sd", "variance"])
def test_a_spread_whose_maximum_is_zero_has_a_one_sided_interval(spelling):
    def written(data):
        mu, noise = (
            pyro.sample("mu", dist.Normal(0.0, 2.0)),
            pyro.sample("noise", dist.LogNormal(-0.7, 0.7)),
        )
        spread = pyro.sample("level", dist.LogNormal(0.0, 1.0)) ** (
            0.5 if spelling == "variance" else 1
        )
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("eta", dist.Normal(0.0, spread), infer={"keep_prior": True}) + mu
            lw.observe("y", dist.Normal(own[..., None] + 0 * data.times, noise[..., None]), data)

    random = np.random.default_rng(18)
    values = random.normal(1, 0.12, (30, 1)) + random.normal(0, 0.5, (30, 4))
    within, between = 120 * values.var(1).mean(), 120 * values.mean(1).var()

    def profile(sd):
        def deviance(noise):
            total = noise**2 + 4 * sd**2
            return 90 * np.log(noise**2) + within / noise**2 + 30 * np.log(total) + between / total

        return optimize.minimize_scalar(deviance, bounds=(0.1, 2), method="bounded").fun

    high = optimize.brentq(lambda sd: profile(sd) - profile(0) - stats.chi2.ppf(0.9, 1), 0, 2)
    result = fit(level if spelling == "free" else written, VISITS[:4], values)
    row = result.estimates().loc["level", "sd" if spelling == "free" else "value"]
    assert result.converged and row["low"] == 0
    assert row["high"] ** (0.5 if spelling == "variance" else 1) == pytest.approx(high, rel=0.25)


def test_one_spread_is_nested_in_two_independent_ones():
    def sloped(data):
        noise = pyro.sample("noise", dist.LogNormal(-0.7, 0.7))[..., None]
        with pyro.plate("subjects", len(data)):
            a, b = (pyro.sample(x, dist.Normal(0.0, 1.0))[..., None] for x in ("level", "slope"))
            lw.observe("y", dist.Normal(a + b * data.times, noise), data)

    random = np.random.default_rng(0)
    values = random.normal(1, 0.3, (30, 1)) + random.normal(0, 0.5, (30, 4))
    assert lw.likelihood_ratio(*(fit(x, VISITS[:4], values) for x in (level, sloped))).df == 2


@pytest.mark.parametrize("route", ["native", "torch"])
def test_a_shared_value_for_each_visit(route):
    count = 60 if route == "native" else 12

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))[..., None]
        visits = pyro.sample("visits", dist.Normal(torch.zeros(count), 1.0).to_event(1))
        visits = (
            torch.cat([0 * visits[:1], visits])
            if route == "native"
            else torch.nn.functional.pad(visits, (1, 0))
        )
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("own", dist.Normal(0.0, 1.0))[..., None]
            lw.observe("y", dist.Normal(own + visits, noise), data)

    random = np.random.default_rng(0)
    y = (
        random.normal(0, 1, (30, 1))
        + random.normal(0, 1, count + 1)
        + 0.3 * random.normal(size=(30, count + 1))
    )
    result, error = fit(model, np.arange(count + 1.0), y), 0.3 * (2 / 30) ** 0.5
    found = result.estimates().filter(like="visits", axis=0)
    assert result.converged and result.likelihood.route.startswith(route)
    assert list(found["estimate"]) == pytest.approx((y[:, 1:] - y[:, :1]).mean(0), abs=0.05 * error)
    assert found["se"].min() == pytest.approx(error, rel=0.08)


def test_censored_values_under_student_noise():
    def model(data, df):
        with pyro.plate("subjects", len(data)):
            lw.observe(
                "y", dist.StudentT(df, data.covariates["x"][:, None] + 0 * data.times, 0.5), data
            )

    x = torch.tensor([-30.0, -1, 0.2, 0.21, 1, 1.2, 4, 300])
    data = lw.Trajectories(
        [0.0, 1], torch.tensor([[0.2], [1.3]]).expand(8, 2, 1), lower=0.2, covariates={"x": x}
    )
    for df in (0.7, 4.0, 30.0, 500.0):
        site = pyro.poutine.trace(model).get_trace(data, df).nodes["y"]
        exact = stats.t.logcdf(0.2, df, x, 0.5) + stats.t.logpdf(1.3, df, x, 0.5)
        exact, found = (
            np.maximum(x, -700) for x in (exact, site["fn"].log_prob(site["value"]).numpy())
        )
        assert found == pytest.approx(exact, rel=1e-3, abs=1e-3)


def test_the_covariance_is_that_of_a_regression_and_is_saved(tmp_path):
    x = torch.linspace(1, 3, 80)
    y = 2 * x[:, None] + torch.randn(80, 1) + 0.3 * torch.randn(80, 3)

    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
        with pyro.plate("subjects", len(y)):
            mean = pyro.sample("a", dist.Normal(1.0, 3.0)) + slope * x
            pyro.sample("y", dist.Normal(mean[..., None], 0.3).expand(y.shape).to_event(1), obs=y)

    lw.fit(model, x, y, steps=10, seed=0, progress=False).save(tmp_path / "fit")
    result = lw.load(tmp_path / "fit")
    found, errors = result.covariance(), result.estimates()["se"]
    np.testing.assert_allclose(np.diag(found), errors**2)
    pair = ("a", "median"), ("slope", "value")
    correlation = found.loc[pair] / errors[pair[0]] / errors[pair[1]]
    assert correlation == pytest.approx(float(-x.mean() / x.square().mean().sqrt()), abs=0.01)


def test_a_spread_has_its_information_on_sobols_points_though_it_is_not_known_as_a_move(
    monkeypatch,
):
    """Five effects with one SD, whose relative error is about 1 / sqrt(2 n)."""

    def model(data):
        sd = pyro.sample("sd", dist.LogNormal(0.0, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            z = pyro.sample(
                "z", dist.Normal(torch.zeros(5), 1.0).to_event(1), infer={"keep_prior": True}
            )
            lw.observe("y", dist.Normal(sd * z, 0.2), data)

    monkeypatch.setattr("pyro_localw2.likelihood.moves._MOST", 0)
    values = torch.randn(30, 5, 1).sign()  # no sandwich exceeds the information then
    found = lw.fit(model, lw.Trajectories(torch.arange(5.0), values), seed=0, progress=False)
    estimate, error = found.estimates().loc[("sd", "value"), ["estimate", "se"]]
    assert (estimate, error) == pytest.approx((0.96**0.5, (2 * 145 * 0.96) ** -0.5), rel=0.05)


@pytest.mark.parametrize("kind", ["Bernoulli", "Categorical"])
def test_a_kept_class_has_the_share_and_the_error_of_a_proportion(kind):
    def model(data):
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        law = (
            dist.Bernoulli(p)
            if kind == "Bernoulli"
            else dist.Categorical(torch.stack([1 - p, p], -1))
        )
        with pyro.plate("subjects", len(data)):
            fast = pyro.sample("fast", law, infer={"keep_prior": True})
            lw.observe("y", dist.Normal(3.0 * fast[..., None], 0.3), data)

    values = 3.0 * (torch.arange(40) < 15) + 0.3 * torch.randn(40)
    table = lw.fit(model, lw.Trajectories([0.0], values[:, None, None]), progress=False).estimates()
    for estimate, error in table[["estimate", "se"]].to_numpy()[[0, -1]]:
        assert estimate == pytest.approx(0.375, abs=1e-3)
        assert error == pytest.approx((0.375 * 0.625 / 39) ** 0.5, rel=0.03)
