import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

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
    assert result.subjects == subjects
    recovered(result.sample(5000), own, tolerance=0.25)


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
    from pyro_localw2.infer.training import Training

    whole, calls, step = (
        quick(model, data, steps=80, **options(model)),
        itertools.count(),
        Training.step,
    )

    def interrupted(self):
        if next(calls) == 63:
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(Training, "step", interrupted)
    settings = {"steps": 80, "checkpoint": tmp_path / "checkpoint"}
    with pytest.warns(UserWarning, match="interrupted after 63 steps"):
        partial = quick(model, data, **settings, **options(model))
    assert not partial.converged
    assert partial.losses == whole.losses[:63]
    assert same(quick(model, data, **settings, **options(model)), whole)
    assert next(calls) == 64 + 30
    with pytest.raises(ValueError, match="checkpoint of another"):
        quick(model, data[:100], **settings, **options(model))


def test_a_fit_that_is_still_drifting_says_so(model, data, monkeypatch):
    monkeypatch.setattr("pyro_localw2.infer.schedule._LONGEST", 120)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        far = data.replace(values=data.values + 30)
        result = lw.fit(model, far, seed=0, progress=False, learning_rate=0.005)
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
