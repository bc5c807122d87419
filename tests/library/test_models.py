import pickle

import numpy as np
import pyro
import pytest
import torch
from scipy.integrate import solve_ivp

import pyro_localw2 as lw

VALUES = {"cl": 3.0, "v": 20.0, "q": 8.0, "v2": 35.0, "q2": 1.0, "v3": 60.0, "vmax": 9.0, "km": 1.5}
VALUES |= {"ka": 1.2, "mtt": 0.9, "duration": 1.7, "lag": 0.4, "f": 0.6, "e0": 50.0, "emax": 30.0}
VALUES |= {"ec50": 1.1, "ke0": 0.5, "kout": 0.3, "imax": 0.7, "smax": 2.0}
TIMES = [0.3, 1.0, 2.0, 5.0, 12.0, 30.0]


def means(model, design, **values):
    given = {name: torch.tensor(x) for name, x in (VALUES | values).items()}
    given |= dict.fromkeys(["additive", "proportional", "response_noise"], torch.tensor(1e-9))
    measured = pyro.condition(model, given)(design)
    return measured if isinstance(measured, tuple) else [measured]


def by_scipy(absorption, compartments, elimination, lag=False, response=None, action=""):
    """In concentrations, where the library has amounts, after a dose of 100."""
    p = type("Values", (), VALUES)
    sign, start = 1 if "stimulates" in action else -1, p.lag * lag

    def rates(t, y):
        t1, t2, t3, depot, c, c2, c3, ce, r = y
        ktr, drug = 3 / p.mtt, 1 + sign * (p.smax if sign > 0 else p.imax) * c / (p.ec50 + c)
        into = p.ka * depot + 100 / p.duration * (absorption == "zero-order" and t < p.duration)
        out = p.cl * c * (elimination != "saturable")
        out += p.vmax * c / (p.km + c) * (elimination != "linear")
        one, two = p.q * (c - c2) * (compartments > 1), p.q2 * (c - c3) * (compartments > 2)
        chain = [-ktr * t1, ktr * (t1 - t2), ktr * (t2 - t3), ktr * t3 - p.ka * depot]
        turnover = p.kout * (p.e0 - drug * r if "loss" in action else p.e0 * drug - r)
        body = [(into - out - one - two) / p.v, one / p.v2, two / p.v3]
        return [*chain, *body, p.ke0 * (c - ce), turnover]

    y = np.array([0.0] * 8 + [p.e0])
    y[[0, 3, 4]] = np.array([100, 100, 100 / p.v]) * (
        np.array(["transit", "first-order", "bolus"]) == absorption
    )
    since = np.array(TIMES) - start
    solved = solve_ivp(rates, (0, 30), y, "LSODA", dense_output=True, rtol=1e-9, atol=1e-11)
    c, ce, r = solved.sol(since.clip(0))[[4, 7, 8]]
    driver = c if response == "direct" else ce
    effect = r if response == "turnover" else p.e0 + sign * p.emax * driver / (p.ec50 + driver)
    return [c * (since > 0), effect][: 1 + bool(response)]


@pytest.mark.parametrize(
    "case",
    [
        ("bolus", 3, "linear"),
        ("first-order", 2, "saturable", True),
        ("zero-order", 1, "mixed", True),
        ("transit", 2, "linear"),
        ("bolus", 1, "linear", False, "direct", "stimulates"),
        ("first-order", 1, "linear", False, "effect-compartment", "inhibits"),
        ("bolus", 1, "linear", False, "turnover", "inhibits"),
        ("bolus", 1, "linear", False, "turnover", "stimulates loss"),
    ],
    ids=str,
)
def test_predictions_are_those_of_the_equations(case):
    names = "absorption", "compartments", "elimination", "lag", "response", "action"
    channels = ["drug", "effect"][: 1 + (len(case) > 4)]
    design = lw.Trajectories(TIMES, doses=lw.Doses(0.0, 100.0), subjects=2, channels=channels)
    model = lw.library.pk(design, **dict(zip(names, case, strict=False)))
    for found, expected in zip(means(model, design), by_scipy(*case), strict=True):
        assert found[1].flatten().numpy() == pytest.approx(expected, rel=2e-4, abs=1e-5)


def test_doses_go_where_the_table_means_them():
    def level(compartment, **options):
        doses = lw.Doses(0.0, 100.0, compartment=torch.tensor(compartment)[:, None])
        design = lw.Trajectories(TIMES, doses=doses)
        return means(lw.library.pk(design, **options), design)[0].flatten(1).numpy()

    (oral,), (bolus,) = (by_scipy(x, 1, "linear") for x in ("first-order", "bolus"))
    assert level([0, 1]) == pytest.approx(np.stack([0.6 * oral, bolus]), rel=2e-4)
    assert level([1, 1], absorption="bolus")[0] == pytest.approx(bolus, rel=2e-4)


def study(hour=1.0, gram=1.0, litre=1.0):
    pyro.set_rng_seed(0)
    doses = lw.Doses(0.0, 100.0 * gram, additional=1, interval=12 * hour)
    design = lw.Trajectories(torch.tensor(TIMES) * hour, doses=doses, subjects=30)
    truth = {"cl": 3 * litre / hour, "v": 20 * litre, "ka": 1.2 / hour, "proportional": 0.1}
    model = lw.library.pk(absorption="first-order", noise="proportional", start=truth)
    return design.replace(values=model(design)), truth


@pytest.mark.parametrize("units", [(1.0, 1.0, 1.0), (3600.0, 1e-3, 1e6), (1 / 24, 1e6, 1e-3)])
def test_starts_come_from_the_data_in_any_units(units):
    data, truth = study(*units)
    start = lw.library.pk(data).start
    assert [start[x] / truth[x] for x in ("cl", "v", "ka")] == pytest.approx([1] * 3, abs=0.55)


def test_a_model_without_data_starts_from_each_study_and_its_source_gives_its_fit():
    model = lw.library.pk(noise="proportional")
    model(study()[0])
    data, truth = study(60.0, 1e3, 1e-3)
    fits, names = [lw.fit(model, data, seed=0, progress=False)], {}
    exec(pickle.loads(pickle.dumps(fits[0].model)).source, names)
    fits.append(lw.fit(names["model"], data, seed=0, progress=False))
    assert fits[0].estimates().equals(fits[1].estimates())
    assert fits[0].estimates()["estimate"]["cl", "median"] == pytest.approx(truth["cl"], rel=0.25)
    assert model.source == fits[0].model.source


def test_a_model_with_occasions_is_recorded_as_native_code():
    pyro.set_rng_seed(0)
    doses = lw.Doses([0.0, 48.0], 100.0, reset=True)
    design = lw.Trajectories([2.0, 20.0, 50.0, 68.0], doses=doses, subjects=4)
    options = {"absorption": "bolus", "noise": "log-normal", "vary": ["cl"], "occasions": ["cl"]}
    model = lw.library.pk(design, **options)
    assert (
        lw.from_model(model, design.replace(values=model(design))).likelihood.route == "native code"
    )


def test_covariates_multiply_their_sites_and_their_names_stay_text():
    name, level = 'x"]);raise SystemExit#\\', "it's\n{0}"
    covariates = {name: [level, "a", "a"], "WT": [35.0, 70.0, 140.0], "z": [-1.0, 0.0, 1.0]}
    design = lw.Trajectories([0.0], doses=lw.Doses(0.0, 100.0), covariates=covariates)
    model = lw.library.pk(design, absorption="bolus", allometry="WT", covariates={"v": [name, "z"]})
    found = means(model, design, **{f"v_{name}={level}": np.log(3.0), "v_z": 0.8})[0].flatten()
    volumes = 20 * np.array([0.5 * 3 * np.exp(-0.4), 1, 2 * np.exp(0.4)])
    assert found.numpy() == pytest.approx(100 / volumes, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"absorption": "oral"}, "must be one of .*first-order"),
        ({"vary": ["q"]}, r"vary names \['q'\]"),
        ({"allometry": "WT"}, "not among the data's covariates"),
        ({"response": "direct"}, "none for a response"),
        ({"start": {"cl": -1}}, "positive values"),
        ({"noise": "log-normal"}, "cannot give a value of 0"),
    ],
)
def test_what_cannot_be_built_is_named(options, message):
    data = study()[0]
    data.values[0, 0] = 0
    with pytest.raises(ValueError, match=message):
        lw.library.pk(data, **options)
