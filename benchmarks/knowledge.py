"""Do designs keep their promises, and how does `posterior` compare with NUTS?

python -m benchmarks.knowledge [designs] [posteriors] [dose]
"""

import math
import time
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size

import pyro_localw2 as lw

from .likelihood import fit, repeated, two_classes, two_classes_fit
from .record import DATA, remembered, run_parts, table, timed, write_section
from .study_models import absorption, phenobarbital_data

LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def responds(data):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))[..., None]
    with pyro.plate("subjects", len(data)):
        a = pyro.sample("a", dist.Normal(-1.0, 1.5))[..., None]
        lw.observe("y", dist.Bernoulli(logits=a + slope * data.times), data)


def designs():
    design = lw.Trajectories(torch.arange(6.0), subjects=150)
    truth = lw.from_model(responds, design, {"slope": 0.4})
    rows = [("slope", "value"), ("a", "median"), ("a", "sd")]

    def binary(seed):
        data = design.replace(values=lw.simulate(truth, design, seed=seed).values)
        found = fit(responds, data, guide=lw.AutoGaussianPopulation(responds))
        return found.estimates().loc[rows], [0.4, -1.0, 1.5]

    large, data = two_classes_fit(-1, 4000)
    promises = {
        "Binary design": (lw.evaluate_design(truth, design).loc[rows], binary),
        "Two classes": (
            lw.evaluate_design(large, data[:100]).loc[two_classes(0)[0].index],
            two_classes,
        ),
    }
    lines = []
    for name, (promised, study) in promises.items():
        spreads = repeated(name, study)[:, 1].std(0, ddof=1)
        each = zip(promised["se"].items(), spreads, strict=True)
        lines += [[name, " ".join(row), se, spread, se / spread] for (row, se), spread in each]
    header = ["Design", "Row", "Promised", "SD of 200 fits", "Ratio"]
    write_section("designs", table(header, lines))


def phenobarbital(data):
    """Non-centred, as NUTS needs it."""
    names = {"cl": 0.005, "v": 1.0, "noise": 0.15}
    cl, v, noise = (pyro.sample(k, dist.LogNormal(math.log(x), 0.7)) for k, x in names.items())
    sd_cl, sd_v = (pyro.sample(name, dist.HalfNormal(0.7)) for name in ("sd_cl", "sd_v"))
    theta, own = pyro.sample("theta", dist.Normal(0.0, 0.3)), data.covariates
    with pyro.plate("subjects", len(data)):
        cl = cl * own["WGT"] * (sd_cl * pyro.sample("z_cl", dist.Normal(0.0, 1.0))).exp()
        v = v * own["WGT"] * (sd_v * pyro.sample("z_v", dist.Normal(0.0, 1.0))).exp()
        v = v * (theta * (own["APGR"] < 5)).exp()
        amount = lw.solve_ode(
            lambda t, x, k: -k * x, [0.0], data.times, args=(cl / v,), doses=data.doses
        )
        level = amount[..., 0] / v[..., None]
        lw.observe("level", dist.Normal(level, 1e-3 + noise[..., None] * level), data)


def toenail(data):
    b0, b1, b2, b3 = (pyro.sample(f"b{i}", dist.Normal(0.0, 5.0))[..., None] for i in range(4))
    sd, arm = pyro.sample("sd", dist.HalfNormal(5.0)), data.covariates["treatment"][:, None]
    with pyro.plate("subjects", len(data)):
        u = (sd * pyro.sample("z", dist.Normal(0.0, 1.0)))[..., None]
        logits = b0 + u + b1 * data.times + b2 * arm + b3 * arm * data.times
        lw.observe("y", dist.Bernoulli(logits=logits), data)


def toenail_data():
    return lw.read_table(
        pd.read_csv(DATA / "toenail.csv").drop(columns="visit"), value="y", covariates=["treatment"]
    )


def posteriors():
    def ours(model, data):
        lw.posterior(fit(model, data), data, draws=64, seed=1)
        start = time.process_time()
        found = lw.posterior(fit(model, data), data, draws=4000, seed=0)
        rate = found.effective / (time.process_time() - start)
        shared = {k: x.double().numpy() for k, x in found.draws.items() if isinstance(k, str)}
        return rate, {name: np.quantile(x, LEVELS).tolist() for name, x in shared.items()}

    def nuts(model, data, names):
        pyro.set_rng_seed(0)
        start, chain = time.process_time(), MCMC(NUTS(model), 3000, 300, disable_progbar=True)
        chain.run(data)
        draws = {name: chain.get_samples()[name].double() for name in names}
        least = min(float(effective_sample_size(x[None])) for x in draws.values())
        each = {k: [float(x.std()), *np.quantile(x, LEVELS)] for k, x in draws.items()}
        return least, least / (time.process_time() - start), each

    rows = []
    for model, data in ((toenail, toenail_data()), (phenobarbital, phenobarbital_data())):
        name = model.__name__
        rate, found = remembered("knowledge", name, partial(ours, model, data))
        least, slow, right = remembered(
            "knowledge", f"{name} NUTS", partial(nuts, model, data, found)
        )
        gap = max(abs(np.subtract(found[k], x[1:])).max() / x[0] for k, x in right.items())
        rows.append([name.capitalize(), gap, least, rate, slow, rate / slow])
    header = [
        "Study",
        "Largest gap, in SDs",
        "NUTS's effective draws",
        "Ours a second",
        "NUTS's",
        "Ratio",
    ]
    write_section("posteriors", table(header, rows))


def dose():
    def oral(data):
        with pyro.plate("subjects", len(data)):
            typical = {"cl": 4.0, "v": 70.0, "ka": 1.0}
            cl, v, ka = (
                pyro.sample(k, dist.LogNormal(math.log(x), 0.2**0.5)) for k, x in typical.items()
            )
            x = lw.solve_ode(
                absorption, [0.0, 0.0], data.times, args=(ka, cl / v), doses=data.doses
            )
            level = x[..., 1] / v[..., None]
            lw.observe("c", dist.Normal(level, 0.05**0.5 * level), data)

    data, target = lw.read_table(DATA / "monitoring.csv"), lw.Target(trough=(40, 100))
    published, amounts = lw.from_model(oral, data), [2500, 5000, 7500, 10_000]
    seconds = timed(lambda: lw.best_dose(published, data[0], target, amounts, [12]))
    print(f"One patient's dose, among {len(amounts)}: {seconds['median']:.3f} s")


if __name__ == "__main__":
    run_parts(designs, posteriors, dose)
