import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

import pyro_localw2 as lw

TIMES = torch.linspace(0, 2, 6)
BASIS = torch.stack([torch.ones(6), TIMES, TIMES**2], 1)


def parabola(data, noise):
    with pyro.plate("subjects", len(data)):
        line = pyro.sample("line", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        bend = pyro.sample("bend", dist.LogNormal(0.0, 1.0))
        basis = torch.stack([torch.ones_like(data.times), data.times, data.times**2])
        mean = torch.cat([line, bend.log()[..., None]], -1) @ basis
        lw.observe("y", dist.Normal(mean, noise), data)


def coefficients(draws):
    return torch.cat([draws["line"], draws["bend"].log()[..., None]], -1).double()


@pytest.mark.parametrize(("noise", "keep"), [(3.0, []), (0.02, []), (0.02, ["bend"])])
def test_conjugate_posteriors_and_evidence(at_prior, noise, keep):
    values = torch.randn(24, 3) @ BASIS.T + noise * torch.randn(24, 6)
    data, guide = lw.Trajectories(TIMES, values[..., None]), lw.AutoSNN(parabola, keep_prior=keep)
    fit = at_prior(parabola, data, guide=guide, kwargs={"noise": noise})
    found = lw.individuals(fit, data, seed=0)

    population, basis = coefficients(fit.sample(50_000)), BASIS.double()
    centre, prior = population.mean(0), population.T.cov()
    total = basis @ prior @ basis.T + noise**2 * torch.eye(6)
    gain = prior @ basis.T @ total.inverse()
    mean, sd = (
        centre + (values - basis @ centre) @ gain.T,
        (prior - gain @ basis @ prior).diag() ** 0.5,
    )
    error = found.log_likelihood - dist.MultivariateNormal(basis @ centre, total).log_prob(values)
    draws = coefficients(found.draws)
    assert found.tempered.float().mean() == pytest.approx(float(noise < 1), abs=0.1)
    assert abs(error.mean()) < 0.2 and error.std() < 0.4
    assert ((draws.mean(0) - mean) / sd).std() < 0.15
    assert (draws.std(0) / sd).mean() == pytest.approx(1, abs=0.05)
    assert_close(found.predictions[..., 0].double(), mean @ basis.T, atol=0.3 * noise, rtol=0)
    shrinkage = 1 - mean.std(0, correction=0) / prior.diag().sqrt()
    assert list(found.shrinkage) == ["line[0]", "line[1]", "bend"]
    assert list(found.shrinkage.values()) == pytest.approx(shrinkage.tolist(), abs=0.07)
    later = found.predict(data.replace(times=[3.0], values=None))[:, :, 0, 0]
    assert_close(later.double(), draws @ torch.tensor([1.0, 3, 9]).double(), atol=1e-4, rtol=0)


def test_sharp_data_keep_a_population_that_is_not_gaussian(at_prior):
    """Only the square is seen, so the two roots share the posterior as the population says."""

    def model(data):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            lw.observe("y", dist.Normal(x[..., None] ** 2, 0.002), data)

    data = lw.Trajectories([0.0], torch.ones(16, 1, 1))
    fit = at_prior(model, data, guide=lw.AutoParticles(model, particles=4000))
    population = fit.learned.populations[0]
    x = torch.where(torch.arange(4000) < 1000, -1.0, 1.0) + 0.2 * torch.randn(4000)
    population.generator.place(
        ((x - population.loc) / population.scale)[:, None], torch.zeros(4000)
    )
    found = lw.individuals(fit, data, seed=0)
    assert found.tempered.all()
    assert (found.draws["x"] < 0).float().mean() == pytest.approx(0.25, abs=0.06)
    density = 1 / (0.2 * math.sqrt(2 * math.pi)) / 2
    assert found.log_likelihood.mean() == pytest.approx(math.log(density), abs=0.15)


@pytest.mark.parametrize("noise", [0.5, 0.002])
def test_classes_follow_bayes_rule(at_prior, noise):
    def model(data):
        with pyro.plate("subjects", len(data)):
            kind = pyro.sample("kind", dist.Bernoulli(0.3))
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            lw.observe("y", dist.Normal((x + 2 * kind)[..., None], noise), data)

    data = lw.Trajectories([0.0], torch.full((24, 1, 1), 1.3))
    found = lw.individuals(at_prior(model, data), data, seed=0)
    each = dist.Normal(torch.tensor([0.0, 2.0]), math.hypot(1, noise)).log_prob(torch.tensor(1.3))
    joint = each.exp() * torch.tensor([0.7, 0.3])
    assert found.tempered.all() == (noise < 0.1)
    assert found.draws["kind"].mean() == pytest.approx(float(joint[1] / joint.sum()), abs=0.05)
    assert found.log_likelihood.mean() == pytest.approx(math.log(joint.sum()), abs=0.12)


def test_each_subject_has_the_prior_of_its_own_covariates():
    def model(data):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(0.0, 2.0))
            lw.observe("y", dist.Normal(x[..., None], 0.002), data)

    age = torch.linspace(-1, 1, 64)
    values = 3 * age + 0.5 * torch.randn(64)
    data = lw.Trajectories([0.0], values[:, None, None], covariates={"age": age})
    guide = lw.AutoGaussianPopulation(model, covariates=["age"])
    fit = lw.fit(model, data, guide=guide, steps=120, seed=0, progress=False)
    found = lw.individuals(fit, data[::4], seed=0)
    draws = fit.sample(16 * 4000, covariates=data[::4])["x"].view(4000, 16)
    expected = dist.Normal(draws.mean(0), draws.std(0)).log_prob(values[::4])
    assert found.tempered.all() and draws.std(0).mean() < 1
    assert_close(found.log_likelihood.float(), expected, atol=0.6, rtol=0)


def test_gaps_censoring_and_a_subject_without_data(at_prior):
    def model(data):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.deterministic("twice", 2 * x, 0)
            lw.observe("y", dist.Normal(x[..., None].expand(*x.shape, 2), 1.0), data)

    values = torch.tensor([[torch.nan, torch.nan], [-5, torch.nan], [torch.nan, 1]])
    data = lw.Trajectories([0.0, 1.0], values[..., None], lower=0.0, ids=list("abc"))
    found = lw.individuals(at_prior(model, data), data, draws=2000, seed=0)
    expected = [0, math.log(0.5), -0.25 - math.log(4 * math.pi) / 2]
    assert found.log_likelihood.tolist() == pytest.approx(expected, abs=0.05)
    means = [0, -1 / math.sqrt(math.pi), 0.5]
    assert found.draws["x"].mean(0).tolist() == pytest.approx(means, abs=0.08)
    assert_close(found.draws["twice"], 2 * found.draws["x"])
    assert found.summary().loc["a", "x 95%"] == pytest.approx(1.62, abs=0.2)  # its SD is 0.05


def test_a_model_that_knows_nothing_of_the_package(at_prior):
    def model(times, values, seen):
        with pyro.plate("subjects", len(values), dim=-2):
            slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
            with pyro.plate("times", len(times), dim=-1), pyro.poutine.mask(mask=seen):
                pyro.sample("y", dist.Normal(slope * times, 0.01), obs=values)

    slopes, seen = torch.randn(9), (torch.arange(6) != 3).expand(9, 6)
    args = TIMES, torch.where(seen, slopes[:, None] * TIMES, 1e6), seen
    found = lw.individuals(at_prior(model, *args), args, draws=64, seed=0)
    assert_close(found.draws["slope"].mean(0), slopes, atol=0.003, rtol=0)
    assert_close(found.predictions[..., 0], slopes[:, None] * TIMES, atol=0.006, rtol=0)


def test_data_that_no_draw_can_make_is_named(at_prior):
    def model(data, width=1.0):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Uniform(0.0, 1.0))[..., None]
            lw.observe("y", dist.Uniform(x - width, x + width) if width else dist.Delta(x), data)

    data = lw.Trajectories([0.0], [[[0.5]], [[9.0]]], ids=["fine", "odd"])
    with pytest.warns(UserWarning, match=r"subject\(s\) odd,"):
        found = lw.individuals(at_prior(model, data), data)
    assert found.log_likelihood.tolist() == pytest.approx([math.log(0.5), -math.inf])
    with pytest.raises(ValueError, match="without noise"):
        lw.individuals(at_prior(model, data, kwargs={"width": 0}), data)


def test_every_feature_at_once(clinic):
    found = lw.individuals(clinic.fit, clinic.data, draws=64, seed=0)
    exact = clinic.data.mask & (clinic.data.values > 1)
    error = (found.predictions - clinic.data.values) / torch.tensor([0.1, 0.3])
    assert found.channels == clinic.data.channels
    assert error[exact].std() == pytest.approx(0.95, abs=0.15)
