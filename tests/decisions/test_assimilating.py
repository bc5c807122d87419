import warnings

import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from benchmarks.stochastic import chaotic
from benchmarks.stochastic_models import as_written, kalman, panel, relaxing
from pyro_localw2.likelihood.filters.inflating import analysis


def test_an_analysis_is_kalmans_for_the_inflated_covariance():
    members, sensor = torch.randn(5, 1, 8).double(), torch.randn(8, 3).double()
    found, before = analysis(members, members @ sensor - 1, 1.2)[:, 0], members[:, 0]
    prior = 1.2**2 * before.T.cov()
    gain = prior @ sensor @ (sensor.T @ prior @ sensor + torch.eye(3)).inverse()
    torch.testing.assert_close(found.mean(0), before.mean(0) + gain @ (1 - before.mean(0) @ sensor))
    torch.testing.assert_close(found.T.cov(), prior - gain @ sensor.T @ prior)


def test_lorenz_96_is_followed_by_fewer_members_than_states_but_only_with_inflation():
    def error(noise, **options):
        fit, data, truth = chaotic(12, noise, 160)
        found = lw.assimilate(fit, data, members=7, **options)
        return float((found.mean[0] - truth)[-40:].square().mean().sqrt())

    with warnings.catch_warnings(action="error", category=UserWarning):
        errors = error(1.0), error(0.2)
    assert errors[0] < 0.5 and errors[1] < errors[0] / 3
    with pytest.warns(UserWarning, match="has lost subject"):
        assert error(1.0, inflation=1.0) > 1


def test_many_members_learn_a_parameter_and_forecast_as_kalman_does():
    times, levels = torch.tensor([0.5, 1.0, 2.0, 3.0, 6.0]), torch.linspace(-1, 5, 301)
    data = panel(2, times[:-1], spread=0.0)[0]
    found = lw.assimilate(as_written(relaxing, data, ["level"]), data, times[-1:], members=400)
    for row, values in enumerate(
        torch.cat([data.values[..., 0], torch.full((2, 1), torch.nan)], 1)
    ):
        mean, variance, total = kalman(times, values.expand(301, -1), torch.ones(()), levels)
        weights = (total + dist.Normal(2.0, 0.5).log_prob(levels)).softmax(0)
        sd = (weights @ (variance + (mean - weights @ mean) ** 2)).sqrt()
        assert ((found.mean[row, :, 0] - weights @ mean) / sd)[-2:].abs().max() < 0.2
        assert found.sd[row, -2:, 0].tolist() == pytest.approx(sd[-2:].tolist(), rel=0.12)


def test_a_noise_that_is_not_gaussian_is_refused():
    data = lw.Trajectories([1.0, 2.0], torch.ones(2, 2, 1))
    fit = as_written(relaxing, data, ["level"], measure=lambda x: dist.Poisson(x.exp()))
    with pytest.raises(ValueError, match="needs Normal or log-normal noise"):
        lw.assimilate(fit, data)
