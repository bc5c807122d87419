"""Residuals, covariates, occasions and outcomes: ``python -m benchmarks.workflow [part ...]``."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import pyro_localw2 as lw

from . import study_models as models
from .outcome_models import STUDIES
from .record import DATA, remembered, run_parts, table, write_section

SEARCHES, REPLICATES = 80, 8
TRUE = {("cl", "x0"): 0.2, ("v", "x9"): 0.35}


def fitted(model, data, seed=0):
    start = time.process_time()
    return lw.fit(model, data, seed=seed, progress=False), time.process_time() - start


def beside_nonmem(name, file):
    data = getattr(models, f"{name}_data")()
    fit, seconds = fitted(getattr(models, name), data)
    ours, theirs = lw.residuals(fit, data), pd.read_csv(DATA / file, sep=r"\s+", skiprows=1)
    theirs = theirs[theirs["AMT"] == 0] if "AMT" in theirs else theirs
    theirs = theirs.rename(columns={"CIPREDI": "IPRED"})
    columns = ("PRED", "IPRED", "CWRES", "NPDE")
    found = [
        f"{np.corrcoef(ours[x.lower()], theirs[x])[0, 1]:.4f}" if x in theirs else ""
        for x in columns
    ]
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        lw.report(fit, data, Path(folder) / "report.html")
    return [*found, f"{(time.process_time() - start) / seconds:.1f}"]


def residuals():
    files = {"phenobarbital": "phenobarbital_residuals.txt"}
    files["theophylline_nonmem"] = "theophylline_nonmem.txt"
    rows = [[k, *remembered("workflow", k, partial(beside_nonmem, k, x))] for k, x in files.items()]
    header = ["Study", "PRED", "IPRED", "CWRES", "NPDE", "Report's time, in fits"]
    write_section("residuals", table(header, rows))


def oral(data):
    noise = models.positive("noise", 0.1, 1.0)
    with pyro.plate("subjects", len(data)):
        ka, cl, v = (models.positive(*x) for x in (("ka", 1.5), ("cl", 3.0), ("v", 100.0)))
        level = 1000 / v[..., None] * models.bateman(data.times, cl / v, ka - cl / v)
        lw.observe("level", dist.Normal(level, noise[..., None] * level), data)


def covariate_study(subjects=120):
    """Eight numeric candidates, correlated by 0.3, and two categorical ones."""
    x = 0.3**0.5 * torch.randn(subjects) + 0.7**0.5 * torch.randn(8, subjects)
    group, treated = torch.randint(3, (subjects,)), torch.randint(2, (subjects,))
    covariates = {f"x{i}": own for i, own in enumerate(x)}
    covariates |= {"x8": ["abc"[i] for i in group], "x9": ["fm"[i] for i in treated]}
    ka, cl, v = torch.tensor([[1.0], [4.0], [70.0]]) * (0.3 * torch.randn(3, subjects)).exp()
    cl, v = cl * (TRUE["cl", "x0"] * x[0]).exp(), v * (TRUE["v", "x9"] * treated).exp()
    times = torch.tensor([0.5, 1.5, 4.0, 10.0, 24.0])
    level = 1000 / v[:, None] * models.bateman(times, cl / v, ka - cl / v)
    values = level * (1 + 0.15 * torch.randn_like(level))
    return lw.Trajectories(times, values[..., None], covariates=covariates)


def search(seed):
    torch.manual_seed(seed)
    data = covariate_study()
    fit, seconds = fitted(oral, data, seed)
    start = time.process_time()
    selection = lw.select_covariates(fit, data, list(data.covariates))
    found, typical = selection.table, selection.fit.estimates().xs("median", level="statistic")
    cl = 4 * np.exp(TRUE["cl", "x0"] * selection.reference.get("x0", 0))
    truth = pd.Series({"ka": 1.0, "cl": cl, "v": 70.0})[typical.index]
    cost = (time.process_time() - start) / seconds
    chosen = found[found["selected"]].set_index(["site", "covariate"])
    errors = [
        float((chosen["effect"][k] - x) / chosen["se"][k])
        for k, x in TRUE.items()
        if k in chosen.index
    ]
    false = any(link not in TRUE for link in chosen.index)
    return {
        "both": len(errors) == 2,
        "false": false,
        "cost": cost,
        "errors": errors,
        "typical": truth.between(typical["low"], typical["high"]).tolist(),
        "npde": lw.residuals(fit, data)["npde"].tolist() if seed < 40 else [],
    }


def remifentanil(data):
    noise = models.positive("noise", 0.3, 1.0)
    with pyro.plate("subjects", len(data)):
        medians = {"cl": 2.0, "v1": 8.0, "q2": 1.0, "v2": 15.0, "q3": 0.2, "v3": 10.0}
        level = models.central_level(data, *(models.positive(*x) for x in medians.items()))
        lw.observe("level", dist.Normal(level, noise[..., None] * level + 1e-4), data)


def real_search():
    data = models.remifentanil_data()
    found = lw.select_covariates(fitted(remifentanil, data)[0], data, ["Age", "LBM"]).table
    rows = found[found["selected"] | (found["site"] == "v1")].itertuples()
    return [
        [x.site, x.covariate, x.effect, x.se, np.exp(x.effect * x.span), "yes" * x.selected]
        for x in rows
    ]


def covariates():
    runs = [remembered("workflow", f"search {i}", partial(search, i)) for i in range(SEARCHES)]
    runs, header = pd.DataFrame(runs), ["Site", "Covariate", "Effect", "SE", "Ratio, 95th to 5th"]
    covered = np.mean(np.abs(runs["errors"].sum()) < stats.norm.ppf(0.95))
    row = [f"{runs[x].sum()} of {SEARCHES}" for x in ("both", "false")]
    row += [f"{covered:.0%}", f"{np.mean(runs['typical'].sum()):.0%}"]
    row += [f"{runs['cost'].median():.1f} ({runs['cost'].max():.1f})"]
    names = ["Both found", "Any false one", "90% intervals cover: effects", "Typical values"]
    names += ["Time in fits (most)"]
    write_section("search", table(names, [row]))
    scores = np.concatenate(runs["npde"])
    moments = f"{scores.mean():.3f}", f"{scores.std():.3f}", f"{np.mean(abs(scores) > 1.96):.1%}"
    write_section(
        "npde", table(["Values", "Mean", "SD", "Beyond ±1.96"], [[len(scores), *moments]])
    )
    rows = remembered("workflow", "remifentanil", real_search)
    write_section("remifentanil", table([*header, "Selected"], rows))


def outcome(name, seed):
    torch.manual_seed(seed)
    model, make = STUDIES[name]
    data, truth = make()
    fit, seconds = fitted(model, data, seed)
    found = fit.estimates().loc[list(truth)].assign(truth=list(truth.values()))
    inside = (found["low"] <= found["truth"]) & (found["truth"] <= found["high"])
    errors = (found["estimate"] - found["truth"]) / found["se"]
    return {
        "inside": inside.tolist(),
        "errors": errors.round(2).tolist(),
        "seconds": seconds,
        "notices": fit.notices,
    }


def outcomes():
    rows = []
    for name in STUDIES:
        each = [partial(outcome, name, seed) for seed in range(REPLICATES)]
        runs = pd.DataFrame(remembered("workflow", f"{name} {i}", x) for i, x in enumerate(each))
        inside, errors = runs["inside"].sum(), np.array(runs["errors"].sum())
        rows.append([name, f"{sum(inside)} of {len(inside)}", float(np.sqrt(np.mean(errors**2)))])
    write_section(
        "outcomes", table(["Study", "90% intervals that cover", "RMS error in SEs"], rows)
    )


if __name__ == "__main__":
    run_parts(residuals, outcomes, covariates)
