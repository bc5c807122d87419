"""One model gives one answer, however it is written."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats

import pyro_localw2 as lw
from benchmarks.quadrature import SPELLINGS, Study

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
DAYS = torch.arange(10.0)


def fit(model, *args, **options):
    return lw.fit(model, *args, **{"seed": 0, "progress": False, "steps": 10} | options)


@pytest.mark.parametrize("seed", [9, 18, 19, 22, 23, 29])
def test_a_random_study_has_the_maximum_of_quadrature_in_every_spelling(seed):
    study = Study(seed, subjects=(60,))
    exact = study.exact()
    assert {x: study.faults(x, *exact) for x in SPELLINGS} == {x: [] for x in SPELLINGS}


def sleep(y, spelling):
    mu = [pyro.sample(f"mu_{x}", dist.Normal(0.0, sd)) for x, sd in (("a", 500.0), ("b", 3.0))]
    sds = [pyro.sample(f"sd_{x}", dist.HalfNormal(sd)) for x, sd in (("a", 100.0), ("b", 3.0))]
    noise = pyro.sample("noise", dist.HalfNormal(100.0))
    with pyro.plate("subjects", len(y), dim=-2):
        a, b = (
            m + s * pyro.sample(x, dist.Normal(0.0, 1.0))
            if spelling == "noncentred"
            else pyro.sample(x, dist.Normal(m, s), infer={"keep_prior": spelling == "kept"})
            for x, m, s in zip("ab", mu, sds, strict=True)
        )
        with pyro.plate("days", 10, dim=-1):
            pyro.sample("y", dist.Normal(a + b * DAYS, noise), obs=y)


@pytest.mark.parametrize("spelling", SPELLINGS[1:])
def test_hyperparameters_are_found_from_vague_priors_and_no_row_is_fixed_by_the_model(spelling):
    """The design is balanced, so the means are those of the pooled least-squares line."""
    y = (
        250
        + 24 * torch.randn(18, 1)
        + (10.5 + 6 * torch.randn(18, 1)) * DAYS
        + 25 * torch.randn(18, 10)
    )
    slope, intercept = np.polyfit(DAYS, y.mean(0), 1)
    result = fit(sleep, y, spelling, steps=None)
    table = result.estimates()
    found = table.loc[[("mu_a", "value"), ("mu_b", "value")], "estimate"]
    assert result.converged and list(found) == pytest.approx([intercept, slope], rel=3e-3)
    assert table["se"].notna().all() and result.likelihood.parameters in (5, 6)
    assert (("a, b", "correlation") in table.index) == (spelling != "kept")
    assert (("a", "sd") in table.index) == (spelling != "noncentred")


def two_groups(count=120):
    levels = torch.where(torch.arange(count) < count // 3, -1.0, 1.0) + 0.2 * torch.randn(count)
    x = torch.randn(count)
    return levels, x, 3 + (levels + 0.7 * x)[:, None] + 0.1 * torch.randn(count, 3)


@pytest.mark.parametrize("spelling", ["in the prior", "noncentred"])
def test_a_free_shape_is_learned_beside_a_covariate_and_hyperparameters(spelling):
    def model(x, y):
        mu, slope = (pyro.sample(name, dist.Normal(0.0, 5.0)) for name in ("mu", "slope"))
        sd, noise = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("sd", "noise"))
        with pyro.plate("subjects", len(y)):
            if spelling == "noncentred":
                a = mu + slope * x + sd * pyro.sample("z", dist.Normal(0.0, 1.0))
            else:
                a = pyro.sample("a", dist.Normal(mu + slope * x, sd))
            pyro.sample(
                "y",
                dist.Normal(a[..., None].expand(*a.shape, 3), noise[..., None]).to_event(1),
                obs=y,
            )

    levels, x, y = two_groups()
    result = fit(model, x, y)
    found = result.estimates()["estimate"]
    assert result.converged and result.likelihood.shape.startswith("mixture of 2")
    expected = {"mu": 3 + levels.mean().item(), "sd": levels.std().item(), "slope": 0.7}
    assert {k: found[k, "value"] for k in expected} == pytest.approx(expected, abs=0.05)
    if spelling == "in the prior":
        own = lw.individuals(result, (x[:5], y[:5]), seed=0).draws["a"].mean(0)
        assert own.tolist() == pytest.approx(y[:5].mean(1).tolist(), abs=0.05)
        drawn = pyro.infer.Predictive(model, guide=result.guide, num_samples=50)(x, y)["a"]
        assert np.polyfit(x, drawn.mean(0), 1)[0] == pytest.approx(0.7, abs=0.08)


def test_a_mean_for_each_arm_and_one_spread_for_several_sites():
    arm, z = torch.arange(60) % 3, torch.randn(60, 2)
    y = torch.tensor([0.0, 1.0, 3.0])[arm, None] + 0.5 * z

    def model(arm, y):
        means = pyro.sample("means", dist.Normal(torch.zeros(3), 3.0).to_event(1))
        sd = pyro.sample("sd", dist.HalfNormal(2.0))
        with pyro.plate("subjects", len(y)):
            z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("y", dist.Normal(means[arm, None] + sd * z, 0.01).to_event(1), obs=y)

    result = fit(model, arm, y, guide=lw.AutoGaussianPopulation(model, correlated=False))
    found = result.estimates()["estimate"]
    left = y - torch.stack([y[arm == i].mean() for i in range(3)])[arm, None]
    assert result.converged and found["sd", "value"] == pytest.approx(
        left.square().mean().sqrt().item(), rel=0.02
    )
    assert found["means[2]", "value"] - found["means[0]", "value"] == pytest.approx(
        float(y[2::3].mean() - y[::3].mean()), abs=0.01
    )


def test_a_covariance_matrix_in_the_prior_is_that_of_the_subjects():
    own = torch.randn(80, 2) @ torch.tensor([[1.0, 0.3], [0.0, 2.0]])

    def model(y):
        mu = pyro.sample("mu", dist.Normal(torch.zeros(2), 3.0).to_event(1))
        sd = pyro.sample("sd", dist.HalfNormal(torch.ones(2)).to_event(1))
        root = pyro.sample("root", dist.LKJCholesky(2))
        with pyro.plate("subjects", len(y)):
            x = pyro.sample("x", dist.MultivariateNormal(mu, scale_tril=sd[..., None] * root))
            pyro.sample("y", dist.Normal(x, 0.01).to_event(1), obs=y)

    table = fit(model, own).estimates()
    found = table.loc[[(x, "value") for x in ("sd[0]", "sd[1]", "root[1,0]")]]
    expected = [*own.std(0, correction=0).tolist(), float(own.T.corrcoef()[0, 1])]
    assert list(found["estimate"]) == pytest.approx(expected, abs=0.01)
    assert found["se"].iloc[2] == pytest.approx(80**-0.5, rel=0.3)


def levels(second):
    """Channel a measures k, and channel b measures k + 1."""
    values = torch.randn(40, 1, 1) + torch.tensor([0.0, 1.0]) + 0.3 * torch.randn(40, 4, 2)

    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.Normal(0.0, 1.0))
            law = dist.Normal(k[..., None] + 0 * data.times, 0.3)
            lw.observe("a", law, data, channel="a")
            second(k, law, data)

    result = fit(model, lw.Trajectories(DAYS[:4], values, channels=["a", "b"]))
    assert not any("ignored" in notice for notice in result.notices)
    return result.estimates()["estimate"]["k", "median"], values


@pytest.mark.parametrize("weight", [1e-6, 3.0])
def test_a_scale_weighs_its_site(weight):
    def second(k, law, data):
        with poutine.scale(scale=weight):
            lw.observe("b", law, data, channel="b")

    centre, values = levels(second)
    assert centre == pytest.approx(np.average(values.mean((0, 1)), weights=[1, weight]), abs=0.01)


def test_a_factor_counts_as_the_measurement_that_it_stands_for():
    def second(k, law, data):
        pyro.factor("assay", dist.Normal(k, 0.15).log_prob(data.values[:, 0, 1]))

    centre, values = levels(second)
    assert centre == pytest.approx(
        float(values[..., 0].mean() + values[:, 0, 1].mean()) / 2, abs=0.01
    )


def test_a_factor_on_a_shared_value_is_a_penalty():
    y = 2 + torch.randn(20, 1)

    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 3.0))
        pyro.factor("ridge", -10 * mu**2)
        with pyro.plate("subjects", len(y)):
            pyro.sample("y", dist.Normal(mu[..., None], 1.0).to_event(1), obs=y)

    found = fit(model, y).estimates().loc["mu", "value"]
    assert (found["estimate"], found["se"]) == pytest.approx(
        (y.mean().item() / 2, 40**-0.5), rel=0.05
    )


def test_a_subject_that_weighs_twice_is_two_subjects():
    def model(weights, y):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("subjects", len(y)), poutine.scale(scale=weights):
            k = pyro.sample("k", dist.LogNormal(0.0, 1.0))[..., None]
            pyro.sample("y", dist.Normal(k * DAYS[:3], noise[..., None]).to_event(1), obs=y)

    y, weights = (
        (0.5 * torch.randn(24, 1)).exp() * DAYS[:3] + 0.3 * torch.randn(24, 3),
        1 + torch.arange(24) % 2,
    )
    repeated = y.repeat_interleave(weights, 0)
    both = [
        fit(model, *x, guide=lw.AutoGaussianPopulation(model))
        for x in ((weights * 1.0, y), (torch.ones(36), repeated))
    ]
    np.testing.assert_allclose(*(x.estimates() for x in both), rtol=0.01)
    assert math.isclose(*(x.likelihood.bic for x in both), abs_tol=0.1)


@pytest.mark.parametrize(("vague", "native"), [(1000.0, True), (100.0, False)])
def test_a_vague_prior_changes_no_estimate_or_error(vague, native, monkeypatch):
    times = torch.arange(6.0)
    values = torch.bernoulli((0.4 * times - 1 + 1.5 * torch.randn(60, 1)).sigmoid())

    def table(sd):
        def model(data):
            mu, slope = (pyro.sample(name, dist.Normal(0.0, sd)) for name in ("mu", "slope"))
            tau = pyro.sample("tau", dist.HalfNormal(sd))
            with pyro.plate("subjects", len(data)):
                a = mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0))
                logits = a[..., None] + slope[..., None] * data.times
                lw.observe("y", dist.Bernoulli(logits=logits), data)

        guide, data = lw.AutoGaussianPopulation(model), lw.Trajectories(times, values[..., None])
        found = lw.fit(model, data, guide=guide, seed=0, progress=False)
        return found.estimates()[["estimate", "se"]].to_numpy()

    right = table(2.0)
    if not native:
        monkeypatch.setattr("pyro_localw2.likelihood.joint._route", lambda runner: ([], "torch"))
    assert table(vague) == pytest.approx(right, rel=0.02)


def test_a_censored_count_has_poissons_tail():
    counts = torch.tensor([1.0, 3.0, 5.0])[None, :, None]
    data = lw.Trajectories(torch.arange(3.0), counts, lower=1.0, upper=5.0)
    with pyro.poutine.trace() as seen, pyro.plate("subjects", 1):
        lw.observe("y", dist.Poisson(torch.full((1, 3), 2.5)), data)
    right = stats.poisson(2.5)
    assert float(seen.trace.log_prob_sum()) == pytest.approx(
        right.logcdf(1) + right.logpmf(3) + right.logsf(4), abs=1e-4
    )


@pytest.mark.parametrize("alone", [0, 1, 2])
def test_a_site_that_is_hardly_shown_is_set_apart_and_stays_so(alone, tmp_path):
    noise = torch.where(torch.arange(3) == alone, 2.0, 0.3)

    def model(data):
        with pyro.plate("subjects", len(data)):
            sites = [pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "abc"]
            lw.observe("y", dist.Normal(torch.stack(sites, -1), noise), data)

    pair = [i for i in range(3) if i != alone]
    values = torch.randn(80, 3) + 2 * torch.randn(80, 1) * (torch.arange(3) != alone)
    values[:, alone] *= 2.4 / values[:, alone].std()
    data = lw.Trajectories(torch.arange(3.0), values[..., None])
    lw.fit(model, data, seed=0, progress=False).save(tmp_path / "block.fit")
    fit, y = lw.load(tmp_path / "block.fit", model), values.double().numpy()
    both = stats.multivariate_normal(y[:, pair].mean(0), np.cov(y[:, pair].T, ddof=0))
    single = stats.norm(y[:, alone].mean(), y[:, alone].std())
    right = both.logpdf(y[:, pair]).sum() + single.logpdf(y[:, alone]).sum()
    assert (fit.likelihood.value, fit.likelihood.parameters) == pytest.approx((right, 7), abs=0.05)
    rows = fit.estimates().xs("correlation", level="statistic")
    assert (rows["estimate"] == 0).sum() == 2 and (rows["high"] > rows["low"] + 0.05).all()
    refit = lw.bootstrap(fit, data, 3, seed=0, progress=False).refits[0]
    assert refit.likelihood.parameters == 7
