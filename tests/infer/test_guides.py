import copy
import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoGuideList

import pyro_localw2 as lw
from pyro_localw2.population.networks import PublishedNetwork, uncertain_linear

GUIDES = {
    "network": lw.AutoSNN,
    "residual": lambda m: lw.AutoSNN(m, hidden=(8, 8), activation="elu", residual=True),
    "relu": lambda m: lw.AutoSNN(m, activation="relu"),
    "linear": lambda m: lw.AutoSNN(m, activation="linear"),
    "gaussian": lw.AutoGaussianPopulation,
    "particles": lw.AutoParticles,
}
pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")


@pytest.mark.parametrize("kind", GUIDES)
def test_every_guide_starts_at_the_prior_recovers_and_reloads(
    kind, model, data, quick, recovered, tmp_path
):
    guide = GUIDES[kind](model)
    low, middle, high = guide.quantiles([0.1587, 0.5, 0.8413], data)["b"].log().tolist()
    assert (low, middle, high) == pytest.approx((-0.5, 0.0, 0.5), abs=0.08)
    result = quick(model, data, guide=guide, steps=400 if kind == "particles" else 250)
    recovered(result.sample(5000))
    result.save(tmp_path / "fit")
    again = lw.load(tmp_path / "fit", model)
    assert type(again.guide) is type(guide)
    assert torch.equal(again.sample(9, seed=1)["b"], result.sample(9, seed=1)["b"])
    assert again.guide.median(data) == guide.median(data)


def test_drawing_outputs_has_the_law_of_drawing_weights():
    inputs, mean, sd = torch.randn(1, 3), torch.randn(3, 2), torch.rand(3, 2)
    outputs = uncertain_linear(inputs.expand(40_000, 3), mean, sd, torch.ones(2))
    direct = (inputs @ torch.normal(mean.expand(40_000, 3, 2), sd))[:, 0] + 1
    assert lw.scaled_error(direct[:, 0], outputs[:, 0]) < 1e-3
    assert lw.scaled_error(direct[:, 1], outputs[:, 1]) < 1e-3


@pytest.mark.parametrize(("variances", "power"), [(False, 2), (True, 1)])
def test_the_published_initial_spread_is_an_sd_or_a_variance(variances, power):
    network = PublishedNetwork(4000, 0, [], "elu", False, 0.04, [0, 0], [0, 0], variances)
    found = network.rsample(torch.zeros(200, 0))[0].detach().var(0).mean()
    exact = float((0.04 * torch.randn(10**5)).abs().pow(power).mean())
    assert float(found) == pytest.approx(exact, rel=0.1)


def test_the_published_network_starts_at_its_biases_whatever_the_prior(model, data):
    median = lw.AutoSNN.published(model, bias=(0.0, 0.0), output_bias=([-3.0, 7.0], 0.0)).median(
        data
    )
    assert (float(median["a"]), float(median["b"])) == pytest.approx((-3, 7), abs=0.01)


def test_an_independent_gaussian_population_has_no_correlation(model, data, quick, fitted):
    guide = lw.AutoGaussianPopulation(model, correlated=False)
    assert abs(quick(model, data, guide=guide, steps=60).correlation().loc["a", "b"]) < 0.03
    assert fitted.correlation().loc["a", "b"] > 0.4


@pytest.mark.parametrize(
    "prior",
    [
        dist.Uniform(2.0, 3.0),
        dist.Beta(2.0, 5.0),
        dist.Pareto(2.0, 3.0),
        dist.HalfCauchy(1.0),
        dist.Dirichlet(torch.ones(3)),
        dist.LogNormal(torch.zeros(2), 100.0).to_event(1),
        dist.Uniform(torch.tensor([0.0, 5.0]), torch.tensor([1.0, 6.0])).to_event(1),
        dist.MultivariateNormal(torch.zeros(2), torch.eye(2)),
        dist.LKJCholesky(3, 1.0),
    ],
    ids=repr,
)
def test_draws_lie_in_any_support(prior, quick, tmp_path):
    def model(y):
        with pyro.plate("subjects", len(y)):
            x = pyro.sample("x", prior)
            pyro.sample("y", dist.Normal(x.reshape(len(y), -1)[:, -1].clamp(-9, 9), 1.0), obs=y)

    quick(model, torch.randn(20), steps=3).save(tmp_path / "fit")
    draws = lw.load(tmp_path / "fit").sample(500)["x"]
    assert draws.shape == (500, *prior.event_shape)
    assert draws.isfinite().all()
    assert prior.support.check(draws).all()


@pytest.mark.parametrize("subjects", [1, 7, 500])
@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_takes_any_number_of_subjects(fitted, model, subjects, parallel):
    design = lw.Trajectories(torch.arange(3.0), subjects=subjects)
    draws = Predictive(model, guide=fitted.guide, num_samples=4, parallel=parallel)(design)
    assert draws["y"].shape == (4, subjects, 3, 1)
    assert draws["a"].unique().numel() >= 4 * subjects - 2


def test_a_guide_follows_the_models_own_subsample(model, data):
    rows, seen = torch.tensor([5, 3, 9, 11]), []

    def sampled(data):
        with pyro.plate("subjects", len(data), subsample=rows) as index:
            seen.append(index)
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            lw.observe("y", dist.Normal(a[..., None].expand(*a.shape, 5), 1.0), data[index])

    guide = lw.AutoSNN(sampled)
    trace = poutine.trace(guide).get_trace(data)
    poutine.replay(sampled, trace)(data)
    lw.LocalW2Loss().loss(sampled, guide, data)
    assert all(torch.equal(index, rows) for index in seen)


def test_two_guides_share_nothing_and_state_dict_moves_everything(model, data, fitted):
    before = fitted.guide.median(data)
    other = lw.AutoSNN(model)
    svi = SVI(model, other, pyro.optim.Adam({"lr": 0.1}), lw.LocalW2Loss())
    fitted.guide(data)
    start = other.median(data)
    assert abs(start["a"]) < 0.1
    for _ in range(3):
        svi.step(data)
    assert other.median(data) != start
    assert fitted.guide.median(data) == before
    for receiver in (other, lw.AutoSNN(model)):
        receiver.load_state_dict(fitted.guide.state_dict())
        receiver(data)
        assert receiver.median(data) == before


def test_copies_leave_the_guide_whole_and_hold_no_data(model, data, fitted):
    twin, pickled = copy.deepcopy(fitted.guide), pickle.dumps(fitted.guide)
    assert set(twin(data)) == set(fitted.guide(data)) == {"noise", "a", "b"}
    assert data.values[3].numpy().tobytes() not in pickled
    assert pickle.loads(pickled).median() == fitted.guide.median()


@pytest.mark.parametrize("pyros_own", [False, True])
def test_a_list_gives_sites_their_own_networks(
    model, data, own, quick, recovered, pyros_own, tmp_path
):
    # Separate networks are independent, so the truth has to be.
    data = data.replace(values=data.values + (own["a"].roll(1) - own["a"])[:, None, None])
    guide = AutoGuideList(model)
    guide.append(lw.AutoSNN(poutine.block(model, expose=["a"])))
    guide.append(lw.AutoSNN(poutine.block(model, expose=["b"])))
    guide.append((AutoDelta if pyros_own else lw.AutoSNN)(poutine.block(model, expose=["noise"])))
    result = quick(model, data, guide=guide)
    recovered(result.sample(5000), tolerance=0.25)
    assert abs(result.correlation().loc["a", "b"]) < 0.04
    assert set(guide.median(data)) == set(guide(data)) == {"a", "b", "noise"}
    result.save(tmp_path / "fit")
    assert lw.load(tmp_path / "fit", model).summary().equals(result.summary())
    if pyros_own:
        with pytest.raises(ValueError, match="has 120 subjects, but the model's has 9"):
            lw.LocalW2Loss().loss(model, guide, data[:9])


def test_module_local_params_train(model, data):
    with pyro.settings.context(module_local_params=True):
        guide = lw.AutoSNN(model)
        module = lw.LocalW2Loss()(model, guide)
        module(data)
        optimiser = torch.optim.Adam(module.parameters(), 0.05)
        for _ in range(60):
            optimiser.zero_grad()
            module(data).backward()
            optimiser.step()
    assert float(guide.median()["a"]) == pytest.approx(1, abs=0.2)


def test_an_elbo_with_a_population_guide_warns(model, data):
    with pytest.warns(UserWarning, match="not a bound"):
        Trace_ELBO().loss_and_grads(model, lw.AutoSNN(model), data)


def test_covariates_condition_the_population(quick):
    weight, group = 70 + 10 * torch.randn(300), ["slow", "fast"] * 150
    own = 0.05 * (weight - 70) + torch.arange(300) % 2 + 0.2 * torch.randn(300)
    covariates = {"weight": weight, "group": group}
    data = lw.Trajectories([0.0], own[:, None, None], covariates=covariates)

    def static(data):
        with pyro.plate("subjects", len(data)):
            lw.observe("y", dist.Delta(pyro.sample("x", dist.Normal(0.0, 1.0))[..., None]), data)

    result = quick(static, data, guide=lw.AutoSNN(static, covariates=list(covariates)), steps=300)
    for at, mean in (((60, "slow"), -0.5), ((80, "fast"), 1.5)):
        draws = result.sample(4000, covariates=dict(zip(covariates, at, strict=True)))["x"]
        assert (float(draws.mean()), float(draws.std())) == pytest.approx((mean, 0.2), abs=0.09)
    with pytest.raises(ValueError, match=r"no value for \['group'\]"):
        result.sample(1, covariates={"weight": 70})
    with pytest.raises(ValueError, match="'medium'"):
        result.sample(1, covariates={"weight": 70, "group": "medium"})


@pytest.mark.parametrize("prior", [dist.Bernoulli(0.5), dist.Categorical(torch.ones(2))], ids=repr)
def test_a_class_is_learned_jointly_with_a_continuous_site(prior, quick):
    fast = (torch.arange(200) < 50).float()
    y = torch.stack([3 * fast + 0.1 * torch.randn(200), 1 + fast + 0.3 * torch.randn(200)], 1)

    def model(y):
        with pyro.plate("subjects", len(y)):
            level = torch.tensor([0.0, 3.0])[pyro.sample("class", prior).long()]
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(torch.stack([level, x], -1), 0.1).to_event(1), obs=y)

    draws = quick(model, y, steps=350).sample(5000)
    chosen = draws["class"] == 1
    assert float(chosen.float().mean()) == pytest.approx(0.25, abs=0.04)
    assert float(draws["x"][chosen].mean() - draws["x"][~chosen].mean()) == pytest.approx(
        1, abs=0.2
    )


def test_what_cannot_be_trained_is_refused_by_name(data):
    def model(data, inside, outside):
        pyro.sample("switch", outside)
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("copies", inside)
            lw.observe("y", dist.Normal(x[..., None] * data.times, 1.0), data)

    normal = dist.Normal(0.0, 1.0)
    with pytest.raises(ValueError, match=r"'copies', a Poisson inside.*keep_prior"):
        lw.AutoSNN(model)(data, dist.Poisson(3.0), normal)
    with pytest.raises(ValueError, match=r"'switch', a Bernoulli outside"):
        lw.AutoSNN(model)(data, normal, dist.Bernoulli(0.5))
    with pytest.raises(ValueError, match=r"keep_prior names \['copy'\]"):
        lw.AutoSNN(model, keep_prior=["copy"])(data, normal, normal)
    with pytest.raises(ValueError, match="activation='gelu'"):
        lw.AutoSNN(model, activation="gelu")
    with pytest.raises(ValueError, match="no negative setting"):
        lw.AutoParticles(model, entropy=-math.pi)
