"""Does `search` find the model? ``python -m benchmarks.library simulated [count] | real | report``.

It resumes. The real studies are timed as whole runs of the command, on all cores.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw

from . import study_models as hand
from .record import DATA, patience, remembered, table, write_section

ROUTES = ["bolus", "infusion", "first-order", "first-order, lag", "zero-order", "transit"]
BODIES = [(1, "linear"), (2, "linear"), (3, "linear"), (1, "saturable"), (1, "mixed")]
BODIES += [(2, "saturable"), (2, "linear")]
NOISES = ["proportional", "combined", "log-normal", "combined", "additive"]
TYPICAL = {"cl": 4, "v": 30, "q": 10, "v2": 45, "q2": 1.5, "v3": 70, "vmax": 18, "km": 2}
TYPICAL |= {"ka": 1.3, "lag": 0.6, "duration": 2, "mtt": 1.2}
TIMES = [0.25, 0.5, 1, 1.5, 2, 3, 5, 8, 12, 24, 36, 48, 72]
PATIENCE = 150


def simulate(index, subjects=24):
    """Three doses, in random units, with a weight that does nothing. Low values are censored."""
    cases = list(product(ROUTES, BODIES))
    route, (compartments, elimination) = cases[index * 11 % len(cases)]
    random, noise = np.random.default_rng(index), NOISES[index % len(NOISES)]
    pyro.set_rng_seed(index)
    options = {"absorption": route.removesuffix(", lag"), "lag": route.endswith("lag")}
    options |= {"compartments": compartments, "elimination": elimination, "noise": noise}
    values = {name: x * random.lognormal(0, 0.25) for name, x in TYPICAL.items()}
    values["cl"] /= 3 if elimination == "mixed" else 1
    values |= {"additive": 0.1 if noise == "additive" else 0.03, "proportional": 0.12}
    values |= {"log_noise": 0.15}
    hour, gram, litre = (float(random.choice(x)) for x in ([1, 60, 1 / 24], [1, 1e3], [1, 1e-3]))
    level = gram / litre
    units = {"flow": litre / hour, "volume": litre, "time": hour, "1/time": 1 / hour}
    units |= {"dose/time": gram / hour, "value": level, "": 1}
    amounts = torch.tensor([50.0, 150, 450]).repeat(subjects)[:subjects, None] * gram
    doses = lw.Doses(0.0, amounts, rate=amounts / hour * (route == "infusion"))
    weight = {"WT": 70 * (0.2 * torch.randn(subjects)).exp()}
    design = lw.Trajectories(torch.tensor(TIMES) * hour, doses=doses, covariates=weight)
    meanings = lw.library.pk(design, **options).meanings
    truth = {name: values[name] * units[x[1]] for name, x in meanings.items()}
    some = ["cl", "vmax", "v", "ka", "duration", "mtt", "lag"] + ["q", "v2"] * (index % 2)
    options |= {"vary": [name for name in some if name in truth], "start": truth}
    drawn = {name: torch.tensor(x) for name, x in truth.items()}
    drawn |= {x: drawn[x] * (0.25 * torch.randn(subjects)).exp() for x in options["vary"]}
    measured = pyro.condition(lw.library.pk(design, **options), drawn)(design)
    return design.replace(values=measured, lower=0.02 * level), options


def kind(model):
    return repr(model).lower()


def recover(index):
    """The true model is fitted only if another is chosen. It starts at the truth."""
    (data, options), began = simulate(index), time.process_time()
    found, truth = lw.search(data, n_jobs=1, progress=False), lw.library.pk(data, **options)
    result = {"true": kind(truth), "chosen": kind(found.model), "bic": found.fit.likelihood.bic}
    result |= {"seconds": time.process_time() - began, "models": len(found.table)}
    result |= {"converged": found.fit.converged, "effects": len(found.model.structure.effects)}
    if result["true"] != result["chosen"]:
        guide = lw.AutoGaussianPopulation(truth, correlated=False)
        result["true_bic"] = lw.fit(truth, data, guide=guide, seed=0, progress=False).likelihood.bic
    return result


def within_patience(index):
    try:
        with patience(PATIENCE):
            return recover(index)
    except TimeoutError:
        return {"seconds": PATIENCE}


def simulated(count=40):
    every = [
        remembered("library", f"simulated-{i}", partial(within_patience, i))
        for i in range(int(count))
    ]
    runs = [x for x in every if x["seconds"] < PATIENCE]
    others = [x["bic"] - x["true_bic"] for x in runs if "true_bic" in x]
    near = sum(gap <= 2 for gap in others)
    columns = {
        "Studies": len(every),
        "The true structure and noise": len(runs) - len(others),
        "Another, at most 2 above its BIC": near,
        "Worse": len(others) - near,
        f"Not finished in {PATIENCE} s": len(every) - len(runs),
        "Median CPU s": float(np.median([x["seconds"] for x in every])),
    }
    write_section("search-simulated", table([*columns], [columns.values()]))


def warfarin(data):
    """The concentrations' part of the joint model."""
    size = data.covariates["wt"] / 70
    additive, share = hand.positive("additive", 0.5, 1.0), hand.positive("proportional", 0.2, 1.0)
    with pyro.plate("subjects", len(data)):
        ka, lag = hand.positive("ka", 2.0), hand.positive("lag", 0.5)
        cl, v = hand.positive("cl", 0.2) * size**0.75, hand.positive("v", 5.0) * size
        args, times = (ka, cl / v), data.times
        states = lw.solve_ode(
            hand.absorption, [0.0, 0.0], times, args=args, doses=data.doses, lag=lag
        )
        level = states[..., 1] / v[..., None]
        scale = torch.hypot(additive[..., None], share[..., None] * level)
        lw.observe("level", dist.Normal(level, scale), data)


def tables(folder):
    """Each study's file, with its model by hand and that model's covariates."""
    rows = pd.read_csv(DATA / "warfarin.csv")
    rows[rows["dvid"] == "cp"].to_csv(folder / "warfarin.csv", index=False)
    hand.remifentanil_table().to_csv(folder / "remifentanil.csv", index=False)
    return {
        "phenobarbital": (DATA / "phenobarbital.dta", hand.phenobarbital, ["WGT", "APGR"]),
        "theophylline": (DATA / "theophylline.csv", hand.theophylline, []),
        "warfarin": (folder / "warfarin.csv", warfarin, ["wt"]),
        "remifentanil": (folder / "remifentanil.csv", hand.remifentanil, ["Age", "LBM"]),
    }


def by_hand(path, model, covariates):
    data = lw.read_table(path, covariates=covariates)
    return lw.fit(model, data, seed=0, progress=False).likelihood.bic


def by_command(path, out):
    began = time.perf_counter()
    command = [sys.executable, "-m", "pyro_localw2", "fit", str(path), "--out", str(out), "--quiet"]
    subprocess.run(command, check=True)
    seconds, tried = time.perf_counter() - began, pd.read_csv(out / "search.csv")
    best = tried[tried["chosen"]].iloc[0]
    return [best["model"], len(tried), best["bic"], seconds]


def real():
    rows = []
    with tempfile.TemporaryDirectory() as name:
        for study, given in tables(folder := Path(name)).items():
            theirs = remembered("library", f"hand-{study}", lambda x=given: by_hand(*x))
            run = lambda x=given[0], y=folder / study: by_command(x, y)  # noqa: E731
            model, tried, bic, seconds = remembered("library", f"command-{study}", run)
            rows.append([study, model, tried, f"{bic:.1f}", f"{theirs:.1f}", round(seconds)])
    header = ["Study", "Chosen", "Tried", "BIC", "By hand", "Whole command (s)"]
    write_section("search-real", table(header, rows), "speed.md")


def report(path="report.html"):
    """The size of the report of 1,000 subjects."""
    data, options = simulate(0, 1000)
    fit = lw.from_model(lw.library.pk(data, **options), data)
    began = time.process_time()
    size = lw.report(fit, data, path).stat().st_size
    print(f"{size / 1e6:.1f} MB, in {time.process_time() - began:.0f} s of CPU")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"simulated": simulated, "real": real, "report": report}[sys.argv[1]](*sys.argv[2:])
