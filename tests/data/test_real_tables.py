"""Real files, against a plain pandas reading of each."""

import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_localw2.data import read_table

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("name", "options", "observations", "subjects"),
    [
        ("tumour_breast.tsv", {}, "TIME >= 0", 66),
        ("phenobarbital.dta", {"covariates": ["WGT", "APGR"]}, "AMT == 0", 59),
        ("theophylline.csv", {"covariates": ["WT"]}, "EVID == 0", 12),
        ("warfarin.csv", {"covariates": ["WT", "AGE"]}, "EVID == 0", 32),
        ("oral_1cpt.csv", {"ignore": ["SS", "II"], "covariates": ["CL"]}, "MDV == 0", 120),
    ],
)
def test_long_files(shared_data, name, options, observations, subjects):
    data = read_table(shared_data / name, dtype=torch.float64, **options)
    frame = pd.read_csv(shared_data / name, sep="," if name.endswith("csv") else r"\s+")
    frame = frame.rename(columns=str.upper).rename(columns={"OBSERVATION": "DV"})
    n, t, _ = data.mask.nonzero().T
    times = data.times.expand(data.mask.shape[:2])[n, t]
    found = zip(data.ids[n], times.tolist(), data.values[data.mask].tolist(), strict=True)
    expected = frame.query(observations)[["ID", "TIME", "DV"]].itertuples(index=False)
    assert len(data) == subjects
    assert_allclose(sorted(found), sorted(expected), rtol=1e-12)
    for covariate, values in data.covariates.items():
        assert_allclose(values, frame.groupby("ID")[covariate].first())
    if "AMT" in frame:
        events = data.doses.events
        assert_allclose(events.amounts.sum(-1), frame.groupby("ID")["AMT"].sum())
        assert not events.compartment.any()


@pytest.mark.parametrize(
    ("name", "options", "subjects", "measurements"),
    [
        ("censored_2cpt.csv", {"value": "LOGC"}, 100, 500),
        ("two_classes.csv", {}, 300, 2400),
        ("infusion_covariates.csv", {"covariates": ["WT", "AGE", "SEX"]}, 60, 240),
        ("lagged_oral.csv", {"covariates": ["WT"]}, 20, 139),
        ("replicates/sparse.csv", {"where": {"REP": 1}}, 120, 480),
        ("replicates/propofol.csv", {"where": {"REP": 1}, "covariates": ["WT"]}, 24, 1006),
    ],
)
def test_studies_in_other_programs_formats(shared_data, name, options, subjects, measurements):
    data = read_table(shared_data / name, **options)
    assert (len(data), int(data.mask.sum())) == (subjects, measurements)
    assert (data.doses.events.amounts.sum(-1) > 0).all()


def test_a_placeholder_for_steady_state_is_refused_with_the_fix(shared_data):
    path = shared_data / "oral_1cpt.csv"
    with pytest.raises(ValueError, match=r"'SS' holds '99'.*ignore=\['SS', 'II'\]"):
        read_table(path, where={"SD": 1})
    single = read_table(path, where={"SD": 1}, ignore=["SS", "II"])
    assert single.doses.events.count.tolist() == [1] * 120 and single.times.dim() == 1


@pytest.mark.parametrize(("name", "unit"), [("virkler.csv", 1), ("egfp_cells.csv", 3600)])
def test_wide_files(shared_data, name, unit):
    data = read_table(shared_data / name, time_unit=unit)
    frame = pd.read_csv(shared_data / name, index_col=0)
    assert data.ids.tolist() == frame.columns.tolist()
    assert_allclose(data.times, frame.index / unit, rtol=1e-6)
    assert_allclose(data.values[..., 0], frame.T, rtol=1e-6)
