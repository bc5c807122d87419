"""The likelihood of random dynamics, beside Kalman's filter and a bootstrap particle filter."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyro_localw2 as lw
from benchmarks.stochastic_models import as_written, kalman, panel, relaxing

TIMES = torch.tensor([0.3, 0.5, 1.5, 2.0, 3.5, 4.0])
RATE, LEVEL = torch.tensor(1.0), torch.tensor(2.0)


def log_likelihood(model, data, **kwargs):
    fit = as_written(model, data, ["level"], **kwargs)
    return lw.individuals(fit, data, seed=0).log_likelihood


def particle_filter(values, density, jumps=0.0, particles=40_000):
    """For `relaxing`, whose level is one more state. Jumps are 1 high, and compensated."""
    totals = []
    for row in values:
        level, state, total = 2 + 0.5 * torch.randn(particles), torch.zeros(particles), 0.0
        for gap, value in zip(TIMES.diff(prepend=torch.zeros(1)).tolist(), row, strict=True):
            kept, goal = math.exp(-gap), level - jumps  # the transition is exact
            state = goal + kept * (state - goal)
            state += 0.8 * ((1 - kept**2) / 2) ** 0.5 * torch.randn(particles)
            counts = torch.poisson(torch.full((particles,), jumps * gap))
            for number in range(int(counts.max())):
                state += (counts > number) * (-gap * torch.rand(particles)).exp()
            weights = density(state, value)
            total += weights.logsumexp(0) - math.log(particles)
            kept = weights.softmax(0).multinomial(particles, True)
            level, state = level[kept], state[kept]
        totals.append(total)
    return torch.stack(totals)


@settings(max_examples=4)
@given(st.sampled_from([0.0, 0.05, 0.3, 2.0]), st.integers(0, 99))
def test_a_linear_sde_has_kalmans_likelihood_with_or_without_noise_and_gaps(noise, seed):
    torch.manual_seed(seed)
    values = panel(3, TIMES, noise)[0].values[..., 0]
    values[0, seed % 6] = torch.nan
    levels = torch.linspace(-1, 5, 601)
    each = [kalman(TIMES, x.expand(601, -1), RATE, levels, noise=noise)[2] for x in values]
    exact = (torch.stack(each) + dist.Normal(2.0, 0.5).log_prob(levels)).logsumexp(1) + math.log(
        0.01
    )
    measure = (lambda x: dist.Normal(x, noise)) if noise else dist.Delta
    found = log_likelihood(relaxing, lw.Trajectories(TIMES, values[..., None]), measure=measure)
    assert found == pytest.approx(exact, abs=0.03)


MEASURES = {
    "counts": lambda x: dist.Poisson(x.exp()),
    "heavy tails": lambda x: dist.StudentT(3.0, x, 0.3),
    "a curved sensor": lambda x: dist.Normal(x + 0.05 * x**2, 0.3),
}


@pytest.mark.parametrize("kind", MEASURES)
def test_other_measurements_have_a_particle_filters_likelihood(kind):
    measure = MEASURES[kind]
    values = measure(panel(3, TIMES)[1]).sample()
    exact = particle_filter(values, lambda x, y: measure(x).log_prob(y))
    found = log_likelihood(relaxing, lw.Trajectories(TIMES, values), measure=measure)
    assert found == pytest.approx(exact, abs=0.25)


def test_censored_values_and_jumps_have_a_particle_filters_likelihood():
    def density(state, value):
        law = dist.Normal(state, 0.3)
        return law.log_prob(value) if value > 1 else law.cdf(value).log()

    values = panel(3, TIMES)[0].values.clamp(min=1.0)
    values[0, 3:] += 1.5
    found = log_likelihood(relaxing, lw.Trajectories(TIMES, values, lower=1.0), jumps=0.5)
    assert found == pytest.approx(particle_filter(values, density, 0.5), abs=0.25)


def test_a_coarsely_sampled_panel_is_recovered_with_standard_errors():
    """Two relaxation times lie between the samples, where one Euler step would be far off."""

    def model(data):
        volatility = pyro.sample("volatility", dist.LogNormal(-1.0, 0.5))
        with pyro.plate("subjects", len(data)):
            level = pyro.sample("level", dist.Normal(1.0, 1.0))
            terms = lambda t, x, level, s: level - x, lambda t, x, level, s: s
            args = {"args": (level, volatility), "t0": 0.0}
            lw.observe("y", dist.Delta(lw.solve_sde(*terms, [0.0], data.times, **args)), data)

    data = panel(60, torch.arange(2.0, 13, 2), noise=0.0, spread=0.0)[0]
    fit = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), seed=0, progress=False)
    truth = {("volatility", "value"): 0.8, ("level", "median"): 2.0, ("level", "sd"): 0.5}
    for name, value in truth.items():
        row = fit.estimates().loc[name]
        assert abs(row["estimate"] - value) < 3 * row["se"] < 0.5 * value
    assert float(lw.residuals(fit, data)["npde"].std()) == pytest.approx(1, abs=0.12)


def test_a_value_that_needs_other_times_states_is_refused():
    def model(data):
        with pyro.plate("subjects", len(data)):
            level = pyro.sample("level", dist.Normal(2.0, 0.5))
            terms = lambda t, x, level: level - x, lambda t, x, level: 0.8
            states = lw.solve_sde(*terms, [0.0], data.times, args=(level,), t0=0.0)
            lw.observe("y", dist.Normal(states.cumsum(-2), 0.3), data)

    with pytest.raises(ValueError, match="each value to follow from the state at its own time"):
        lw.fit(model, panel(8, TIMES)[0], steps=2, refine=True, progress=False)
