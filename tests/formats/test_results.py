"""Fits of streams, and their files as Pharmpy reads them."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pyro_localw2 as lw

pytest.importorskip("pharmpy", reason="the nonmem extra is not installed")
from pharmpy.model.external.nonmem.table import NONMEMTableFile
from pharmpy.tools import read_modelfit_results

from benchmarks.stream_models import EXAMPLES
from benchmarks.streams import COLUMNS, NAMES


def table(path):
    return pd.read_csv(path, sep=r"\s+", skiprows=1)


def test_pharmpy_reads_our_phenobarbital_much_as_it_reads_nonmems(tmp_path):
    model, data = lw.formats.read_nonmem(stream := EXAMPLES / "pheno.mod")
    with warnings.catch_warnings(action="error"):
        fit = lw.fit(model, data, seed=0, progress=False)
    lw.formats.write_nonmem(stream, fit, tmp_path)
    ours = read_modelfit_results(tmp_path / "pheno.mod")
    run = table(EXAMPLES / "pheno.ext").set_index("ITERATION")[COLUMNS]
    final, errors = (run.loc[x].to_numpy() for x in (-1_000_000_000, -1_000_000_001))
    assert (abs(ours.parameter_estimates[NAMES] - final) < 0.6 * errors).all()
    assert_allclose(ours.standard_errors[NAMES], errors, 0.4)
    assert model.values_from(tmp_path / "pheno.ext") == pytest.approx(
        dict(model.parameters(fit)), 1e-4
    )
    assert ours.ofv == pytest.approx(fit.likelihood.ofv)
    assert ours.parameter_estimates.to_dict() == pytest.approx(dict(model.parameters(fit)), 1e-4)
    errors = fit.estimates().xs("value", level="statistic")["se"]
    assert ours.standard_errors.to_dict() == pytest.approx(dict(errors), 1e-4)
    assert ours.individual_ofv.sum() == pytest.approx(ours.ofv, abs=0.5)
    etas = {name: x.to_numpy(copy=True) for name, x in ours.individual_estimates.items()}
    own = model.predict(data, **ours.parameter_estimates, **etas).mean[data.mask]
    assert_allclose(own, lw.residuals(fit, data).ipred, 1e-2)
    for name, tolerance in {"phi": 0.04, "tab": 0.2}.items():
        found, nonmem = (table(x / f"pheno.{name}") for x in (tmp_path, EXAMPLES))
        assert_allclose(
            *(x.drop(columns=["OBJ", "RES"], errors="ignore") for x in (found, nonmem)),
            0.02,
            tolerance,
        )
    found, nonmem = (NONMEMTableFile(x / "pheno.cov")[0].data_frame for x in (tmp_path, EXAMPLES))
    assert found.columns.equals(nonmem.columns)
    assert_allclose(np.sqrt(np.diag(found)), ours.standard_errors, 1e-4)


@pytest.mark.parametrize("form", [{"sep": ";", "decimal": ","}, {"quoting": 2}])
def test_pharmpy_reads_the_results_of_data_that_a_spreadsheet_saved(tmp_path, form):
    rows = pd.DataFrame({"ID": [1, 1, 2, 2, 3, 3], "DV": [1.5, 2.5, 4.5, 5.0, 0.5, 1.0]})
    rows.to_csv(tmp_path / "d.csv", index=False, **form)
    (stream := tmp_path / "r.mod").write_text(
        "$PROB\n$INPUT ID DV\n$DATA d.csv IGNORE=@\n$PRED\nY=THETA(1)+ETA(1)+EPS(1)\n"
        "$THETA 2\n$OMEGA 1\n$SIGMA 1\n$ESTIMATION METHOD=1 INTER\n"
    )
    fit = lw.from_model(*lw.formats.read_nonmem(stream))
    lw.formats.write_nonmem(stream, fit, tmp_path / "out")
    results = read_modelfit_results(tmp_path / "out/r.mod")
    assert_allclose(results.individual_estimates["ETA_1"], [0, 11 / 6, -5 / 6], atol=1e-3)
    assert_allclose(np.loadtxt(tmp_path / "out/d.csv.plain", delimiter=","), rows)


def fitted(folder, text, rows):
    pd.DataFrame(rows).to_csv(folder / "d.csv", index=False)
    head = f"$PROB\n$INPUT {' '.join(rows)}\n$DATA d.csv IGNORE=@\n"
    (folder / "r.mod").write_text(head + text)
    model, data = lw.formats.read_nonmem(folder / "r.mod")
    fit = lw.fit(model, data, seed=0, progress=False, priors=model.priors)
    lw.formats.write_nonmem(folder / "r.mod", fit, folder)
    return model.parameters(fit), fit


@pytest.mark.filterwarnings("ignore:.PRIOR")
def test_a_prior_counts_as_so_many_more_measurements(tmp_path):
    y = np.random.default_rng(0).normal(0, 2, (2, 10))
    rows = {"ID": range(20), "G": np.repeat([0, 1], 10), "DV": y.ravel()}
    code = "$PRED\nY=G*(THETA(1)+EPS(2))+(1-G)*EPS(1)\n$THETA 1\n$SIGMA 1 (4 FIX)\n$EST INTER\n"
    code += "$PRIOR NWPRI\n$THETAP 1 FIX\n$THETAPV 0.8 FIX\n$SIGMAP 2 FIX\n$SIGMAPD 6 FIX"
    values, _ = fitted(tmp_path, code, rows)
    assert_allclose(values, [(y[1].sum() + 5) / 15, (y[0] @ y[0] + 6 * 2) / 16, 4], 2e-3)


def test_a_design_has_the_errors_of_the_analysis_of_variance(tmp_path):
    (tmp_path / "d.csv").write_text("1,1\n1,1\n1,1\n")
    code = "$PRED\nY=THETA(1)+ETA(1)+EPS(1)\n$THETA 5\n$OMEGA 2\n$SIGMA 3\n$DESIGN GROUPSIZE=50"
    (tmp_path / "r.mod").write_text(f"$PROB\n$INPUT ID DV\n$DATA d.csv\n{code}")
    model, design = lw.formats.read_nonmem(tmp_path / "r.mod")
    errors = lw.evaluate_design(lw.from_model(model, design), design)["se"].xs("value", level=1)
    assert_allclose(errors**2, [3 / 50, 2 * 9 / 50 + 2 / 100, 2 * 9 / 100], 0.15)


def test_times_to_an_event_give_events_over_exposure(tmp_path):
    times = np.random.default_rng(0).exponential(5, 40)
    rows = {"ID": range(40), "TIME": times.clip(max=8), "DV": (times < 8) * 1}
    code = "$PRED\nY=EXP(-THETA(1)*TIME)*THETA(1)**DV\n$THETA (0,1)\n$EST LIKE"
    values, fit = fitted(tmp_path, code, rows)
    count, rate = rows["DV"].sum(), rows["DV"].sum() / rows["TIME"].sum()
    assert values["THETA_1"] == pytest.approx(rate, 0.01)
    assert fit.likelihood.ofv == pytest.approx(2 * count * (1 - np.log(rate)), abs=0.01)


def test_a_mixture_of_counts_and_its_table(tmp_path):
    second = np.arange(30) < 10
    counts = np.random.default_rng(0).poisson(np.where(second, 20, 2)[:, None], (30, 4))
    rows = {"ID": np.repeat(np.arange(30)[::-1], 4), "DV": counts.ravel()}
    code = "$MIX\nNSPOP=2\nP(1)=THETA(1)\nP(2)=1-P(1)\n$PRED\nL=THETA(2)\nEST=MIXEST\n"
    code += "IF (MIXNUM==2) L=THETA(3)\nY=EXP(DV*LOG(L)-L-GAMLN(DV+1))\n"
    code += "$THETA (0,.5,1) (0,3) (0,9)\n$EST LIKE\n$TABLE ID EST L FIRSTONLY NOAPPEND FILE=../t"
    values, _ = fitted(tmp_path, code, rows)
    means = [counts[x].mean() for x in (~second, second)]
    assert_allclose(values, [2 / 3, *means], 0.01)
    assert_allclose(
        table(tmp_path / "t"), np.c_[rows["ID"][::4], 1 + second, np.take(means, second)], 0.01
    )
