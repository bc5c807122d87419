"""One small study goes through the command, and so through the search and the report."""

import hashlib
import runpy
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import pyro_localw2 as lw
from pyro_localw2.analysis.figures.subjects import subject_panels
from pyro_localw2.analysis.figures.tables import dose_groups, unit_of
from pyro_localw2.command.main import main
from pyro_localw2.library import searching

GROUP, ID = '<b>"arm"</b>', "=cmd|<i>{}</i>"


def run(*words):
    return CliRunner().invoke(main, ["fit", *map(str, words)])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A bolus in minutes. Clearance is 0.05, and twice that in one arm; the volume is shared."""
    random, rows = np.random.default_rng(0), []
    for subject in range(20):
        cl = 0.05 * random.lognormal(0, 0.2) * (1 + (subject < 8))
        own = {"ID": ID.format(subject), GROUP: "ab"[subject < 8], "SITE": 1}
        rows.append(own | {"TIME": 0, "AMT": 100, "DV": None})
        for time in (10, 60, 180, 480, 960, 1440):
            level = 100 / 30 * np.exp(-cl / 30 * time) * (1 + 0.1 * random.normal())
            rows.append(own | {"TIME": time, "AMT": 0, "DV": level})
    path = tmp_path_factory.mktemp("study") / "study.csv"
    pd.DataFrame(rows).assign(MDV=lambda x: 1 * (x.index == 3)).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def out(table):
    """It is interrupted once, and goes on from there."""
    folder, attempt, tried = table.parent / "results", searching.attempt, []

    def counted(model, *given):
        tried.append(model.source)
        if len(tried) == 4:
            raise KeyboardInterrupt
        return attempt(model, *given)

    words = table, "--out", folder, "--route", "iv", "--jobs", 1, "--unit", "time=min"
    words += "--unit", "dose=mg", "--unit", "value=mg/L"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(searching, "attempt", counted)
        assert run(*words).exit_code == 130
        result = run(*words)
    assert result.exit_code == 0, result.output
    assert tried[4] == tried[3] and tried.count(tried[0]) == 1
    return folder


def test_the_search_finds_the_model(out):
    found = pd.read_csv(out / "estimates.csv", index_col=[0, 1])["estimate"]
    assert found["cl", "median"] == pytest.approx(0.05, rel=0.15)
    assert found["v", "value"] == pytest.approx(30, rel=0.05)
    assert found[f"cl_{GROUP}=b", "value"] == pytest.approx(np.log(2), abs=0.2)
    tried = pd.read_csv(out / "search.csv")
    (best,) = tried[tried["chosen"]].itertuples()
    assert best.model.startswith("one compartment, intravenous, linear elimination")
    assert best.parameters == 5 and best.bic < tried["bic"].min() + 0.5
    assert tried["verdict"].str.match("kept|chosen|lost").all()
    assert {"structure", "noise", "variability", "covariates"} < {*tried["stage"]}


def test_the_script_has_the_model_that_was_fitted(out):
    script = runpy.run_path(str(out / "model.py"))
    fit = lw.load(out / "study.fit", script["model"])
    again = lw.fit(script["model"], script["read"](), seed=0, progress=False)
    assert again.likelihood.value == fit.likelihood.value


def test_the_report_says_what_a_reviewer_asks_and_text_stays_text(out, table):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((out / "report.html").read_text(encoding="utf-8"))
    assert tags.count("svg") == 20 and not {"b", "i", "script"} & {*tags}
    assert {*map(ID.format, range(20)), "L/min", "shrinkage %", "saturable elimination"} < {*texts}
    assert hashlib.sha256(table.read_bytes()).hexdigest() in texts
    for words in "1 sample(s) with MDV 1: row(s) 5", "'SITE' is not tried", "d central/dt":
        assert words in "".join(texts)
    assert pd.read_csv(out / "residuals.csv")["id"][0] == "'" + ID.format(0)


def test_results_are_not_overwritten_unasked(out, table):
    before = {x.name: x.read_bytes() for x in out.iterdir()}
    result = run(table, "--out", out)
    assert result.exit_code == 1 and "--force" in result.output
    assert {x.name: x.read_bytes() for x in out.iterdir()} == before
    assert run(out / "search.csv", "--out", out, "--force").exit_code == 1
    assert (out / "search.csv").exists()


@pytest.mark.parametrize(
    ("text", "words", "code", "message"),
    [
        ("ID,TIME,Dose,DV\n1,0,5,.\n1,1,0,2\n", [], 1, "--rename Dose=AMT"),
        ("ID,TIME,AMT,DV\n1,0,5,.\n1,1,0,2x\n", [], 1, "Row 3, column 'DV'"),
        ("ID,TIME,AMT,DV\n1,0,5,.\n1,1,0,2\n", [], 1, "too few"),
        ("ID,TIME,AMT,DV\n1,0,5,.\n1,1,0,2\n", ["--weight", "kg"], 1, "--weight names 'kg'"),
        ("", [], 1, "Error: "),
        ("$PROBLEM\n", ["--route", "iv"], 2, "--route is for a table"),
        ("", ["--where", "arm"], 2, "COLUMN=VALUE"),
    ],
)
def test_bad_input_gets_a_sentence(tmp_path, text, words, code, message):
    (tmp_path / "bad.txt").write_text(text)
    result = run(tmp_path / "bad.txt", "--out", tmp_path / "out", *words)
    assert result.exit_code == code and message in result.output
    assert isinstance(result.exception, SystemExit) and not [*tmp_path.glob("out/*")]


def test_a_weight_that_cannot_be_read_is_not_said_to_be_absent(tmp_path):
    rows = "ID,TIME,AMT,DV,WT,AGE", "1,0,5,.,70,30", "1,1,0,2,70,30", "2,0,5,.,inf,40"
    (tmp_path / "study.csv").write_text("\n".join([*rows, "2,1,0,2,inf,40"]))
    said = run(tmp_path / "study.csv", "--out", tmp_path / "out").output
    assert "column 'WT' holds 'inf'" in said and "--missing" in said and "Allometry" not in said


def test_each_period_has_its_colour_and_a_washout_leaves_the_frame():
    rows = pd.DataFrame({"time": [1.0, 9, 50, 101, 109], "occasion": [1, 1, 1, 2, 2]})
    rows["ipred"] = rows["pred"] = [100, 1, 1e-9, 100, 1]
    rows = rows.assign(id=1, dv=[100, 1, 0, 100, 1], censored=False)
    (panel,) = subject_panels(rows, np.array([1]), None, 0)
    paths = dict(panel.paths)
    assert [paths[x].count("M") for x in ("dv p0", "dv p1")] == [3, 2]
    line, dot = (int(paths[x].removesuffix("h0").split()[-1]) for x in ("own p0", "dv p0"))
    assert dot < 256 < line  # the frame's lower edge


def test_subjects_are_grouped_by_dose_or_by_thirds_of_many():
    def groups(amounts):
        return dose_groups(lw.Trajectories([1.0], doses=lw.Doses(0.0, np.array(amounts)[:, None])))

    assert groups([250.0, 500.0] * 3).tolist() == ["dose 250", "dose 500"] * 3
    assert {*groups(np.arange(1.0, 31))} == {"dose 1 to 10", "dose 11 to 20", "dose 21 to 30"}
    assert groups(np.linspace(99, 101, 30)) is None


def test_units_follow_from_those_of_the_table():
    units = {"time": "h", "dose": "mg", "value": "ng/mL"}
    assert [unit_of(x, units) for x in ("flow", "1/time", "")] == [
        ("L/h", 1e3),
        ("1/h", 1),
        ("", 1),
    ]
    assert unit_of("volume", {"dose": "mg", "value": "nmol/L"}) == ("mg/(nmol/L)", 1)
