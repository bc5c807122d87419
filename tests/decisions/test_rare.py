import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from benchmarks import epidemic
from benchmarks.stochastic import limit_state, normal_sites
from benchmarks.stochastic_models import as_written, kalman, panel, relaxing
from pyro_localw2.decisions.trains import Train

MIDPOINTS = (torch.arange(-200_000, 200_000).double() + 0.5) / 25_000


def sites(size):
    data = lw.Trajectories([0.0], torch.full((8, 1, size), 0.5))
    return as_written(normal_sites, data, ["x"], size=size), data


def close(found, exact):
    return abs(found.estimate - exact) < min(0.1 * exact, 5 * found.error + 0.01 * exact)


@pytest.mark.parametrize(
    "case", [("linear", 1, 1e-10), ("curved", 4, 1e-9), ("two-sided", 3, 1e-6), ("linear", 2, 0.3)]
)
def test_known_probabilities(case):
    (fit, data), (margin, exact) = sites(case[1]), limit_state(*case)
    found = lw.rare_probability(fit, data, lambda c: margin(c.predictions[:, 0]), solves=50_000)
    assert close(found, exact) and found.solves <= 50_000


def test_one_subject_given_its_data():
    fit, data = sites(2)
    found = lw.rare_probability(
        fit, [0.0], lambda c: 4 - c.predictions[:, 0, 0], given=data[0], solves=40_000
    )
    assert close(found, stats.norm.sf(4, 0.25, 0.5**0.5))
    with pytest.raises(ValueError, match="given has 8 subjects"):
        lw.rare_probability(fit, [0.0], lambda c: c.predictions, given=data)


def test_an_epidemics_rare_peak_given_its_data_has_the_probability_that_quadrature_gives():
    axes = torch.linspace(-1.75, -1.35, 150), torch.linspace(-0.25, 0.2, 60)
    density, peak = epidemic.evaluate(1, torch.cartesian_prod(*axes).double())
    exact, found = float(density.softmax(0)[peak > 78].sum()), epidemic.by_trains(1, 78, 0, 40_000)
    assert exact < 1e-4 and found["estimate"] == pytest.approx(exact, rel=0.05)


def measured_once(data, noise):
    with pyro.plate("subjects", len(data)):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        return lw.observe("y", noise(x[..., None, None]), data)


@pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
@pytest.mark.parametrize(
    ("noise", "value", "failure"),
    [
        (lambda x: dist.StudentT(8.0, x, 0.02), 0.0, lambda x: 0.35 - x),
        (lambda x: dist.Normal((x - 2) ** 2, 0.3), 16.0, lambda x: 5.9 - x.abs()),
        (lambda x: dist.Normal((x - 2) ** 2, 0.3), 16.0, lambda x: (x + 2.2).minimum(5.9 - x)),
        (lambda x: dist.Normal((x - 0.1) ** 2, 0.02), 4.0, lambda x: 2.125 - x),
    ],
    ids=["17 SDs out", "in a negligible mode", "in both modes", "beside one of two modes"],
)
def test_an_event_far_from_the_bulk_of_the_posterior(noise, value, failure):
    data = lw.Trajectories([0.0], torch.full((8, 1, 1), value))
    fit = as_written(measured_once, data, ["x"], noise=noise)
    x = MIDPOINTS
    weights = (noise(x).log_prob(torch.tensor(value)) - x**2 / 2).softmax(0)
    exact = float(weights[failure(x) < 0].sum())
    result = lw.rare_probability(
        fit, [0.0], lambda c: failure(c.parameters["x"]), given=data[0], solves=60_000
    )
    assert exact < 1e-6 and close(result, exact)


@pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")
def test_more_solutions_than_the_solves_can_serve_are_refused():
    data = lw.Trajectories([0.0], torch.ones(8, 1, 1) / 2)
    fit = as_written(measured_once, data, ["x"], noise=lambda x: dist.Normal((3 * x).sin(), 0.02))
    with pytest.raises(ValueError, match=r"separate solutions.*Use solves >= "):
        lw.rare_probability(
            fit, [0.0], lambda c: c.parameters["x"].abs() - 0.17, given=data[0], solves=20_000
        )


def test_skewed_sites_beside_the_event_are_not_starved():
    """Only the first of ten sites matters. All have a narrow peak and a long shoulder."""

    def model(data):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(torch.zeros(10), 1.0).to_event(1))
            return lw.observe("y", dist.StudentT(3.0, x[..., None, :], 0.1), data)

    data = lw.Trajectories([0.0], torch.zeros(8, 1, 10))
    x = MIDPOINTS
    exact = float((dist.StudentT(3.0, 0.0, 0.1).log_prob(x) - x**2 / 2).softmax(0)[x > 3].sum())
    fit = as_written(model, data, ["x"])
    result = lw.rare_probability(fit, [0.0], lambda c: 3 - c.predictions[:, 0, 0], given=data[0])
    assert abs(result.estimate - exact) < min(0.25 * exact, 4 * result.error)


def test_a_layer_is_inverted_far_into_both_tails():
    turn = np.array([[0.6, -0.8], [0.8, 0.6]])
    layer = Train.gaussian(np.array([2.0, -1.0]), np.array([1.0, 0.5]), turn)
    normal = 7 * np.random.default_rng(0).normal(size=(500, 2))
    points, log_ratio = layer(normal)
    back, same = layer.inverse(points)
    assert np.allclose(back, normal, atol=1e-6) and np.allclose(same, log_ratio)


def test_the_noise_of_an_sde_is_steered_too():
    times = torch.tensor([0.5, 1.0])
    data = panel(4, times)[0]
    fit, design = as_written(relaxing, data, ["level"]), lw.Trajectories(times, subjects=1)
    found = lw.rare_probability(fit, design, lambda c: 4.2 - c.predictions[:, -1, 0], solves=40_000)
    mean, variance, _ = kalman(times, torch.full((1, 2), torch.nan), torch.ones(1), torch.ones(1))
    sd = (variance[0, -1] + (0.5 * mean[0, -1]) ** 2).sqrt()
    assert close(found, stats.norm.sf(4.2, 2 * mean[0, -1], sd))


def test_the_tail_is_as_uncertain_as_a_normal_samples(fitted, data):
    draws = fitted.sample(200_000, seed=0)["a"]
    limit = float(draws.mean() + 4.5 * draws.std())
    found = lw.rare_probability(fitted, data[0], lambda c: limit - c.parameters["a"], solves=20_000)
    spread = 1.645 * ((1 + 4.5**2 / 2) / len(data)) ** 0.5
    exact = stats.norm.sf([4.5 + spread, 4.5 - spread])
    assert found.estimate == pytest.approx(stats.norm.sf(4.5), rel=0.1)
    assert torch.tensor(found.tail / exact).log().abs().max() < 1.2
    assert found.heavy_tail > 20 * found.estimate


def test_an_event_that_is_never_reached_gives_no_number():
    fit, data = sites(2)
    with pytest.raises(ValueError, match="The event was never reached"):
        lw.rare_probability(fit, data, lambda c: 1 + c.predictions[:, 0, 0] ** 2, solves=20_000)
    with pytest.raises(ValueError, match="negative at a failure"):
        lw.rare_probability(fit, data, lambda c: c.predictions[:, 0, 0] > 3)
