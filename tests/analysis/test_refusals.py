from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

FUNCTIONS = [
    lw.bootstrap,
    lw.cross_validate,
    lw.goodness_of_fit,
    lw.identifiability,
    lw.individuals,
    lw.predictive_check,
    lw.simulate,
]


@pytest.fixture(scope="module")
def saved(lines, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "lines.fit"
    lines.fit.save(path)
    return path


def variant(names=("intercept", "slope"), prior=None, plate=lambda n: pyro.plate("subjects", n)):
    def sites(data):
        noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        with plate(len(data)) as rows:
            draws = [pyro.sample(name, prior or dist.Normal(0.0, 1.0)) for name in names]
            mean = sum(draws).reshape(len(rows), -1)[:, :1] * data.times
            lw.observe("y", dist.Normal(mean, noise), data[rows])

    return lambda data: sites(data)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_fit_without_its_model_or_with_another(lines, saved, function):
    with pytest.raises(ValueError, match=r"load\(path, model\)"):
        function(lw.load(saved), lines.data)
    with pytest.raises(ValueError, match=r"another model.*'slope'"):
        function(lw.load(saved, variant(["intercept"])), lines.data)
    with pytest.raises(TypeError, match="Expected a Fit"):
        function(lines.model, lines.data)
    with pytest.raises(TypeError, match="Pass Trajectories"):
        function(lines.fit, "study.csv")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["intercept", "slope", "bend"]}, "no value for .'bend'."),
        ({"prior": dist.LogNormal(0.0, 1.0)}, "another support"),
        ({"prior": dist.Normal(torch.zeros(2), 1.0).to_event(1)}, "another shape"),
        ({"plate": lambda n: pyro.plate("mice", n)}, "nothing in a plate 'subjects'"),
        ({"plate": lambda n: pyro.plate("subjects", 80)}, "size from the arguments"),
        ({"plate": lambda n: pyro.plate("subjects", n, subsample_size=8)}, "batch_size"),
    ],
)
def test_models_that_cannot_be_run(lines, saved, options, message):
    with pytest.raises(ValueError, match=message):
        lw.individuals(replace(lw.load(saved), model=variant(**options)), lines.data)


def test_bad_arguments(lines):
    fit, data = lines.fit, lines.data
    for call, message in [
        (lambda: lw.bootstrap(fit, data, 1), "n=1 must be"),
        (lambda: lw.bootstrap(fit, data[:9]), "80 subjects, but data has 9"),
        (lambda: lw.cross_validate(fit, data[:3]), "folds=5 does not suit 3"),
        (lambda: lw.predictive_check(fit, data, level=90), "level=90 must"),
        (lambda: lw.individuals(fit, data.replace(values=None)), "no values"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_seed_repeats_and_leaves_the_random_state_alone(lines):
    state = torch.get_rng_state()
    first, second = (lw.individuals(lines.fit, lines.data[:3], seed=4) for _ in range(2))
    assert torch.equal(first.draws["slope"], second.draws["slope"])
    assert torch.equal(state, torch.get_rng_state())
