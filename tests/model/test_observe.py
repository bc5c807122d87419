import math
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import pyro_localw2 as lw
from benchmarks.study_models import tumour

NAN = math.nan


def log_prob(model, *args):
    return poutine.trace(model).get_trace(*args).log_prob_sum()


def test_the_likelihood_masks_gaps_and_censors():
    data = lw.Trajectories(
        [0, 1, 2], [[[0.1], [NAN], [2.0]], [[5.0], [1.0], [NAN]]], lower=0.5, upper=4.0
    )
    mean = torch.ones(2, 3, 1, requires_grad=True)

    def model():
        with pyro.plate("subjects", 2):
            lw.observe("y", dist.Normal(mean, 2.0), data)

    normal, total = stats.norm(1, 2), log_prob(model)
    expected = normal.logcdf(0.5) + normal.logpdf(2) + normal.logsf(4) + normal.logpdf(1)
    assert total.item() == pytest.approx(expected, rel=1e-5)
    assert torch.equal(torch.autograd.grad(total, mean)[0] == 0, ~data.mask | (data.values == 1))


def test_a_failed_solve_has_zero_likelihood_in_that_run_alone():
    data = lw.Trajectories([0.0, 1.0], torch.ones(2, 2, 1))

    def model(k):
        with pyro.plate("subjects", 2):
            x = lw.solve_ode(lambda t, x, k: k * x * x, torch.ones(1), data.times, args=(k,))
            lw.observe("x", dist.Normal(x, 1.0), data)

    assert log_prob(model, torch.tensor([0.1, 5.0])) == -math.inf
    assert log_prob(model, torch.tensor([0.1, 0.2])).isfinite()


def test_the_same_model_runs_under_pyros_algorithms():
    values = torch.tensor([[9.0, 60.0, 250.0], [12.0, NAN, 300.0], [8.0, 50.0, NAN]])
    data = lw.Trajectories([5.0, 10.0, 15.0], values[..., None])
    elbo = Trace_ELBO(num_particles=2, vectorize_particles=True)
    svi = SVI(tumour, AutoNormal(tumour), pyro.optim.Adam({"lr": 0.05}), elbo)
    losses = [svi.step(data) for _ in range(60)]
    assert sum(losses[-10:]) < sum(losses[:10])
    mcmc = MCMC(NUTS(tumour, max_tree_depth=4), 5, 15, disable_progbar=True)
    mcmc.run(data)
    assert mcmc.get_samples()["alpha"].std(0).min() > 0
    fresh = Predictive(poutine.uncondition(tumour), num_samples=4, parallel=True)(data)["volume"]
    assert fresh.shape == (4, 3, 3, 1)
    assert fresh.isfinite().all()
    assert fresh.unique().numel() == 36


def test_real_tumours_match_the_reference(shared_data):
    data = lw.read_table(
        shared_data / "tumour_breast.tsv", id="ID", time="Time", value="Observation"
    )
    result = lw.fit(tumour, data, seed=0, progress=False)
    summary = result.summary().loc[["alpha", "beta"]]
    assert summary["median"].tolist() == pytest.approx([0.586, 0.0735], rel=0.1)
    assert summary["sd_log"].tolist() == pytest.approx([0.198, 0.256], rel=0.25)
    assert result.correlation().loc["alpha", "beta"] > 0.9


def test_censored_values_do_not_bias_the_fit(model, data, quick, recovered):
    recovered(quick(model, data.replace(lower=1.3, upper=4.5), steps=300).sample(5000))


def test_unequal_designs_and_unmeasured_subjects(model, own, quick, recovered):
    times = (2 * torch.rand(120, 4)).sort().values
    values = own["a"][:, None] + own["b"][:, None] * times + 0.1 * torch.randn(120, 4)
    values[torch.rand(120, 4) < 0.2], values[7] = NAN, NAN
    with pytest.warns(UserWarning, match="no measurements and are left out of the loss: 7"):
        result = quick(model, lw.Trajectories(times, values[..., None]), steps=300)
    recovered(result.sample(5000), tolerance=0.3)


def test_snapshots_of_different_subjects_with_an_unknown_initial_state(quick, recovered):
    times = torch.tensor([0.0] * 150 + [1.0] * 100 + [2.5] * 250)[:, None]
    own = {"start": 2 * (0.1 * torch.randn(500)).exp(), "k": 0.8 * (0.25 * torch.randn(500)).exp()}
    values = own["start"][:, None] * torch.exp(-own["k"][:, None] * times)

    def model(data):
        with pyro.plate("cells", len(data)):
            start = pyro.sample("start", dist.LogNormal(0.3, 0.4))
            k = pyro.sample("k", dist.LogNormal(-0.7, 0.5))
            x = lw.solve_ode(
                lambda t, x, k: -k * x, start[..., None], data.times, args=(k,), t0=0.0
            )
            lw.observe("x", dist.Delta(x), data)

    result = quick(model, lw.Trajectories(times, values[..., None]), steps=300)
    recovered(result.sample(5000), own, tolerance=0.3)


@pytest.mark.parametrize("rule", ["measured", "simulated", None])
def test_dropout_is_applied_to_the_simulation_or_warned_of(rule, quick):
    own, times = 0.9 * (0.3 * torch.randn(200)).exp(), torch.linspace(0.2, 2, 8)
    values = torch.exp(own[:, None] * times)
    gone = (values > 6).cumsum(1) > (rule == "measured")
    data = lw.Trajectories(times, values.masked_fill(gone, NAN)[..., None])

    def model(data):
        with pyro.plate("subjects", len(data)):
            x = torch.exp(pyro.sample("k", dist.LogNormal(-0.5, 0.5))[..., None] * data.times)
            until = {"measured": lambda y: y > 6, "simulated": x > 6, None: None}[rule]
            lw.observe("x", dist.Normal(x, 0.01), data, until=until)

    if rule is None:
        with pytest.warns(UserWarning, match="last value predicts.*until="):
            lw.LocalW2Loss().loss(model, lw.AutoSNN(model), data)
        return
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert lw.scaled_error(own, quick(model, data, steps=250).sample(5000)["k"]) < 0.03


def test_dropout_at_random_is_not_warned_of(model, data):
    gone = torch.arange(5) > torch.randint(1, 5, (len(data), 1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        thinned = data.replace(values=data.values.masked_fill(gone[..., None], NAN))
        assert lw.LocalW2Loss().loss(model, lw.AutoSNN(model), thinned) > 0


def test_misfit_goes_into_the_noise_as_in_a_likelihood(model, data, quick):
    bend = 0.3 * torch.tensor([1.0, -0.5, -1.0, -0.5, 1.0])  # orthogonal to every line
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fitted population does not reproduce")
        result = quick(model, data.replace(values=data.values + bend[:, None]), refine=True)
    expected = (0.1**2 + bend.square().sum() / 3).sqrt()
    assert result.summary().loc["noise", "median"] == pytest.approx(float(expected), rel=0.2)
