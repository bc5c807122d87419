"""A fit remembers its study's statistics, codes and ranges, and none of its subjects."""

import ast
import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.infer.memory.study import Memory

WEIGHTS = torch.tensor([41.37, 52.91, 60.13, 66.67, 71.19, 83.53, 90.71, 118.43])


def scaled_by(factor):
    def model(data, gain=1.0):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("own", dist.Normal(0.0, 0.001))[..., None]
            lw.observe("y", dist.Normal(own + gain * factor(data) + 0 * data.times, 0.1), data)

    return model


def study(**more):
    covariates = {"wt": WEIGHTS, "site": list("abcabcab")}
    return lw.Trajectories([1.0, 2.0, 6.0], torch.randn(8, 3, 1), covariates=covariates, **more)


def weights(data):
    return data.covariates["wt"][:, None]


STATISTICS = {
    "median": lambda d: weights(d) / weights(d).median(),
    "z": lambda d: (weights(d).log() - weights(d).log().mean(0)) / float(weights(d).log().std()),
    "pair": lambda d: weights(d) / torch.std_mean(weights(d))[1] + weights(d).max(0).values,
    "quantile": lambda d: 1.0 * (weights(d) > torch.quantile(weights(d), 0.3)),
    "of a group": lambda d: weights(d) / weights(d)[d.covariates["site"] == 1].mean(),
    "classes": lambda d: (
        torch.nn.functional.one_hot(d.covariates["site"]) @ torch.arange(3)[:, None]
    ),
    "times": lambda d: (d.times - d.times.mean()) / d.times.max(),
    "a bound": lambda d: d.times.clamp(max=d.times.max()),
    "its own": lambda d: (
        (d.times[:, None] > torch.tensor([1.5, 3.0])).sum(-1) * weights(d).sum(1, True)
    ),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_of_the_study_stays_the_studys(quick, name, tmp_path):
    model, data = scaled_by(STATISTICS[name]), study()
    expected = STATISTICS[name](data).expand(8, 3)[3, 1:2].tolist()
    data = data.replace(values=data.values * 0.1 + STATISTICS[name](data)[..., None])
    quick(model, data, steps=2, batch_size=4).save(tmp_path / "study.fit")
    alone = lw.Trajectories([2.0], covariates={"wt": WEIGHTS[3:4], "site": ["a"]})
    fit = lw.load(tmp_path / "study.fit", model)
    assert lw.simulate(fit, alone).predictions.flatten().tolist() == pytest.approx(
        expected, abs=0.01
    )
    if name == "a bound":
        assert lw.simulate(fit, alone.replace(times=[9.0])).predictions == pytest.approx(
            9, abs=0.01
        )


def test_doses_that_are_as_many_as_the_times_are_no_statistic(at_prior):
    model = scaled_by(lambda d: d.doses.amounts.mean())
    fit = at_prior(model, study(doses=lw.Doses([0, 1, 2], 5.0)))
    assert lw.simulate(fit, study(doses=lw.Doses(0, 9.0))).predictions.round().unique() == 9


def test_a_bayesian_fit_remembers_too():
    model, data = scaled_by(STATISTICS["median"]), study()
    found = lw.baselines.fit_bayesian(model, data, population="pooled", steps=1, draws=4, seed=0)
    predicted = lw.simulate(found, data[6:]).predictions[:, 0, 0]
    assert predicted.tolist() == pytest.approx((WEIGHTS[6:] / 66.67).tolist(), abs=0.02)


def test_a_guide_of_plain_svi_remembers_too():
    model, data = scaled_by(STATISTICS["median"]), study()
    guide = lw.AutoSNN(model)
    pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-6}), lw.LocalW2Loss()).step(data)
    predicted = lw.simulate(guide, data[6:]).predictions[:, 0, 0]
    assert predicted.tolist() == pytest.approx((WEIGHTS[6:] / 66.67).tolist(), abs=0.01)


@pytest.mark.parametrize(
    "factor",
    [
        lambda d: weights(d) / np.median(weights(d)),
        lambda d: weights(d) / weights(d)[0],
        lambda d: (weights(d) - weights(d).numpy().mean()) / weights(d).numpy().std(),
        lambda d: weights(d).clamp(max=np.quantile(weights(d), 0.9)),
    ],
)
def test_what_cannot_be_held_is_refused_with_the_rewrite(quick, factor):
    with pytest.warns(UserWarning, match="depend on which other subjects"):
        fit = quick(scaled_by(factor), study()[[1, 7, 0, 2, 3, 4, 5, 6]], steps=1)
    assert fit.converged is False
    with pytest.raises(ValueError, match="once, outside the model"):
        lw.simulate(fit, study()[:2])


@pytest.fixture(scope="module")
def coded(at_prior):
    return at_prior(
        scaled_by(lambda d: d.covariates["site"][:, None] + weights(d)), study()[[0, 2, 3, 5]]
    )


def test_a_category_keeps_its_code_and_a_new_one_is_named(coded):
    def level(site):
        design = lw.Trajectories([1.0], covariates={"site": [site], "wt": [60.0], "other": ["z"]})
        return float(lw.simulate(coded, design).predictions)

    assert level("c") == pytest.approx(62, abs=0.01)
    with pytest.warns(UserWarning, match="No fitted subject has site='b'"):
        level("b")
    with pytest.raises(
        ValueError, match=r"'site' is 'C', but the study has only \['a', 'b', 'c'\]"
    ):
        level("C")


def test_labels_that_a_new_table_reads_as_numbers_keep_their_codes(at_prior, coded):
    data = study().replace(covariates={"site": ["10", "20", "20b", "30"] * 2}, levels={})
    fit = at_prior(scaled_by(lambda d: d.covariates["site"][:, None]), data)
    design = lw.Trajectories([1.0], covariates={"site": [30, 10], "wt": [60, 60]})
    assert lw.simulate(fit, design).predictions.flatten().round().tolist() == [3, 0]
    with pytest.raises(ValueError, match="is the number 30, but the study has the categories"):
        lw.simulate(coded, design)
    one = lw.Trajectories([1.0], covariates={"site": ["a"], "wt": [60]})
    other = one.replace(covariates={"site": ["c"], "wt": [60]})
    assert float(lw.simulate(coded, other).predictions) == pytest.approx(62, abs=0.01)


def test_an_occasion_keeps_its_code_in_a_table_that_lacks_the_first(at_prior):
    rows = [(i, period, t, 1.0) for i in range(3) for period in "AB" for t in (0, 1)]
    table = pd.DataFrame(rows, columns=["ID", "OCC", "TIME", "DV"])
    model = scaled_by(lambda d: 5 * d.varying["OCC"].at(d.times))
    fit = at_prior(model, lw.read_table(table, occasion="OCC"))
    found = lw.residuals(fit, lw.read_table(table[table.OCC == "B"], occasion="OCC"), n=100)
    assert set(found.pred.round()) == {5} and set(found.occasion) == {"B"}


def test_a_file_without_a_memory_runs_a_statistic_only_on_its_study(at_prior):
    def forgetful(factor):
        model = scaled_by(factor)
        return replace(at_prior(model, study()), model=model, memory=Memory(kept=False))

    old = forgetful(STATISTICS["median"])
    assert lw.simulate(old, study(), 2).predictions[1, 0] == pytest.approx(52.91 / 66.67, abs=0.01)
    with pytest.raises(ValueError, match="this file does not hold the study's"):
        lw.simulate(old, study()[0])
    assert lw.simulate(forgetful(weights), study()[0]).predictions[0, 0].round() == 41


def test_what_rests_on_the_fitted_data_notices_a_corrected_design():
    def model(data, weight=1.0):
        with pyro.plate("subjects", len(data)), pyro.poutine.scale(scale=weight):
            own = pyro.sample("own", dist.Normal(0.0, 1.0))[..., None]
            lw.observe("y", dist.Normal(own + weights(data) / 10 + 0 * data.times, 1.0), data)

    data, options = study(), {"seed": 0, "progress": False}
    data = data.replace(values=data.values + weights(data)[..., None] / 10 + torch.randn(8, 1, 1))
    fit = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), **options)
    with pytest.raises(ValueError, match="same measurements"):
        lw.criteria([fit, lw.fit(model, data, guide=fit.guide, kwargs={"weight": 2.0}, **options)])
    data = data.replace(covariates=data.covariates | {"wt": WEIGHTS + 10})
    with pytest.raises(ValueError, match="other measurements or designs"):
        lw.bootstrap(fit, data)
    selection = lw.select_covariates(fit, data, ["site"])
    moved = selection.fit.summary()["median"]["own"] - fit.summary()["median"]["own"]
    assert not selection.table.selected.any() and moved == pytest.approx(-1, abs=0.05)


def test_a_covariate_far_outside_the_study_is_named(coded):
    with pytest.warns(UserWarning, match="wt=3.5 is far outside the study"):
        lw.simulate(coded, study().replace(covariates={"wt": [3.5] * 8, "site": ["a"] * 8}))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lw.simulate(coded, study().replace(covariates={"wt": [90.0] * 8, "site": ["a"] * 8}))


def test_channels_are_matched_by_name(at_prior):
    def model(data):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("own", dist.Normal(0.0, 1.0))[..., None, None]
            lw.observe("y", dist.Normal(own + torch.tensor([0.0, 10.0]), 0.01), data)

    fit = at_prior(model, lw.Trajectories([0.0], torch.randn(4, 1, 2), channels=["drug", "effect"]))
    patient = lw.Trajectories([0.0], [[[10.5]]], channels="effect")
    assert lw.individuals(fit, patient, draws=32).summary().own[0] == pytest.approx(0.5, abs=0.02)


def test_an_edited_model_is_refused_and_a_rewritten_one_is_not(at_prior, tmp_path):
    at_prior(scaled_by(lambda d: (weights(d) / 70) ** 0.75), study()).save(
        path := tmp_path / "a.fit"
    )
    lw.load(path, scaled_by(lambda d: (0.75 * (weights(d) / 70).log()).exp()))
    for edited in (
        lambda d: weights(d) / 70,
        lambda d: d.covariates["age"][:, None],
        lambda d: (weights(d) / 70) ** 0.75 + ((weights(d) - 95).abs() < 3),
    ):
        with pytest.raises(ValueError, match="was fitted with another model"):
            lw.load(path, scaled_by(edited))


def test_other_noise_of_the_same_moments_is_another_model(at_prior, tmp_path):
    def under(noise):
        def model(data):
            with pyro.plate("subjects", len(data)):
                own = pyro.sample("own", dist.Normal(0.0, 1.0))[..., None]
                lw.observe("y", noise(own + 0 * data.times), data)

        return model

    at_prior(under(lambda x: dist.Normal(x, 2**0.5)), study()).save(tmp_path / "a.fit")
    with pytest.raises(ValueError, match="another likelihood"):
        lw.load(tmp_path / "a.fit", under(lambda x: dist.Laplace(x, 1.0)))


def test_an_edited_stream_is_refused(at_prior, tmp_path):
    def stream(theta, power):
        (tmp_path / "d.csv").write_text("1,0,100,0,60\n1,1,0,5,60\n2,0,100,0,80\n2,2,0,4,80\n")
        (tmp_path / "r.mod").write_text(
            "$PROBLEM t\n$INPUT ID TIME AMT DV WT\n$DATA d.csv\n$SUBROUTINES ADVAN1\n$PK\n"
            f"K=THETA(1)*(WT/70)**{power}*EXP(ETA(1))\n$ERROR\nY=F+EPS(1)\n"
            f"$THETA (0,{theta})\n$OMEGA 0.1\n$SIGMA 1\n"
        )
        return lw.formats.read_nonmem(tmp_path / "r.mod")

    at_prior(*stream(0.5, 0.75)).save(tmp_path / "run.fit")
    lw.load(tmp_path / "run.fit", stream(0.8, 0.75)[0])  # other initial estimates
    with pytest.raises(ValueError, match="gives site 'Y' another"):
        lw.load(tmp_path / "run.fit", stream(0.5, 1)[0])


def test_keyword_arguments_are_saved_or_asked_for(at_prior, tmp_path):
    model, path = scaled_by(weights), tmp_path / "study.fit"
    at_prior(model, study(), kwargs={"gain": 2.0}).save(path)
    assert lw.load(path, model).kwargs == {"gain": 2.0}
    at_prior(model, study(), kwargs={"gain": torch.tensor(2.0)}).save(path)
    with pytest.raises(ValueError, match=r"\['gain'\].*fit.kwargs"):
        lw.simulate(lw.load(path, model), study())


def test_sample_reaches_a_kept_site_at_a_covariate_and_the_tails(at_prior, tmp_path):
    def model(data):
        with pyro.plate("subjects", len(data)):
            prior = dist.LogNormal(data.covariates["wt"].log(), 0.1)
            cl = pyro.sample("cl", prior, infer={"keep_prior": True})
            v = pyro.sample("v", dist.LogNormal(0.0, 1.0))
            pyro.deterministic("twice", 2 * v)
            lw.observe("y", dist.Normal((cl / v)[..., None] + 0 * data.times, 1.0), data)

    fit = at_prior(model, study(), guide=lw.AutoGaussianPopulation(model))
    draws = fit.sample(60_000, covariates={"wt": 50.0}, seed=0)
    assert draws["cl"].median() == pytest.approx(50, rel=0.01) and draws["twice"].equal(
        2 * draws["v"]
    )
    assert fit.summary(covariates={"wt": 100.0})["median"]["cl"] == pytest.approx(100, rel=0.01)
    fit.save(tmp_path / "study.fit")
    for each in (fit, lw.load(tmp_path / "study.fit")):
        draws = each.sample(60_000, seed=0)
        assert len(draws["v"].unique()) > 59_000
        assert (draws["twice"] / draws["v"] - 2).abs().median() < 0.01
    with pytest.warns(UserWarning, match="left out, since only the model can draw them"):
        assert "cl" not in each.sample(5, covariates={"wt": 50.0})


def bolus(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(-2.3, 0.2))
        x = lw.solve_ode(lambda t, x, k: -k * x, [0.0], data.times, args=(k,), doses=data.doses)
        return lw.observe("y", dist.Normal(x, 3.0), data)


@pytest.mark.parametrize("lost", [[0], [1], [0, 1]])
def test_a_subject_who_lost_a_dose_row_is_named_and_not_saved(at_prior, lost, tmp_path):
    amounts = torch.full((12, 2), 100.0)
    amounts[:2] = 0  # on placebo
    ids = [f"MRN-{7700 + i}" for i in range(12)]
    design = lw.Trajectories([1.0, 6.0, 13.0, 20.0], doses=lw.Doses([0, 12], amounts), ids=ids)
    values = bolus(design)
    amounts[7, lost], values[2] = 0, torch.nan
    fit = at_prior(bolus, design.replace(values=values, doses=lw.Doses([0, 12], amounts)))
    (notice,) = [x for x in fit.notices if "lost dose row" in x]
    assert "MRN-7707 have" in notice and notice.subjects == ("MRN-7707",)
    fit.save(tmp_path / "study.fit")
    assert b"MRN" not in (tmp_path / "study.fit").read_bytes()
    assert any("lost dose row" in x for x in lw.load(tmp_path / "study.fit").notices)


@pytest.mark.parametrize("mistake", ["lost", "late"])
def test_a_dose_is_missed_among_those_followed_as_long(at_prior, mistake):
    counts = torch.tensor([1, 2, 3] * 4)[:, None]
    times, amounts = torch.tensor([0.0, 12, 24]).repeat(12, 1), 100.0 * (torch.arange(3) < counts)
    design = lw.Trajectories(
        12 * counts - torch.tensor([11.0, 6, 1]), doses=lw.Doses(times, amounts)
    )
    values = bolus(design)
    assert not any("lost dose" in x for x in at_prior(bolus, design.replace(values=values)).notices)
    if mistake == "lost":
        amounts[3, 0] = amounts[5, 2] = 0
    else:
        times[3] += 100
    fit = at_prior(bolus, design.replace(values=values, doses=lw.Doses(times, amounts)))
    (notice,) = [x for x in fit.notices if "lost dose row" in x]
    assert notice.subjects == ((3, 5) if mistake == "lost" else (3,))


@pytest.mark.parametrize("since", [0, 1])
def test_a_hazard_that_counts_the_time_before_entry_is_named(at_prior, since):
    def model(data):
        with pyro.plate("subjects", len(data)):
            rate = pyro.sample("rate", dist.LogNormal(-2.0, 0.3))[..., None]
            at_risk = data.times - since * data.start[..., None]
            lw.observe("event", lw.Hazard(rate * at_risk, rate + 0 * at_risk), data)

    data = lw.Trajectories([[2.0], [7.0], [9.0]], torch.ones(3, 1, 1), start=[0.0, 5.0, 0.0])
    assert any("before they entered" in x for x in at_prior(model, data).notices) != since


def test_a_dose_row_that_was_entered_twice_is_named():
    rows = [(i, *row) for i in "abc" for row in [(0, 100, None), (1, 0, 5.0)]]
    with pytest.warns(UserWarning, match="subject b has this very dose on another row"):
        lw.read_table(pd.DataFrame(rows[:3] + rows[2:], columns=["ID", "TIME", "AMT", "DV"]))


def test_a_saved_fit_holds_no_subjects_covariate(at_prior, tmp_path):
    data = study().replace(covariates={"wt": WEIGHTS, "name": [f"Patient {i}" for i in range(8)]})
    at_prior(scaled_by(lambda d: weights(d) + d.covariates["name"][:, None]), data).save(
        tmp_path / "a.fit"
    )
    content = (tmp_path / "a.fit").read_bytes()
    assert not [
        x
        for x in [
            "Patient",
            *(f"{x - 0.005:.3f}"[:-1] for x in WEIGHTS),
            *(f"{x:.2f}" for x in WEIGHTS),
        ]
        if x.encode() in content
    ]


def test_no_covariate_follows_from_a_saved_site_and_its_eta(tmp_path):
    def model(data):
        with pyro.plate("subjects", len(data)):
            own = pyro.sample("own", dist.Normal(data.covariates["wt"] / 50, 1.0))[..., None]
            return lw.observe("y", dist.Normal(own + 0 * data.times, 0.3), data)

    data = study().replace(values=model(study().replace(values=None)))
    fit = lw.fit(model, data, guide=lw.AutoGaussianPopulation(model), seed=0, progress=False)
    fit.save(tmp_path / "a.fit")
    kept, saved = (x.sample(2000, seed=0) for x in (fit, lw.load(tmp_path / "a.fit")))
    exact = [
        (50 * (x["own"] - x["eta(own)"])[:, None] - WEIGHTS).abs().amin(1).lt(0.1).float().mean()
        for x in (kept, saved)
    ]
    assert exact[0] == 1 and exact[1] < 0.05 and kept["own"].equal(saved["own"])


def test_no_notice_has_a_subject_in_its_text():
    """A subject reaches a notice by ``subjects=`` or ``details=``, which are never saved."""
    private, texts = {"subject", "locate", "ids", "observed", "recorded"}, 0
    sources = Path(lw.__file__).parent.rglob("*.py")
    for path in (x for x in sources if ".say(" in x.read_text(encoding="utf-8")):
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(function, ast.FunctionDef):
                continue
            nodes, names = list(ast.walk(function)), set(private)

            def tells(node, names=names):
                if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("len", "bool"):
                    return False
                own = getattr(node, "attr", getattr(node, "id", "")) in names
                return own or any(map(tells, ast.iter_child_nodes(node)))

            for node in (x for x in nodes if isinstance(x, ast.Assign) and tells(x.value)):
                names |= {x.id for x in node.targets if isinstance(x, ast.Name)}
            for call in (x for x in nodes if getattr(getattr(x, "func", 0), "attr", "") == "say"):
                assert not tells(call.args[1]), f"{path.name}, line {call.lineno}"
                texts += 1
    assert texts > 15


@pytest.mark.parametrize("kept", [False, True])
def test_a_typical_value_that_varies_can_be_held(kept):
    """As docs/translating.md shows, or by a number in a prior that is kept."""

    def model(data):
        with pyro.plate("subjects", len(data)):
            v = pyro.sample("v", dist.LogNormal(math.log(25), 0.5), infer={"keep_prior": kept})
            lw.observe("y", dist.LogNormal(v.log()[..., None] + 0 * data.times, 0.1), data)

    values = (math.log(41) + 0.2 * torch.randn(30, 1, 1) + 0.1 * torch.randn(30, 2, 1)).exp()
    data, fixed = lw.Trajectories([0.0, 1.0], values), None if kept else {("v", "median"): 25}
    fit = lw.fit(model, data, fixed=fixed, seed=0, progress=False)
    assert fit.summary()["median"]["v"] == pytest.approx(25, rel=0.02)
