import gc
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.infer import training
from pyro_localw2.infer.batches import Batches
from pyro_localw2.population.gate import Gate

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")


def same(first, second):
    a, b = first.sample(50, seed=0), second.sample(50, seed=0)
    return first.losses == second.losses and all(torch.equal(a[name], b[name]) for name in a)


def test_the_default_fit_recovers_the_population_and_says_nothing(fitted, recovered, own):
    draws, summary = fitted.sample(5000), fitted.summary()
    recovered(draws, tolerance=0.12)
    assert fitted.converged
    assert fitted.notices == []
    assert draws["noise"].unique().tolist() == pytest.approx([0.1], rel=0.15)
    assert summary["role"].to_dict() == {"noise": "shared", "a": "population", "b": "population"}
    assert summary.loc["b", "sd_log"] == pytest.approx(float(own["b"].log().std()), rel=0.12)


def test_a_seed_repeats_a_fit_and_spares_the_global_state(data, quick):
    def model(data):
        slope = pyro.param("slope", torch.tensor(1.0))
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            lw.observe("y", dist.Normal(a[..., None] + slope * data.times, 0.3), data)

    state = torch.get_rng_state()
    first, second, other = (quick(model, data, steps=20, seed=seed) for seed in (3, 3, 4))
    assert torch.equal(torch.get_rng_state(), state)
    assert same(first, second)
    assert not same(first, other)
    assert pyro.param("slope") == other.params["slope"] > 1.05


def with_a_param_and_a_layer(register=True):
    layer = torch.nn.Linear(1, 1)

    def model(data):
        slope = pyro.param("slope", torch.tensor(0.5), constraint=dist.constraints.positive)
        if register:
            pyro.module("layer", layer)
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))[..., None]
            mean = a + slope * data.times + layer(data.times[:, None] ** 2)[:, 0]
            lw.observe("y", dist.Normal(mean, 0.3), data)

    return model


def test_a_fit_continues_with_its_params_in_this_process_or_from_a_file(data, quick, tmp_path):
    model, fresh = with_a_param_and_a_layer(), with_a_param_and_a_layer()
    first = quick(model, data, steps=40)
    first.save(tmp_path / "fit")
    assert first.params["slope"] > 0.6
    for each, guide in (model, first.guide), (fresh, lw.load(tmp_path / "fit", fresh).guide):
        second = quick(each, data, guide=guide, steps=1, learning_rate=1e-6)
        torch.testing.assert_close(second.params, first.params, atol=1e-4, rtol=0)


def test_a_module_that_pyro_does_not_know_of_is_named(data, quick):
    with pytest.warns(UserWarning, match="2 module weight.* not trained"):
        quick(with_a_param_and_a_layer(register=False), data, steps=2)
    assert "not trained" not in str(quick(with_a_param_and_a_layer(), data, steps=2))


def test_two_fits_on_two_threads(model, data, quick):
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: quick(model, data, steps=20, seed=seed), (0, 1)))
    assert all(same(fit, quick(model, data, steps=20, seed=s)) for s, fit in enumerate(together))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_and_precision_do_not_matter(data, quick, recovered, unit, dtype):
    def model(data):
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(torch.zeros((), dtype=dtype), 1.0))
            b = pyro.sample("b", dist.LogNormal(torch.zeros((), dtype=dtype), 0.5))
            mean = a[..., None] + b[..., None] * data.times
            lw.observe("y", dist.Normal(unit * mean, unit * 0.1), data)

    draws = quick(model, data.replace(values=data.values.to(dtype) * unit), steps=150).sample(5000)
    assert draws["a"].dtype == dtype
    recovered(draws)


def test_ties_constant_channels_and_mostly_missing_values(quick):
    own = 2 + 0.5 * torch.randn(300)
    values = torch.stack([own[:, None].expand(-1, 20).round(decimals=1), torch.ones(300, 20)], -1)
    values[torch.rand(300, 20) < 0.9] = torch.nan

    def model(data):
        with pyro.plate("subjects", len(data)):
            x = pyro.sample("x", dist.Normal(0.0, 2.0))[..., None] + 0 * data.times
            lw.observe("y", dist.Delta(torch.stack([x, torch.ones_like(x)], -1)), data)

    with pytest.warns(UserWarning, match="no measurements"):
        result = quick(model, lw.Trajectories(torch.arange(20.0), values))
    assert lw.scaled_error(own, result.sample(5000)["x"]) < 0.04


@pytest.mark.parametrize(("subjects", "batch_size"), [(120, 40), (20_000, 512)])
def test_minibatches(model, make_data, quick, recovered, subjects, batch_size):
    data, own = make_data(subjects)
    result = quick(model, data, batch_size=batch_size)
    assert (result.subjects, result.notices) == (subjects, [])
    recovered(result.sample(5000), own, tolerance=0.25)


def test_nearby_minibatches_are_local_and_fair():
    data = lw.Trajectories([0.0], initial=torch.rand(1003, 2))
    batches = Batches((data,), 20, 1)
    drawn = [batches.draw_nearby()[0] for _ in range(3000)]
    assert torch.stack([x.initial.std(0).mean() for x in drawn]).median() < 0.1
    assert all(len(set(x.ids)) == 20 for x in drawn)
    counts = np.bincount(np.concatenate([x.ids for x in drawn]), minlength=1003)
    assert 30 < counts.min() <= counts.max() < 100


def test_a_wild_value_is_named_in_minibatches(model, data, quick):
    values = data.values.clone()
    values[7, 2] *= 1000
    with pytest.warns(UserWarning, match="subject 7 at time 1, .* is clipped"):
        quick(model, data.replace(values=values), batch_size=60, steps=90)


def test_steps_leave_nothing_behind(model, data):
    svi = pyro.infer.SVI(model, lw.AutoSNN(model), pyro.optim.Adam({}), lw.LocalW2Loss())

    def objects_after(steps):
        for _ in range(steps):
            svi.step(data)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(50)
    assert objects_after(190) - before < 100  # at step 250 a review fills some caches


def test_balancing_finds_the_way_along_a_ridge():
    balance, ridge = Gate(whitens=True), torch.tensor([[1.0, 1.0], [0.1, -0.1]])
    for _ in range(60):
        whitened = balance.backward(torch.randn(500, 2) @ ridge)
    along, across = torch.linalg.eigvalsh(whitened.T.cov()).sqrt()
    assert 0.6 < along / across < 0.8  # a tenth before, and 1 without the damping


def test_noise_takes_in_a_ripple_that_the_model_cannot_make(quick):
    times, own = torch.linspace(0, 1, 150), torch.randn(80, 4)
    waves = torch.cos(torch.pi * torch.arange(4.0)[:, None] * times)
    ripple = 0.04 * 2**0.5 * torch.sin(60 * times + 7 * torch.rand(80, 1))

    def model(data):
        noise = pyro.sample("noise", dist.LogNormal(-3.0, 1.0))
        with pyro.plate("subjects", len(data)):
            c = pyro.sample("c", dist.Normal(0.0, 1.5).expand([4]).to_event(1))
            lw.observe("y", dist.Normal(c @ waves, noise[..., None]), data)

    values = own @ waves + ripple + 0.03 * torch.randn(80, 150)
    result = quick(model, lw.Trajectories(times, values[..., None]), steps=None, refine=True)
    assert float(result.sample(1)["noise"]) == pytest.approx(0.05, rel=0.15)


@pytest.mark.parametrize(
    "options",
    [
        lambda model: {},
        lambda model: {"batch_size": 40},
        lambda model: {"guide": lw.AutoParticles(model)},
        lambda model: {"optim": pyro.optim.Adam({"lr": 0.01})},
    ],
    ids=["default", "minibatches", "particles", "pyro-optimiser"],
)
def test_ctrl_c_keeps_the_fit_and_a_checkpoint_resumes_it_exactly(
    model, data, quick, tmp_path, options, monkeypatch
):
    whole, calls, step = (
        quick(model, data, steps=80, **options(model)),
        itertools.count(),
        training.step,
    )

    def interrupted(*given):
        if next(calls) == 63:
            raise KeyboardInterrupt
        step(*given)

    monkeypatch.setattr(training, "step", interrupted)
    settings = {"steps": 80, "checkpoint": tmp_path / "checkpoint"}
    with pytest.warns(UserWarning, match="interrupted after 63 steps"):
        partial = quick(model, data, **settings, **options(model))
    assert not partial.converged
    assert partial.losses == whole.losses[:63]
    assert same(quick(model, data, **settings, **options(model)), whole)
    assert next(calls) == 64 + 30
    with pytest.raises(ValueError, match="checkpoint of another"):
        quick(model, data[:100], **settings, **options(model))


def test_a_fit_that_is_still_drifting_says_so(model, data, setting):
    setting("longest_hold", 120)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        far = data.replace(values=data.values + 30)
        result = lw.fit(model, far, seed=0, progress=False, learning_rate=0.005, refine=False)
    assert not result.converged
    assert any("has not settled" in notice for notice in result.notices)


def test_a_model_that_cannot_reach_the_data_says_so(data, quick):
    def flat(data):
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            lw.observe("y", dist.Delta(a[..., None] + 0 * data.times), data)

    assert any("does not reproduce the data" in x for x in quick(flat, data, steps=100).notices)


def test_names_stay_text_in_a_notebook(quick):
    def model(y):
        with pyro.plate("subjects", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("<b>", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    page = quick(model, torch.randn(9), steps=2)._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
