"""Each native part of a step, beside the torch route that it stands in for."""

import logging
import types

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyro_localw2 as lw
from pyro_localw2.infer.losses import matching
from pyro_localw2.infer.moments import linearising
from pyro_localw2.infer.moments.moves import Moves
from pyro_localw2.population.moves import shared_scalars
from pyro_localw2.population.networks import Network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
N, TIMES = 40, torch.linspace(0.2, 2, 11)


@given(st.integers(1, 3), st.integers(0, 2), st.sampled_from([[], [5]]), st.booleans())
def test_the_network_in_numpy_is_the_network_in_torch(width, inputs, hidden, correlated):
    network = Network(width, inputs, hidden, correlated=correlated).double()
    network.weights.data += 0.3 * torch.randn_like(network.weights)
    given, probe, found = torch.randn(9, inputs).double(), torch.randn(9, width), []
    for draw in (lambda x: network.rsample(x)[0], network.in_torch):
        torch.manual_seed(1)
        points = draw(given)
        found.append((points, torch.autograd.grad((points * probe).sum(), network.weights)))
    torch.testing.assert_close(*found)


def decay(data, k, start=1.0):
    start = (start * torch.ones_like(k))[..., None]
    return lw.solve_ode(lambda t, y, k: -k * y * y, start, data.times, args=(k,))[..., 0]


def plain(data):
    noise, start = (pyro.sample(x, dist.LogNormal(y, 0.3)) for x, y in (("noise", -2), ("y0", 0)))
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(0.0, 0.3))
        lw.observe("y", dist.Normal(decay(data, k, start), noise[..., None]), data)


def centred(data):
    mu, sd = pyro.sample("mu", dist.Normal(0.0, 1.0)), pyro.sample("sd", dist.HalfNormal(1.0))
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(mu, sd))
        lw.observe("y", dist.LogNormal(decay(data, k).log(), 0.1), data)


def kept(data):
    sd = pyro.param("sd", torch.tensor(0.3), constraint=dist.constraints.positive)
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(0.0, sd), infer={"keep_prior": True})
        share = pyro.sample("share", dist.Beta(4.0, 2.0)) * data.covariates["weight"]
        lw.observe("y", dist.StudentT(5.0, decay(data, k, share), 0.1), data)


def classes(data):
    with pyro.plate("subjects", len(data)):
        kind = pyro.sample("kind", dist.Categorical(torch.ones(3)))
        fast = pyro.sample("fast", dist.Bernoulli(0.3))
        k = pyro.sample("k", dist.LogNormal(0.0, 0.3)) * torch.tensor([0.5, 1.0, 2.0])[kind]
        lw.observe("y", dist.Normal(decay(data, k * (1 + fast)), 0.1), data)


def stopped(data):
    with pyro.plate("subjects", len(data)):
        level = decay(data, pyro.sample("k", dist.LogNormal(0.0, 0.3)))
        lw.observe("y", dist.Normal(level, 0.05), data, until=lambda y: y < 0.4)


def failing(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.Normal(0.3, 0.6))  # below -0.5 it blows up
        lw.observe("y", dist.Normal(decay(data, k), 0.1), data)


def far_out(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.Normal(0.0, 1.0))
        lw.observe("y", dist.Normal((k[..., None] ** 3 * data.times).exp(), 0.1), data)


def two_sites(data):
    with pyro.plate("subjects", len(data)):
        a, k = pyro.sample("both", dist.LogNormal(torch.zeros(2), 0.3).to_event(1)).unbind(-1)
        level = a[..., None] * (-k[..., None] * data.times).exp()
        lw.observe("y", dist.Delta(level), data, channel="y0")
        lw.observe("counts", dist.Poisson(5 * level), data, channel="y1")


def study(ragged=False, channels=1):
    times = (TIMES + 0.1 * torch.rand(N, 11)) if ragged else TIMES
    values = 1 / (1 + (0.3 * torch.randn(N, 1)).exp() * times) + 0.03 * torch.randn(N, 11)
    values = values.masked_fill(torch.rand(N, 11) < 0.2 * ragged, torch.nan)
    values = torch.stack([values, (5 * values).round()][:channels], -1)
    limits = {"lower": 0.3} if ragged else {}
    return lw.Trajectories(times, values, covariates={"weight": 1 + torch.rand(N)}, **limits)


def steps(model, data, count=8, between=lambda step: None, guide=lw.AutoSNN, **options):
    """Each step's loss and gradient at weights that stay, and whether the last was replayed."""
    pyro.clear_param_store()
    torch.manual_seed(1)
    guide, loss, found = guide(model), lw.LocalW2Loss(**options), []
    for step in range(count):
        between(step)
        with pyro.poutine.trace(param_only=True) as seen:
            value = loss.loss_and_grads(model, guide, data)
        weights = [x["value"].unconstrained() for x in seen.trace.nodes.values()]
        found.append((value, torch.cat([x.grad.flatten() for x in weights])))
        pyro.infer.util.zero_grads(weights)
    return found, loss._state.route.recorded is not None


def assert_as_in_torch(monkeypatch, *args, native=True, **options):
    found, replayed = steps(*args, **options)
    assert replayed == native
    options["compiled"] = False
    monkeypatch.setattr(matching, "covers", lambda *_: False)
    for (value, gradient), (expected, slope) in zip(found, steps(*args, **options)[0], strict=True):
        assert value == pytest.approx(expected, rel=2e-3)
        assert (gradient - slope).norm() < 0.01 * slope.norm()


@pytest.mark.parametrize(
    ("model", "ragged", "options"),
    [
        (plain, False, {}),
        (plain, True, {"num_particles": 2}),
        (plain, False, {"guide": lambda x: lw.AutoSNN(x, covariates=["weight"]), "radius": 1.0}),
        *((model, False, {}) for model in (centred, kept, classes, stopped, failing, two_sites)),
        (far_out, True, {}),
    ],
)
def test_a_native_step_is_the_step_in_torch(monkeypatch, model, ragged, options):
    assert_as_in_torch(monkeypatch, model, study(ragged, 1 + (model is two_sites)), **options)


@pytest.mark.parametrize(
    "kind", ["number", "tensor", "array", "class", "module", "data", "slot", "function", "list"]
)
def test_a_change_between_steps_is_followed_at_once(monkeypatch, kind):
    data, held = study(), {"number": 1.0, "tensor": torch.ones(1), "array": torch.ones(1).numpy()}
    config, long = types.ModuleType("config"), [1.0] * 200

    class Slotted:
        __slots__ = ("factor",)

    def function():
        return function.factor * slotted.factor * long[-1]

    slotted = Slotted()

    class Model:
        def __call__(self, data):
            factor = held["number"] * held["tensor"] * float(held["array"][0]) * self.attribute
            factor = factor * config.factor * function()
            with pyro.plate("subjects", len(data)):
                k = pyro.sample("k", dist.LogNormal(0.0, 0.3)) * data.covariates["weight"]
                lw.observe("y", dist.Normal(factor * (-k[..., None] * TIMES).exp(), 0.1), data)

    def change(step):
        if step not in (0, 6):
            return
        Model.attribute = config.factor = slotted.factor = function.factor = 1.0
        value, owners = 1.0 + step / 6, {"module": config, "slot": slotted, "function": function}
        if kind == "number":
            held[kind] = value
        elif kind == "list":
            long[-1] = value
        elif kind == "class":
            Model.attribute = value
        elif kind in owners:
            owners[kind].factor = value
        else:
            (data.covariates["weight"].numpy() if kind == "data" else held[kind])[:] = value

    assert_as_in_torch(monkeypatch, Model(), data, 12, change)


@pytest.mark.parametrize("in_data", [False, True])
def test_a_change_that_cannot_be_seen_is_found_by_the_next_check(caplog, in_data):
    hidden = bytearray(1)

    def model(data):
        factor, values = (1, data.values * hidden[0]) if in_data else (hidden[0], data.values)
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.3)) * factor
            level = dist.Normal((-k[..., None] * TIMES).exp(), 0.1)
            pyro.sample("y", level.to_event(1), obs=values[..., 0])

    def change(step):
        hidden[0] = 1 + (step > 6)

    with caplog.at_level(logging.INFO, "pyro_localw2"), pytest.warns(match="has changed"):
        assert not steps(model, study(), 52, change)[1]
    assert "native code" in caplog.text and "other values" in caplog.text


def with_a_hook(k):
    k = k * 1.0
    if k.requires_grad:
        k.register_hook(lambda grad: -grad)
    return k


def without_a_gradient(k):
    with torch.no_grad():
        fixed = k * k
    return k * fixed


@pytest.mark.parametrize(
    "change",
    [
        with_a_hook,
        without_a_gradient,
        lambda k: k * (1 + 1e-6 * torch.rand(())),
        lambda k: k / k.mean(-1, keepdim=True),
        lambda k, stray=torch.ones((), requires_grad=True): k * stray,  # noqa: B008
        lambda k, calls=[]: calls.append(1) or k,
    ],
)
def test_what_a_recording_would_miss_stays_in_torch(change):
    def model(data):
        with pyro.plate("subjects", len(data)):
            k = change(pyro.sample("k", dist.LogNormal(0.0, 0.3)))
            lw.observe("y", dist.Normal((-k[..., None] * TIMES).exp(), 0.1), data)

    assert not steps(model, study())[1]


def test_another_study_between_steps_leaves_nothing_behind():
    data, guide, loss = study(), lw.AutoSNN(plain), lw.LocalW2Loss()
    other = lw.Trajectories(TIMES, data.values + 3)
    usual = [loss.loss_and_grads(plain, guide, data) for _ in range(8)]
    assert loss.loss(plain, guide, other) > 5 * max(usual)
    assert max(loss.loss_and_grads(plain, guide, data) for _ in range(4)) < 2 * max(usual)


@pytest.mark.parametrize("model", [plain, lambda data: [plain(data), torch.rand(())]])
def test_values_that_are_written_through_numpy_are_seen(model):
    data, guide, loss = study(), lw.AutoSNN(model), lw.LocalW2Loss()
    usual = [loss.loss_and_grads(model, guide, data) for _ in range(8)]
    data.values.numpy()[:] += 3
    assert loss.loss_and_grads(model, guide, data) > 5 * max(usual)


def test_replayed_differences_are_those_of_the_model():
    data, guide, loss = study(), lw.AutoSNN(kept, covariates=["weight"]), lw.LocalW2Loss()
    loss.loss_and_grads(kept, guide, data)
    populations = [guide.population]
    with torch.no_grad():
        (arm,) = loss._state.as_arms(populations, (data,))
        moves = Moves(populations, shared_scalars(populations, arm.bound.plain.nodes))
        part, step = linearising._Individual(arm, populations), 0.5 * moves.sizes
        ours = part.replayed(moves, step.expand(12, -1))
        each = [part.mean(moves, step, i) - part.mean(moves, -step, i) for i in range(12)]
    theirs = torch.stack(each) / 2
    error = ((ours.var(0) + theirs.var(0)).sum() / 12).sqrt()
    assert (ours.mean(0) - theirs.mean(0)).norm() < 1.5 * error < 0.5 * theirs.mean(0).norm()
