import copy
import math

import numpy as np
import ot
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO

from pyro_localw2 import AutoSNN, LocalW2Loss, Trajectories, observe
from pyro_localw2.baselines import (
    AutoBNN,
    MeanVarianceLoss,
    MMDLoss,
    MSELoss,
    NotApplicableError,
    TimeDecoupledW2Loss,
    WGANLoss,
)


def w2(x, y):
    return ot.emd2([], [], ot.dist(x.detach().numpy(), y.detach().numpy()))


def mmd(x, y):
    points = torch.cat([x, y])
    squares = (points[:, None] - points).square().sum(-1)
    bandwidth = squares.detach().sum() / (len(points) * (len(points) - 1))
    kernel = sum((-squares / (bandwidth * c)).exp() for c in (0.25, 0.5, 1, 2, 4))
    n = len(x)
    return kernel[:n, :n].mean() - 2 * kernel[:n, n:].mean() + kernel[n:, n:].mean()


def mse(x, y):
    return sum(torch.dist(a, b) ** 2 for a, b in zip(x, y, strict=True)) / len(x)


def mean_variance(x, y):
    def variance(z):
        return sum(torch.dist(row, z.mean(0)) ** 2 for row in z)

    return mse(x, y) + abs(variance(x) - variance(y))


FORMULAS = [
    (TimeDecoupledW2Loss, w2),
    (MMDLoss, mmd),
    (MSELoss, mse),
    (MeanVarianceLoss, mean_variance),
]


def case(gaps=False):
    """Data, a simulation, and a model that simulates exactly that."""
    values = torch.randn(9, 4, 2, dtype=torch.float64)
    simulated = (0.5 + 2 * torch.randn_like(values)).requires_grad_()
    if gaps:
        values[:3, 0] = values[5, 1] = values[:, 2] = math.nan

    def model(data):
        with pyro.plate("subjects", len(data)):
            observe("y", dist.Delta(simulated), data)

    return Trajectories([1, 2, 3, 4], values), simulated, model


def no_guide(data):
    pass


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(("loss", "formula"), FORMULAS)
def test_value_and_gradient_follow_the_formula(loss, formula, gaps):
    data, simulated, model = case(gaps)
    rows = [(t, data.mask[:, t, 0]) for t in range(4) if data.mask[:, t].any()]
    expected = sum(formula(data.values[r, t], simulated[r, t]) for t, r in rows) / len(rows)
    value = loss().differentiable_loss(model, no_guide, data)
    assert value.item() == pytest.approx(
        torch.as_tensor(expected, dtype=value.dtype).item(), rel=1e-9
    )
    if torch.is_tensor(expected):
        torch.testing.assert_close(*(torch.autograd.grad(x, simulated) for x in (value, expected)))


def test_time_decoupled_w2_is_the_published_loss_with_one_neighbourhood():
    data, simulated, _ = case()

    def model(values):
        with pyro.plate("subjects", len(values)):
            pyro.sample("y", dist.Delta(simulated, event_dim=2), obs=values)

    losses = TimeDecoupledW2Loss(), LocalW2Loss.published(math.inf)
    ours, published = (loss.loss(model, no_guide, data.values) for loss in losses)
    assert ours == pytest.approx(published)


def test_random_slices_are_unbiased():
    data, _, model = case()
    loss = MSELoss(slices=1)
    seen = {loss.loss(model, no_guide, data) for _ in range(40)}
    assert len(seen) == 4
    assert np.mean(list(seen)) == pytest.approx(MSELoss().loss(model, no_guide, data))


def test_wgan_value_and_critic_objective_follow_the_formula():
    data, simulated, model = case()
    loss = WGANLoss(critic_rate=0.01)
    value = loss.differentiable_loss(model, no_guide, data)
    critic = loss._state.measure.critic
    centre, sd = data.values.mean((0, 1)), data.values.std((0, 1), correction=0)
    real, fake = (((x - centre) / sd).flatten(1) for x in (data.values, simulated))

    def f(x):
        return (x @ critic.first.weight.T + critic.first.bias).clamp(min=0) @ critic.last.weight[0]

    torch.testing.assert_close(value, f(real).mean() - f(fake).mean())
    torch.manual_seed(1)
    objective = critic.objective(real, fake)
    torch.manual_seed(1)
    between = real + torch.rand(9, 1, dtype=torch.float64) * (fake - real)
    (slopes,) = torch.autograd.grad(f(between).sum(), between, create_graph=True)
    expected = f(fake).mean() - f(real).mean() + 10 * ((slopes.norm(dim=1) - 1) ** 2).mean()
    torch.testing.assert_close(objective, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, critic.first.weight) for x in (objective, expected))
    )


def test_wgan_critic_learns_only_in_training_and_is_not_copied():
    data, _, model = case()
    loss = WGANLoss(critic_rate=0.01)
    before = loss.loss(model, no_guide, data)
    assert loss.loss(model, no_guide, data) == before
    for _ in range(10):
        loss.loss_and_grads(model, no_guide, data)
    assert loss.loss(model, no_guide, data) > before + 1
    assert copy.deepcopy(loss)._state is None


@pytest.mark.parametrize(
    ("guide", "loss", "spread"),
    [
        (AutoSNN, TimeDecoupledW2Loss, (0.35, 0.7)),
        (AutoSNN, MMDLoss, (0.35, 0.7)),
        (AutoSNN, MeanVarianceLoss, (0.35, 0.7)),
        (AutoSNN, lambda: WGANLoss(critic_rate=0.02, critic_samples=64), (0.25, 0.9)),
        (AutoSNN, MSELoss, (0, 0.2)),
        (AutoBNN, Trace_ELBO, (0, 0.2)),
    ],
)
def test_trains_in_pyros_own_loop(line, lines, guide, loss, spread):
    data, guide = lines(60), guide(line)
    optim = pyro.optim.ClippedAdam({"lr": 0.06, "lrd": 0.988, "betas": (0.8, 0.9)})
    svi = SVI(line, guide, optim, loss())
    for _ in range(200):
        svi.step(data)
    slopes = guide.population.sample(4000)["slope"]
    # Mean²+Var weighs the variance N times more than the mean, and so barely learns the mean.
    assert loss is MeanVarianceLoss or abs(slopes.mean() - 1) < 0.3
    assert spread[0] < slopes.std() < spread[1]


def test_bnn_elbo_is_the_weights_divergence_minus_the_likelihood(line, lines):
    data, guide = lines(7), AutoBNN(line, prior_sd=0.5)
    guide(data)
    torch.manual_seed(3)
    slopes = guide(data)["slope"]
    torch.manual_seed(3)
    value = Trace_ELBO().differentiable_loss(line, guide, data)
    likelihood = dist.Normal(slopes[:, None] * data.times, 0.3).log_prob(data.values[..., 0])
    layers = [dist.Normal(mean, sd.abs()) for mean, sd in guide._uncertain_weights()]
    assert len(layers) >= 2
    prior = dist.Normal(0.0, 0.5)
    expected = (
        sum(torch.distributions.kl_divergence(x, prior).sum() for x in layers) - likelihood.sum()
    )
    torch.testing.assert_close(value, expected)
    weights = list(guide.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(x, weights) for x in (value, expected)), rtol=1e-3, atol=1e-2
    )


@pytest.mark.parametrize("loss", [TimeDecoupledW2Loss, MMDLoss, MeanVarianceLoss, WGANLoss])
def test_unequal_times_are_refused(loss):
    data, _, model = case()
    data = data.replace(times=torch.rand(9, 4).cumsum(1))
    with pytest.raises(NotApplicableError, match="different times"):
        loss().loss(model, no_guide, data)
    assert MSELoss().loss(model, no_guide, data) > 0


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: MMDLoss(slices=0), "slices=0"),
        (lambda: WGANLoss(critic_rate=0), "critic_rate=0"),
        (lambda: AutoBNN(no_guide, prior_sd=-1), "prior_sd=-1"),
    ],
)
def test_bad_settings_are_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()
