import math
import pickle
import zipfile

import numpy as np
import pyro
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw

pytest.importorskip("petab", reason="the petab extra is not installed")
import libsbml

from benchmarks.petab_suite import error, log_likelihood

TABLES = {
    "parameters": "parameterId lowerBound upperBound nominalValue estimate|k 0.001 100 0.5 true",
    "observables": "observableId observableFormula noiseFormula|level x 2",
    "measurements": "observableId experimentId time measurement|level e 1 3",
    "conditions": "conditionId targetId targetValue|high supply 4|kick x x+5",
    "experiments": "experimentId time conditionId|e 0 high",
}
YAML = "format_version: 2.0.0\nmodel_files: {m: {language: sbml, location: m.xml}}\n"
YAML += "".join(f"{name[:-1]}_files: [{name}.tsv]\n" for name in TABLES)


@pytest.fixture
def read(tmp_path):
    """x' = supply - k x, from 0. Cells are separated by spaces, and rows by bars."""
    document = libsbml.SBMLDocument(3, 2)
    model = document.createModel()
    for name, value in {"x": 0, "k": 1, "supply": 1}.items():
        parameter = model.createParameter()
        parameter.setId(name), parameter.setValue(value), parameter.setConstant(name != "x")
    rule = model.createRateRule()
    rule.setVariable("x"), rule.setMath(libsbml.parseL3Formula("supply - k * x"))
    libsbml.writeSBMLToFile(document, str(tmp_path / "m.xml"))

    def read(yaml=YAML, options=None, **tables):
        (tmp_path / "p.yaml").write_text(yaml)
        for name, text in (TABLES | tables).items():
            (tmp_path / f"{name}.tsv").write_text(text.replace(" ", "\t").replace("|", "\n"))
        return lw.formats.read_petab(tmp_path / "p.yaml", **options or {})

    return read


def test_experiments_of_different_periods_have_the_closed_form_and_its_gradient(read):
    experiments = "experimentId time conditionId|a -inf|a 0 high|a 2 kick|b 1 high"
    measurements = "observableId experimentId time measurement|level a 1 3|level a 2 9|level b 3 4"
    study = read(experiments=experiments, measurements=measurements + "|level b inf 7|level  1 1")
    k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    left = [(-k * t).exp() for t in (1, 2)]
    levels = [4 - 3 * left[0], 4 - 3 * left[1] + 5 * k, 4 - 4 * left[1], 4 + 0 * k, 1 - left[0]]
    noise = torch.distributions.Normal(torch.stack(levels) / k, 2)
    expected = noise.log_prob(torch.tensor([3, 9, 4, 7, 1])).sum()
    found = log_likelihood(*pickle.loads(pickle.dumps(study)), k=k)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, k) for x in (found, expected)), rtol=1e-5, atol=0
    )


def test_version_1_with_placeholders_replicates_and_a_log10_scale(read):
    yaml = "format_version: 1\nparameter_file: parameters.tsv\nproblems:\n- sbml_files: [m.xml]\n"
    yaml += "".join(
        f"  {x}_files: [{x}s.tsv]\n" for x in ("condition", "measurement", "observable")
    )
    study = read(
        yaml,
        parameters="parameterId parameterScale nominalValue estimate|k log10 0.5 1|gain lin 3 1",
        conditions="conditionId supply|before 4|after NaN",
        observables="observableId observableFormula noiseFormula observableTransformation "
        "noiseDistribution|o observableParameter1_o*x noiseParameter1_o log10 laplace",
        measurements="observableId preequilibrationConditionId simulationConditionId time "
        "measurement observableParameters noiseParameters|o before after 2 9 gain 0.1"
        "|o before after 2 11 gain 0.3|o before after 0 7 1 0.2",
    )
    levels, values = np.array([3 * (2 + 6 / math.e)] * 2 + [8]), np.array([9, 11, 7])
    terms = stats.laplace.logpdf(np.log10(values), np.log10(levels), [0.1, 0.3, 0.2])
    assert log_likelihood(*study) == pytest.approx((terms - np.log(values * math.log(10))).sum())


def test_a_single_experiment_is_fitted_by_least_squares(read):
    rows = "".join(f"|level e {t} {-5 * math.expm1(-0.8 * t)}" for t in (1, 2, 4))
    study = read(measurements="observableId experimentId time measurement" + rows)
    fit = lw.fit(*study, seed=0, progress=False)
    assert fit.estimates()["estimate"].item() == pytest.approx(0.8, rel=0.02)


def test_any_parameter_can_vary_between_cells(read):
    rows = "observableId experimentId time measurement replicateId|level e 1 3 p|level e 1 2 q"
    model, data = read(measurements=rows, options={"vary": ["k"]})
    k = np.array([0.3, 2.0])
    expected = stats.norm.logpdf([3, 2], -4 / k * np.expm1(-k), 2).sum()
    assert data.ids.tolist() == ["e, p", "e, q"]
    assert log_likelihood(model, data, k=k) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("normal 1;2", stats.norm(1, 2)),
        ("log-laplace 0;0.5", stats.loglaplace(2)),
        ("gamma 3;5", stats.gamma(3, scale=5)),
        ("rayleigh 3", stats.rayleigh(scale=3)),
        ("log-uniform 0.1;2", stats.loguniform(0.1, 2)),
        (" ", stats.uniform(0.2, 3.8)),
    ],
)
def test_a_stated_prior_is_cut_at_the_bounds(read, prior, expected):
    head = "parameterId lowerBound upperBound estimate priorDistribution priorParameters"
    model, data = read(parameters=f"{head}|k 0.2 4 true {prior}", options={"priors": True})
    found, mass = (
        pyro.poutine.trace(model).get_trace(data).nodes["k"]["fn"],
        np.ptp(expected.cdf([0.2, 4])),
    )
    assert found.log_prob(torch.tensor(1.5).double()).exp() == pytest.approx(
        expected.pdf(1.5) / mass
    )
    levels = (expected.cdf(found.sample((500,))) - expected.cdf(0.2)) / mass
    assert stats.kstest(levels, "uniform").pvalue > 0.001


OBSERVABLE = "observableId observableFormula noiseFormula|level {} 1"


def test_formulas_follow_petabs_grammar(read):
    formula = "piecewise(log(8,2)*x^0-2^2,time>0.5&&!(k>1),9^9^9^9)+log10(100)*sign(-k)+max(k,6)"
    assert log_likelihood(*read(observables=OBSERVABLE.format(formula))) == pytest.approx(
        stats.norm.logpdf(0)
    )


REFUSED = {
    "observables.tsv, line 2: 'y' is in neither": {"observables": OBSERVABLE.format("y")},
    "is no formula": {"observables": OBSERVABLE.format("__import__('os').getpid()")},
    "past the limit": {"observables": OBSERVABLE.format("x+" * 20_000)},
    r"no formula .*recursion": {"observables": OBSERVABLE.format("(" * 3000 + "x" + ")" * 3000)},
    "line 2: there is no condition 'low'": {"experiments": "experimentId time conditionId|e 0 low"},
    "'x' is set twice": {"experiments": "experimentId time conditionId|e 0 kick|e 0 kick"},
    "before its experiment starts": {"experiments": "experimentId time conditionId|e 5 high"},
    "'suply' is not in the model": {"conditions": "conditionId targetId targetValue|high suply 4"},
    "no column 'parameterId'": {"parameters": "parameterId,estimate|k,true"},
    "one model, in SBML": {"yaml": YAML.replace("sbml", "pysb")},
    "Save that file beside it": {"yaml": YAML.replace("m.xml", "file:///m.xml")},
    "not the YAML file of a PEtab problem": {"yaml": "- 1"},
    "vary names 'q'": {"options": {"vary": ["q"]}},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused_by_name(read, message):
    with pytest.raises(ValueError, match=message):
        read(**REFUSED[message])


def test_some_cases_of_the_suite(shared_data, tmp_path):
    with zipfile.ZipFile(shared_data / "petab_cases.zip") as archive:
        archive.extractall(tmp_path)
    assert max(error(tmp_path / x) for x in ("v1/0017", "v2/0016", "v2/0022", "v2/0023")) < 1e-3
