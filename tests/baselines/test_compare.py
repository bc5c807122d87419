import math
import warnings
from dataclasses import dataclass

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_localw2 import Trajectories, observe
from pyro_localw2.baselines import NotApplicableError, compare
from pyro_localw2.baselines.methods import METHODS, Method
from pyro_localw2.baselines.resources import metered
from pyro_localw2.baselines.scores import energy_score

TRUTH = {"slope": dist.Normal(1.0, 0.5).icdf(torch.linspace(0.0005, 0.9995, 1000))}
ODD = "<b>$\\wide_$"


@dataclass
class Gaussian:
    mean: float
    sd: float

    def sample(self, n, seed):
        noise = torch.randn(n, generator=torch.Generator().manual_seed(seed))
        return {"slope": self.mean + self.sd * noise}


def stated(mean, sd):
    return lambda model, data, seed: Gaussian(mean, sd)


def raising(error):
    def method(model, data, seed):
        raise error

    return method


def wary(model, data, seed):
    warnings.warn("<i>careful</i>", stacklevel=1)
    return Gaussian(1, 1.5)


@pytest.fixture(scope="module")
def stand_ins(line, lines):
    methods = {
        "broken": raising(RuntimeError("out of luck")),
        "right": stated(1, 0.5),
        "point": stated(1, 0),
        ODD: wary,
        "unsuited": raising(NotApplicableError("no likelihood")),
        "infinite": stated(math.inf, 1),
    }
    return compare(line, lines(150), methods, TRUTH, held_out=0.6, progress=False)


def test_failures_leave_the_other_results_standing(stand_ins):
    table = stand_ins.summary()
    assert list(table.status) == ["failed", "ok", "ok", "ok", "not applicable", "failed"]
    assert table[table.status != "ok"].drop(columns="status").isna().all().all()
    assert isinstance(stand_ins["broken"].exception, RuntimeError)
    for note in ("RuntimeError: out of luck", "unsuited: no likelihood", "not finite", "careful"):
        assert note in repr(stand_ins)


def test_the_true_population_scores_best_and_errors_are_as_defined(stand_ins):
    table = stand_ins.summary()
    assert table.behind["right"] == 0
    for label in ("point", ODD):
        assert table.behind[label] > 2 * table.behind_se[label] > 0
    assert table.scaled_error["point"] == pytest.approx(1)
    assert table.variance_error["point"] == pytest.approx(0.25, rel=0.01)
    assert stand_ins.populations().loc[ODD, ("slope", "std")] == pytest.approx(1.5, rel=0.03)


def test_labels_stay_text_in_the_figure_and_the_table(stand_ins):
    figure = stand_ins.plot()
    figure.canvas.draw()
    assert [x.get_text() for x in figure.axes[0].get_yticklabels()] == list(stand_ins.outcomes)
    assert "not applicable" in [text.get_text() for text in figure.axes[0].texts]
    plt.close(figure)
    assert not any(tag in stand_ins._repr_html_() for tag in ("<b>", "<i>"))
    with pytest.raises(ValueError, match="per-subject sites are"):
        stand_ins.plot(["slop"])


def test_energy_score_is_the_normal_crps_in_one_dimension():
    y, normal = torch.tensor([0.0, 0.7, -2.0]), dist.Normal(0.0, 1.0)
    exact = y * (2 * normal.cdf(y) - 1) + 2 * normal.log_prob(y).exp() - math.pi**-0.5
    # Three draws at a time, since a biased estimate would be far off with so few.
    scores = energy_score(y.repeat(3000)[:, None], torch.randn(3, 9000, 1))
    torch.testing.assert_close(scores.view(-1, 3).mean(0).float(), exact, atol=0.03, rtol=0)


def test_tuning_spends_its_budget_and_never_sees_held_out_subjects(line, lines, monkeypatch):
    seen = []

    def fitter(model, data, seed, mean):
        seen.append(sorted(data.ids))
        return Gaussian(mean, 0.5)

    monkeypatch.setitem(METHODS, "tuned", Method(fitter, [{"mean": x} for x in (6, 1, -3)]))
    data = lines(30)
    # The held-out subjects alone would favour a mean of 6.
    held = data[20:].replace(values=data.values[20:] + 5 * data.times[:, None])
    outcome = compare(line, data[:20], "tuned", held_out=held, tuning=2, progress=False)["tuned"]
    assert outcome.settings == {"mean": 1}
    assert seen == [list(range(20))] * 2
    assert [settings["mean"] for settings, _ in outcome.tried] == [6, 1]
    pinned = compare(line, data, "tuned", options={"tuned": {"mean": -3}}, progress=False)
    assert (pinned.summary().fits["tuned"], len(seen[-1]), pinned.held_out) == (1, 24, 6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_named_method_runs_and_exports(line, lines):
    options = {name: {"steps": 15} for name in METHODS}
    for name in ("pooled_nuts", "hierarchical_nuts"):
        options[name] |= {"chains": 2, "warmup": 3, "draws": 4}
    result = compare(line, lines(12), "all", held_out=0, tuning=1, options=options, progress=False)
    table = result.summary()
    assert list(table.status) == ["ok"] * len(METHODS), result
    assert list(table.index[table.r_hat.notna()]) == ["pooled_nuts", "hierarchical_nuts"]
    assert "score" not in table
    pytest.importorskip("arviz")
    exported = result.to_arviz("hierarchical_nuts")
    assert exported.posterior["slope"].shape == (2, 4, 12)
    assert exported.sample_stats["diverging"].shape == (2, 4)
    assert not hasattr(result.to_arviz("local_w2"), "posterior")


def test_a_comparison_repeats_and_leaves_no_trace(lines):
    layer = torch.nn.Linear(1, 1)
    before = layer.weight.detach().clone()

    def model(values):
        pyro.module("layer", layer)
        noise = pyro.param("noise", torch.tensor(0.5), constraint=dist.constraints.positive)
        with pyro.plate("subjects", len(values)):
            slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
            pyro.sample("y", dist.Normal(layer(slope[..., None]), noise).to_event(1), obs=values)

    methods = {"first": "local_w2", "between": "pooled_elbo", "second": "local_w2"}
    options, state = dict.fromkeys(methods, {"steps": 10}), torch.get_rng_state()  # noqa: RUF024
    values = lines(20).values[:, 0]
    table = compare(model, values, methods, tuning=1, options=options, progress=False).summary()
    assert list(table.status) == ["ok"] * 3
    assert table.score["first"] == table.score["second"]
    assert torch.equal(layer.weight, before) and torch.equal(torch.get_rng_state(), state)
    assert not list(pyro.get_param_store())


def test_likelihood_methods_do_not_apply_without_noise(lines):
    def model(data):
        with pyro.plate("subjects", len(data)):
            slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
            observe("y", dist.Delta(slope[..., None] * data.times), data)

    result = compare(model, lines(10), ["bnn", "pooled_elbo", "hierarchical_nuts"], progress=False)
    assert list(result.summary().status) == ["not applicable"] * 3
    plt.close(result.plot())
    with pytest.raises(ValueError, match="without noise"):
        result.to_arviz("bnn")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"methods": ["local_w2", "nuts"]}, "'nuts' is not a known method.*hierarchical_nuts"),
        ({"methods": []}, "methods is empty"),
        ({"options": {"mmd": {}}}, "options names"),
        ({"held_out": 1.0}, "held_out=1.0"),
        ({"held_out": 0.95}, "leaves 0 of 10"),
        ({"tuning": 0}, "tuning=0"),
        ({"truth": {"slop": [1.0, 2.0]}}, "per-subject sites are"),
        ({"truth": {"slope": 1.0}}, "has shape"),
        ({"truth": {"slope": [1.0, 1.0]}}, "Nothing in truth varies"),
    ],
)
def test_bad_arguments_are_refused_before_any_fit(line, lines, bad, message):
    with pytest.raises(ValueError, match=message):
        compare(line, lines(10), **bad)


def test_memory_counts_what_the_work_allocates():
    with metered() as cost:
        block = torch.ones(25_000_000)
    del block
    assert 90 < cost.memory_mb < 150


def test_vector_and_simplex_sites_gaps_and_unequal_times_in_float64():
    one = torch.ones((), dtype=torch.float64)

    def model(data):
        with pyro.plate("channels", 3):
            noise = pyro.sample("noise", dist.HalfNormal(one))
        with pyro.plate("subjects", len(data)):
            shares = pyro.sample("shares", dist.Dirichlet(one.expand(3)))
            rates = pyro.sample("rates", dist.Uniform(0 * one, 2).expand([3]).to_event(1))
            decays = torch.exp(-rates[..., None, :] * data.times[..., None])
            observe("y", dist.Normal(shares[..., None, :] * decays, noise), data)

    values = torch.rand(10, 4, 3, dtype=torch.float64)
    values[0] = values[3, 1:] = math.nan
    data = Trajectories(torch.rand(10, 4, dtype=torch.float64).cumsum(1), values)
    methods = ["hierarchical_elbo", "pooled_elbo", "mmd"]
    options = {name: {"steps": 3} for name in methods}
    result = compare(model, data[:7], methods, held_out=data, tuning=1, options=options)
    assert list(result.summary().status) == ["ok", "ok", "not applicable"], result
    for name in methods[:2]:
        outcome = result[name]
        assert outcome.scores.shape == (9,) and outcome.scores.isfinite().all()
        assert {x.shape for x in outcome.draws.values()} == {(20_000, 3)}
        torch.testing.assert_close(outcome.draws["shares"].sum(1), one.expand(20_000))


def test_a_gap_within_two_standard_errors_is_a_tie(line, lines, stand_ins):
    assert list(stand_ins.summary().verdict.dropna()) == ["best", "behind", "behind"]
    methods = {"right": stated(1, 0.5), "copy": stated(1 + 1e-5, 0.5), "near": stated(1.05, 0.55)}
    result = compare(line, lines(60), methods | {"far": stated(3, 0.5)}, progress=False)
    assert list(result.summary().verdict) == ["tie", "tie", "tie", "behind"]
    assert "cannot tell right, copy, near apart" in repr(result)
    figure = result.plot()
    texts = [text.get_text() for text in figure.axes[1].texts]
    assert texts[:3] == ["tie"] * 3 and "best" not in texts
    plt.close(figure)


@pytest.mark.parametrize(
    ("kept", "methods"),
    [("slope", ["local_w2", "hierarchical_elbo"]), (("slope", "shift"), ["hierarchical_elbo"])],
)
def test_a_plate_and_kept_priors_reach_every_method(lines, kept, methods):
    def model(values):
        mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
        subjects, times = (
            pyro.plate("subjects", len(values), dim=-2),
            pyro.plate("times", 3, dim=-1),
        )
        with subjects:
            slope = pyro.sample("slope", dist.Normal(mean, 0.125))
            shift = pyro.sample("shift", dist.Normal(0.0, 0.1))
        with subjects, times:
            pyro.sample(
                "y", dist.Normal(shift + slope * torch.tensor([0.5, 1, 2]), 0.3), obs=values
            )

    given = {"options": {name: {"steps": 3} for name in methods}, "tuning": 1, "progress": False}
    values = lines(10).values[..., 0]
    result = compare(
        model, values, methods, TRUTH, held_out=0, plate="subjects", keep_prior=kept, **given
    )
    assert list(result.summary().status) == ["ok"] * len(methods), result
    assert result.populations()["slope", "std"][methods].tolist() == pytest.approx(
        [0.15] * len(methods), abs=0.04
    )
    with pytest.raises(ValueError, match="keep_prior names"):
        compare(model, values, plate="subjects", keep_prior="slop")
