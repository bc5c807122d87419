"""The marginal likelihood and its maximum, against closed forms and quadrature."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import pyro_localw2 as lw
from pyro_localw2.infer.refining.spelling import knowing_moves
from pyro_localw2.likelihood.joint import Joint
from pyro_localw2.likelihood.marginal import Marginal
from pyro_localw2.likelihood.modes import distinct, search
from pyro_localw2.likelihood.parameters import Parameters
from pyro_localw2.model.bound import bind
from pyro_localw2.model.subjects import Subjects
from pyro_localw2.population.learned import source_of
from pyro_localw2.population.shapes import Form, Shape

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
TIMES = torch.tensor([0.0, 1.0, 2.0, 4.0])


def gaussian_fit(model, data, **options):
    guide = lw.AutoGaussianPopulation(model, correlated=False, **options)
    return lw.fit(model, data, guide=guide, steps=5, seed=0, progress=False)


def maximum(log_likelihood, start):
    """The estimates, their standard errors from the information, and the maximum."""
    found = optimize.minimize(lambda x: -log_likelihood(x).sum(), start, method="BFGS")
    steps = 1e-3 * np.eye(len(start))
    total = lambda x: log_likelihood(found.x + x).sum()  # noqa: E731
    hessian = [
        [total(a + b) - total(a - b) - total(b - a) + total(-a - b) for a in steps] for b in steps
    ]
    return found.x, np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / 4e-6))), -found.fun


@pytest.mark.parametrize("slope_sd", [0.3, 0.0], ids=["varying", "vanishing"])
def test_a_linear_mixed_model_has_its_exact_maximum(slope_sd):
    dose, z = torch.randn(70), torch.randn(6, 70, 1)
    values = (
        2 + 0.5 * z[0] + 0.4 * dose[:, None] + (1 + slope_sd * z[1]) * TIMES + 0.3 * z[2:, :, 0].T
    )
    data = lw.Trajectories(TIMES, values[..., None], covariates={"dose": dose})

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        effect = pyro.param("effect", torch.tensor(0.0))
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0)) + effect * data.covariates["dose"]
            b = pyro.sample("b", dist.Normal(0.0, 1.0))
            lw.observe(
                "y", dist.Normal(a[..., None] + b[..., None] * data.times, noise[..., None]), data
            )

    def exact(x):
        a, b, effect, noise, sd_a, sd_b = x
        t = TIMES.double().numpy()
        covariance = sd_a**2 + sd_b**2 * np.outer(t, t) + noise**2 * np.eye(4)
        residuals = values.double().numpy() - a - b * t - effect * dose.double().numpy()[:, None]
        return stats.multivariate_normal(cov=covariance).logpdf(residuals)

    best, errors, value = maximum(exact, [2, 1, 0.4, 0.3, 0.5, 0.2])
    fit = gaussian_fit(model, data)
    rows = [("a", "median"), ("b", "median"), ("effect", "value"), ("noise", "value"), ("a", "sd")]
    found = fit.estimates().loc[rows]
    assert fit.converged and fit.likelihood.value == pytest.approx(value, abs=0.1)
    assert (abs(found["estimate"] - abs(best[:5])) < 0.25 * errors[:5]).all()
    assert (found["se"] / errors[:5]).between(0.9, 1.3).all()
    assert fit.estimates().loc[("b", "sd"), "estimate"] == pytest.approx(abs(best[5]), abs=0.02)
    assert fit.likelihood.ofv == pytest.approx(-2 * value - 280 * math.log(2 * math.pi), abs=0.2)
    assert fit.likelihood.aic == pytest.approx(12 - 2 * value, abs=0.2)
    assert fit.likelihood.bic == pytest.approx(6 * math.log(70) - 2 * value, abs=0.2)


FAMILIES = {
    "proportional": (lambda m, s: dist.Normal(m, s * m), lambda m, s: stats.norm(m, s * m).logpdf),
    "log-normal": (
        lambda m, s: dist.LogNormal(m.log(), s),
        lambda m, s: stats.lognorm(s, 0, m).logpdf,
    ),
    "Student": (
        lambda m, s: dist.StudentT(4.0, m, 3 * s),
        lambda m, s: stats.t(4, m, 3 * s).logpdf,
    ),
    "Gamma": (
        lambda m, s: dist.Gamma(s**-2, s**-2 / m),
        lambda m, s: stats.gamma(s**-2, scale=m * s**2).logpdf,
    ),
    "counts": (
        lambda m, s: dist.GammaPoisson(s**-2, s**-2 / m),
        lambda m, s: stats.nbinom(s**-2, 1 / (1 + m * s**2)).logpmf,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_nonlinear_model_has_the_maximum_that_quadrature_gives(family):
    """The offset is shared and inside the dynamics, where no site can undo it."""
    ours, theirs = FAMILIES[family]
    k = 0.5 * (0.4 * torch.randn(60, 1)).exp()
    values = ours(40 * torch.exp(-k * TIMES) + 5, torch.tensor(0.25)).sample()

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-2.0, 1.0))[..., None]
        offset = pyro.sample("offset", dist.LogNormal(1.0, 1.0))[..., None]
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 1.0))[..., None]
            lw.observe("y", ours(40 * torch.exp(-k * data.times) + offset, noise), data)

    def exact(x):
        median, sd, offset, noise = np.exp(x)
        z = np.linspace(-6, 6, 241)
        mean = 40 * np.exp(-median * np.exp(sd * z)[:, None, None] * TIMES.numpy()) + offset
        terms = theirs(mean, noise)(values.numpy()).sum(2) + stats.norm.logpdf(z)[:, None]
        return special.logsumexp(terms, 0) + math.log(0.05)

    best, errors, value = maximum(exact, np.log([0.5, 0.4, 5, 0.25]))
    fit = gaussian_fit(model, lw.Trajectories(TIMES, values[..., None]))
    found = fit.estimates().loc[
        [("k", "median"), ("k", "sd_log"), ("offset", "value"), ("noise", "value")]
    ]
    assert fit.likelihood.value == pytest.approx(value, abs=0.25)
    assert (abs(np.log(found["estimate"]) - best) < 0.3 * errors).all()
    assert (found["se"] / found["estimate"] / errors).between(0.8, 1.5).all()


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_the_spread_of_a_standardised_kept_site_is_that_of_the_analysis_of_variance(noise):
    y = torch.randn(40, 1) + 0.3 * torch.randn(40, 3)

    def model(y):
        sd = pyro.sample("sd", dist.LogNormal(-1.5, 0.7))
        with pyro.plate("subjects", len(y)):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
            z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
            mean = level[..., None] + sd[..., None] * z
            pyro.sample("y", dist.Normal(mean, noise).to_event(1), obs=y)

    guide = lw.AutoGaussianPopulation(model, keep_prior=["z"])
    fit = lw.fit(model, y, guide=guide, steps=5, seed=0, progress=False)
    found, best = fit.estimates().loc["sd", "value"], float(y.var(1).mean() - noise**2) ** 0.5
    error = best / 160**0.5
    assert fit.converged
    assert found["estimate"] == pytest.approx(best, abs=0.5 * error)
    assert 0.85 < found["se"] / error < 1.3


def test_an_effect_that_is_added_to_a_positive_site_is_not_taken_for_a_shift():
    x = 2 * torch.rand(200)
    values = (0.6 * torch.randn(200)).exp() + 0.5 * x + 0.01 * torch.randn(200)

    def model(x, values):
        effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
        with pyro.plate("subjects", len(x)):
            level = pyro.sample("k", dist.LogNormal(0.0, 1.0)) + effect * x
            pyro.sample("y", dist.Normal(level, 0.01), obs=values)

    def exact(w):  # the noise is negligible
        own = values.double().numpy() - w[2] * x.double().numpy()
        return stats.lognorm(w[1], 0, w[0]).logpdf(own.clip(1e-9))

    best, errors, _ = maximum(exact, [1, 0.6, 0.4])
    guide = lw.AutoGaussianPopulation(model)
    found = lw.fit(model, x, values, guide=guide, steps=5, seed=0, progress=False).estimates()
    assert found.loc[("effect", "value"), "estimate"] == pytest.approx(
        best[2], abs=0.25 * errors[2]
    )
    assert 0.8 < found.loc[("effect", "value"), "se"] / errors[2] < 1.4


def test_a_population_that_the_model_draws_itself_gives_the_same_maximum():
    values = 1 + 0.6 * torch.randn(50, 1) + 0.5 * torch.randn(50, 4)

    def model(data, centred):
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 2.0)), pyro.sample("tau", dist.HalfNormal(2.0))
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(mu, tau) if centred else dist.Normal(0.0, 1.0))
            x = x if centred else mu + tau * x
            lw.observe("y", dist.Normal(x[..., None] + 0 * data.times, 0.5), data)

    def exact(x):
        return stats.multivariate_normal(cov=x[1] ** 2 + 0.25 * np.eye(4)).logpdf(
            values.double().numpy() - x[0]
        )

    best, errors, value = maximum(exact, [1, 0.6])
    for centred in (True, False):
        bound = lambda data, centred=centred: model(data, centred)  # noqa: E731
        fit = gaussian_fit(bound, lw.Trajectories(TIMES, values[..., None]), keep_prior=["x"])
        found = fit.estimates().loc[[("mu", "value"), ("tau", "value")]]
        assert fit.likelihood.value == pytest.approx(value, abs=0.1)
        assert (abs(found["estimate"] - best) < 0.2 * errors).all()
        assert (found["se"] / errors).between(0.85, 1.3).all()


@pytest.mark.parametrize(
    "form",
    [Form(correlated=True, fanned=True), Form(skewed=True, correlated=True), Form(components=3)],
    ids=str,
)
def test_the_score_and_the_information_are_those_of_differences(form):
    """A kept site, a covariate, and shared values that move a site, scale the noise or bend."""

    def model(data):
        noise, power, sd = (
            pyro.sample(x, dist.LogNormal(-1.0, 0.5)) for x in ("noise", "power", "sd")
        )
        with pyro.plate("subjects", len(data)):
            a, b = (pyro.sample(x, dist.Normal(0.0, 1.0))[..., None] for x in "ab")
            c = pyro.sample("c", dist.Normal(0.0, sd))[..., None]
            level = (
                a * (1 + data.times) ** power[..., None] + b * data.times + c * data.times**2 / 4
            )
            lw.observe("y", dist.Normal(level, noise[..., None]), data)

    values = torch.rand(6, 1, 1) + torch.rand(6, 4, 1)
    data = lw.Trajectories(TIMES, values, covariates={"x": torch.randn(6)})
    guide = lw.AutoSNN(model, covariates=["x"], keep_prior=["c"])
    guide(data)
    populations = [guide.population]
    bound = bind(model, Subjects.among((data,)), {}, "subjects", *source_of(populations, data))
    at = Parameters.of(Joint.of(bound, populations), [Shape(2, 1, form).double()], np.arange(3))
    random = np.random.default_rng(0)
    at = knowing_moves(at.moved(0.2 * random.standard_normal(len(at.vector))), at.used)
    assert at.joint.moving.tolist() == [False, False, True]

    def integrated(at):
        found = Marginal.of(at, distinct(search(at, np.arange(6), 64, 1)))
        for _ in range(4):
            found = found.refined(np.ones(6, bool))
        return found

    here, way = integrated(at), random.standard_normal(len(at.vector))
    (above, up), (below, down) = (integrated(at.moved(x * way)).objective for x in (1e-3, -1e-3))
    assert here.objective[1] @ way == pytest.approx((above - below) / 2e-3, abs=0.02)
    assert here.information() @ way == pytest.approx((down - up) / 2e-3, rel=0.03, abs=0.1)
    points = random.standard_normal((6, 5, 3))
    own = at.density(np.arange(6)).log_prob(torch.from_numpy(points[..., :2])).numpy()
    assert at.log_prob(np.arange(6), points) == pytest.approx(
        own + stats.norm.logpdf(points[..., 2])
    )
