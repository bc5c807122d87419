"""The bound model gives the same answer however the model has to be batched."""

import math
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from pyro_localw2.model.bound import bind
from pyro_localw2.model.subjects import Subjects

DATA = lw.Trajectories(
    [0.0, 1.0, 2.0], [[[0.1], [math.nan], [2.0]], [[5.0], [1.0], [0.7]]], lower=0.5, upper=4.0
)


def model_of(kind):
    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with pyro.plate("subjects", 2 if kind == "fixed" else len(data)):
            slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
            slope = slope[..., None] if kind == "batched" else slope.reshape(len(data), 1)
            lw.observe("y", dist.Normal(slope * data.times, noise[..., None]), data)

    return model


@pytest.mark.parametrize(
    ("kind", "ways"),
    [("batched", (True, True)), ("stacked", (False, True)), ("fixed", (False, False))],
)
def test_the_likelihood_masks_and_censors_for_a_batch_of_draws(kind, ways):
    shared, slopes = {"noise": torch.tensor(2.0)}, torch.randn(5, 2)
    bound = bind(model_of(kind), Subjects.among((DATA,)), {}, "subjects", shared, None)
    assert (bound.batchable, bound.divisible) == ways
    first, second = (stats.norm(slopes[:, i, None].numpy() * [0, 1, 2], 2) for i in (0, 1))
    expected = [
        first.logcdf(0.5)[:, 0] + first.logpdf(2)[:, 2],
        second.logsf(4)[:, 0] + second.logpdf(1)[:, 1] + second.logpdf(0.7)[:, 2],
    ]
    found = bound.log_likelihood(shared, {"slope": slopes}, 5)
    assert found.T.tolist() == [pytest.approx(x, rel=1e-5) for x in expected]
    assert bound.simulate(shared, None, 3).values.shape == (3, 2, 3, 1)


def test_a_value_between_two_limits_has_the_probability_of_that_interval():
    limit = [[[0.2], [math.nan]], [[math.nan], [6.0]]]
    values = [[[0.3], [0.1]], [[1.0], [5.0]]]
    data = lw.Trajectories([0.0, 1.0], values, lower=0.5, upper=4.0, limit=limit)

    def model(data):
        with pyro.plate("subjects", len(data)):
            lw.observe("y", dist.Normal(torch.ones(len(data), 2), 2.0), data)

    found = bind(model, Subjects.among((data,)), {}, "subjects", {}, None).log_likelihood({}, {}, 1)
    cdf, pdf = stats.norm(1, 2).cdf, stats.norm(1, 2).pdf
    expected = [(cdf(0.5) - cdf(0.2)) * cdf(0.5), pdf(1) * (cdf(6) - cdf(4))]
    assert found[0].exp().tolist() == pytest.approx(expected, rel=1e-4)


def test_a_solve_that_fails_on_another_thread_is_not_counted_against_a_fit(model, data, quick):
    def blow_up():
        with pytest.warns(RuntimeWarning, match="solver failed"):
            lw.solve_ode(lambda t, y: y * y, torch.ones(len(data), 1), [0.0, 2.0])

    def disturbed(data):
        pool.submit(blow_up).result()
        model(data)

    with ThreadPoolExecutor(1) as pool:
        assert quick(disturbed, data, steps=3).losses == quick(model, data, steps=3).losses


def test_times_that_are_as_many_as_the_subjects_stay_times():
    def model(times, weight, values):
        with pyro.plate("subjects", len(values)):
            slope = weight * pyro.sample("slope", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(slope[..., None] * times, 1.0).to_event(1), obs=values)

    args = torch.arange(5.0), torch.rand(5), torch.rand(5, 5)
    bound = bind(model, Subjects.among(args), {}, "subjects", {}, None)
    times, weight, values = bound.on(torch.tensor([4, 4, 1, 0, 2])).subjects.args
    assert times is args[0] and weight[1] == args[1][4] and torch.equal(values[2], args[2][1])
