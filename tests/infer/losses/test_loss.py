import math
import warnings

import numpy as np
import ot
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI
from torchdiffeq import odeint

import pyro_localw2 as lw

TIMES = torch.linspace(0, 2, 5)
LOSSES = {"default": lw.LocalW2Loss, "published": lambda: lw.LocalW2Loss.published(math.inf)}
pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")


def evaluate(loss, model, guide, *args):
    """The loss and the guide's gradient, from fixed random numbers."""
    torch.manual_seed(1)
    guide.prepare(*args)
    torch.manual_seed(2)
    value = loss.differentiable_loss(model, guide, *args)
    return value.item(), torch.cat(torch.autograd.grad(value, list(guide.parameters())))


def plain(y, mask=True, inside=False, **plate):
    with pyro.plate("subjects", len(y), **plate) as rows:
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.LogNormal(0.0, 0.5))
        seen = dist.Normal(a[..., None] + b[..., None] * TIMES, 0.1)
        if inside:
            pyro.sample("y", seen.mask(mask).to_event(1), obs=y[rows])
        else:
            with poutine.mask(mask=mask):
                pyro.sample("y", seen.to_event(1), obs=y[rows])


def test_stock_svi_recovers_the_population(model, data, recovered):
    guide = lw.AutoSNN(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), lw.LocalW2Loss())
    losses = [svi.step(data) for _ in range(300)]
    assert np.mean(losses[-50:]) < 0.5 * np.mean(losses[:5])
    recovered(guide.population.sample(5000), tolerance=0.3)
    assert svi.evaluate_loss(data) < losses[0]


def test_the_published_loss_is_the_emd2_loop():
    initial, observed, simulated = torch.rand(12, 2), *torch.randn(2, 12, 3, 2, dtype=torch.float64)
    data = lw.Trajectories([0.0, 1.0, 4.0], observed, initial=initial)

    def model(data):
        with pyro.plate("subjects", len(data)):
            lw.observe("y", dist.Delta(simulated), data)

    expected = 0.0
    for near in torch.cdist(initial, initial) <= 0.5:
        for time, weight in ((1, 0.25), (2, 0.75)):
            cost = ot.dist(observed[near, time].numpy(), simulated[near, time].numpy())
            expected += weight * ot.emd2([], [], cost) / 12
    found = lw.LocalW2Loss.published(0.5).loss(model, lambda data: None, data)
    assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("inside", [False, True])
def test_what_lies_under_a_mask_does_not_matter(kind, inside, data):
    y, guide = data.values[..., 0], lw.AutoSNN(plain)
    mask = torch.rand(y.shape if inside else y.shape[:1]) > 0.2
    results = []
    for filler in (0.0, -100.0, 1e30, math.nan):
        filled = torch.where(mask.view(len(y), -1), y, filler)
        guide(filled, mask, inside)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*no measurements")
            results.append(evaluate(LOSSES[kind](), plain, guide, filled, mask, inside))
    assert results[0][1].abs().sum() > 0
    for value, gradient in results[1:]:
        assert value == results[0][0]
        assert torch.equal(gradient, results[0][1])


def test_nothing_carries_over_between_data_sets(model, data, make_data):
    guide, used = lw.AutoSNN(model), lw.LocalW2Loss()
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), used)
    for _ in range(12):
        svi.step(data)
    other = make_data(seed=5)[0]
    after, fresh = (evaluate(loss, model, guide, other) for loss in (used, lw.LocalW2Loss()))
    assert after[0] == fresh[0]
    assert torch.equal(after[1], fresh[1])


def test_the_order_of_subjects_does_not_matter(model, data, fitted):
    def average(data):
        losses = [lw.LocalW2Loss(num_particles=10) for _ in range(10)]
        return np.mean([loss.loss(model, fitted.guide, data) for loss in losses])

    assert average(data[data.values[:, 0, 0].argsort()]) == pytest.approx(average(data), rel=0.15)


def test_a_subsampling_plate_trains_and_does_not_scale_the_loss(data, quick, recovered):
    y = data.values[..., 0]
    result = quick(plain, y, kwargs={"subsample_size": 40}, steps=250)
    recovered(result.sample(5000), tolerance=0.25)
    assert np.mean(result.losses[-50:]) < 1  # scaled by the plate's factor of 3, it is near 2


def test_a_penalty_trains_in_a_plain_torch_loop(model, data):
    guide, loss = lw.AutoSNN(model), lw.LocalW2Loss()
    guide(data)
    optimiser = torch.optim.Adam(guide.parameters(), 0.05)
    for _ in range(120):
        optimiser.zero_grad()
        penalty = 50 * (guide(data)["noise"] - 0.4) ** 2
        (loss.differentiable_loss(model, guide, data) + penalty).backward()
        optimiser.step()
    median = guide.median()
    assert (float(median["a"]), float(median["noise"])) == pytest.approx((1, 0.38), abs=0.1)


def test_a_view_can_be_a_function(model, data, quick, own):
    def start(residuals):
        return residuals[:, None, :, 0]

    draws = quick(model, data, loss=lw.LocalW2Loss(views=[start]), steps=100).sample(5000)
    assert float(draws["a"].mean()) == pytest.approx(float(own["a"].mean()), abs=0.1)
    assert float(draws["b"].median()) == pytest.approx(1.0, abs=0.1)  # at t = 0, b has no effect
    with pytest.raises(ValueError, match=r"must return \(3, clouds, 120, features\)"):
        quick(model, data, loss=lw.LocalW2Loss(views=[lambda residuals: residuals]))


def test_paths_join_across_sites_with_different_times(quick):
    z = torch.randn(150, 1, 1)
    first = lw.Trajectories([0.0, 1.0], z.expand(-1, 2, 1))
    second = lw.Trajectories([0.5, 2.0, 3.0], (-z + 0.3 * torch.randn_like(z)).expand(-1, 3, 1))

    def model(first, second):
        with pyro.plate("subjects", len(first)):
            for name, data in (("u", first), ("v", second)):
                x = pyro.sample(name, dist.Normal(0.0, 1.0))
                lw.observe(f"seen {name}", dist.Delta(x[..., None] + 0 * data.times), data)

    assert quick(model, first, second).correlation().loc["u", "v"] < -0.9


def test_a_model_that_knows_nothing_of_this_package(quick):
    rates = 1 + 0.2 * torch.randn(60)
    start = 1 + torch.rand(60)

    def model(y, *, times):
        scale = pyro.param("scale", torch.tensor(0.8))
        with pyro.plate("cells", y.shape[1]):
            k = pyro.sample("k", dist.LogNormal(-0.5, 0.5))
            x = odeint(lambda t, x: -k * x, start, times, method="rk4")
            pyro.sample("y", dist.Normal(scale * x.T, 0.01).to_event(1), obs=y.T)

    y = start * torch.exp(-rates * TIMES[:, None])
    loss = lw.LocalW2Loss(context=start, times=TIMES)
    draws = quick(model, y, loss=loss, kwargs={"times": TIMES}).sample(5000)
    assert lw.scaled_error(rates, draws["k"]) < 0.08
    assert float(draws["scale"][0]) == pytest.approx(1, abs=0.02)


def test_a_model_that_is_wrong_under_batching_is_run_one_at_a_time(data, quick, recovered):
    def model(data):
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            b = pyro.sample("b", dist.LogNormal(0.0, 0.5)) * (len(data) / len(a))
            lw.observe("y", dist.Normal(a[..., None] + b[..., None] * data.times, 0.1), data)

    recovered(quick(model, data).sample(5000))


@pytest.mark.parametrize("family", ["poisson", "negative binomial"])
def test_counts_train(family, quick):
    def counts(mean):
        if family == "poisson":
            return dist.Poisson(mean)
        return dist.NegativeBinomial(20.0, logits=(mean / 20).log())

    own = 8 * (0.4 * torch.randn(200)).exp()
    data = lw.Trajectories(TIMES, counts(own[:, None] * TIMES.exp()).sample()[..., None])

    def model(data):
        with pyro.plate("subjects", len(data)):
            size = pyro.sample("size", dist.LogNormal(1.0, 0.8))
            lw.observe("y", counts(size[..., None] * data.times.exp()), data)

    assert lw.scaled_error(own.log(), quick(model, data).sample(5000)["size"].log()) < 0.04


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("wild", [math.nan, math.inf, 1e15])
def test_a_diverging_draw_raises_the_loss_and_spares_the_weights(kind, wild, data, fitted):
    def model(data, factor):
        noise = pyro.sample("noise", dist.LogNormal(-1.5, 0.7))
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            b = pyro.sample("b", dist.LogNormal(0.0, 0.5))
            b = b * torch.where(b == b.amax(-1, keepdim=True), factor, 1.0)
            mean = a[..., None] + b[..., None] * data.times
            lw.observe("y", dist.Normal(mean, noise[..., None]), data)

    calm, _ = evaluate(LOSSES[kind](), model, fitted.guide, data, 1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value, gradient = evaluate(LOSSES[kind](), model, fitted.guide, data, wild)
    assert calm < value < math.inf
    assert gradient.isfinite().all()
    assert wild == 1e15 or any("failed or diverged" in str(each.message) for each in caught)


def test_the_population_leaves_the_region_where_solves_fail(quick):
    own = 0.3 * (0.15 * torch.randn(100)).exp()
    data = lw.Trajectories(TIMES[:4], (1 / (1 - own[:, None] * TIMES[:4]))[..., None])

    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(-0.5, 0.5))
            x = lw.solve_ode(lambda t, x, k: k * x * x, torch.ones(1), data.times, args=(k,))
            lw.observe("x", dist.Delta(x), data)

    with pytest.warns(UserWarning, match="failed or diverged"):
        result = quick(model, data, steps=300)
    assert lw.scaled_error(own, result.sample(5000)["k"]) < 0.05


def test_a_wild_value_is_named_and_harmless(model, data, quick, recovered, tmp_path):
    values = data.values.clone()
    values[17, 3] *= 1000
    ids = [f"mouse-{i}" for i in range(len(data))]
    with pytest.warns(UserWarning, match=r"subject mouse-17 at time 1\.5"):
        result = quick(model, data.replace(values=values, ids=ids), steps=300)
    recovered(result.sample(5000))
    assert result.summary().loc["noise", "median"] == pytest.approx(0.1, rel=0.2)
    result.save(tmp_path / "fit")
    assert b"mouse-17" not in (tmp_path / "fit").read_bytes()


def test_the_prior_pulls_only_on_request(model, data, quick, fitted):
    pulled = quick(model, data, loss=lw.LocalW2Loss(prior_weight=2000.0)).summary()
    assert fitted.summary().loc["a", "mean"] > 0.9 > 0.6 > pulled.loc["a", "mean"] > 0
    loss = lw.LocalW2Loss.published(math.inf, prior_weight=2000.0)
    pulled = quick(model, data, loss=loss, steps=100).summary()
    assert pulled.loc["noise", "median"] == pytest.approx(math.exp(-1.5), rel=0.15)


def test_small_neighbourhoods_keep_the_spread(model, data, quick, recovered):
    placed = data.replace(initial=torch.rand(len(data), 2))
    recovered(quick(model, placed, loss=lw.LocalW2Loss(radius=0.15)).sample(5000))
    for loss in (lw.LocalW2Loss(radius=0.001), lw.LocalW2Loss.published(0.001)):
        with pytest.raises(ValueError, match="spread cannot be learned"):
            quick(model, placed, loss=loss)
