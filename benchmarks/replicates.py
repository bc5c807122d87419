"""Errors beside NONMEM's on simulated studies, and covariates of pure noise on real ones.

python -m benchmarks.replicates [replicates] [noise]
"""

import argparse
import math
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

from . import study_models as models
from .record import DATA, remembered, table, write_section
from .studies import estimates, fitted

# For each site, in NONMEM's order, its true median and variance. Then that of the noise.
TRUTHS = {
    "blind": ({"v": (27.2, 0.218), "ke": (0.232, 0.655), "gap": (0.304, 0.023)}, 0.064),
    "sparse": ({"cl": (4, 0.09), "v": (70, 0.09), "ka": (1, 0.09)}, 0.04),
    "propofol": (
        {"v1": (5.85, 0.104), "v2": (26, 0.0971), "v3": (313, 0), "cl": (1.92, 0.0194)}
        | {"q2": (1.34, 0.106), "q3": (0.863, 0)},
        0.0515,
    ),
}
COVARIATES, FITS = 4, 6


def errors(name):
    """Ours and NONMEM's, as ``(replicates, log medians and SDs and log noise)``."""
    (sites, noise), theirs = TRUTHS[name], pd.read_csv(DATA / "replicates" / f"{name}_nonmem.csv")

    def measure(replicate):
        return estimates(fitted(getattr(models, name), models.replicate_data(name, replicate), 0))

    ours = pd.DataFrame(
        [remembered("replicates", f"{name} {x}", partial(measure, int(x))) for x in theirs["REP"]]
    )
    columns = [(np.log(ours["noise"]), np.log(theirs["SIGMA(1,1)"]) / 2, math.log(noise) / 2)]
    for index, (site, (median, variance)) in enumerate(sites.items(), 1):
        theta = theirs[f"THETA{index}"]
        columns.append(
            (np.log(ours[site]), np.log(theta) if name == "propofol" else theta, math.log(median))
        )
        if variance:
            spread = np.sqrt(theirs[f"OMEGA({index},{index})"])
            columns.append((ours[f"sd_log {site}"], spread, math.sqrt(variance)))
    both = [np.stack([each[side] - each[2] for each in columns], 1) for side in (0, 1)]
    return *both, int(ours["converged"].sum())


def replicates():
    rows = []
    for name in TRUTHS:
        *both, converged = errors(name)
        ours, theirs = (float(np.sqrt(np.mean(x**2))) for x in both)
        rows.append([name, len(both[0]), converged, ours, theirs, ours / theirs])
    return table(["Design", "Studies", "Converged", "Our error", "NONMEM's", "Ratio"], rows)


class Effects(pyro.poutine.messenger.Messenger):
    """Multiply what the model gets for a site by ``exp(slope * covariate)``."""

    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def _pyro_sample(self, msg):
        if msg["name"] in self.factors:
            msg["value"] = pyro.sample(f"{msg['name']}_base", msg["fn"]) * self.factors[msg["name"]]
            msg["stop"] = msg["done"] = True


def with_noise(model, read, sites, seed):
    data, random = read(), torch.Generator().manual_seed(seed)
    noise = {f"x{i}": torch.randn(len(data), generator=random) for i in range(COVARIATES)}

    def extended(data):
        factors = dict.fromkeys(sites, 1.0)
        for index, name in enumerate(noise):
            slope = pyro.sample(f"slope_{name}", dist.Normal(0.0, 0.5))
            factors[sites[index % 2]] *= torch.exp(slope * data.covariates[name])
        with Effects(factors):
            model(data)

    found = fitted(extended, data.replace(covariates=data.covariates | noise), seed).estimates(0.95)
    rows = [found.loc[f"slope_{name}", "value"] for name in noise]
    return [not row["low"] <= 0 <= row["high"] for row in rows]


def noise():
    studies = {
        "phenobarbital": (models.phenobarbital, models.phenobarbital_data, ("cl", "v")),
        "theophylline": (models.theophylline, models.theophylline_data, ("cl", "ka")),
        "tumours": (models.tumour, models.tumour_data, ("alpha", "beta")),
        "warfarin": (models.warfarin, models.warfarin_data, ("cl", "ic50")),
    }
    rows = []
    for name, study in studies.items():
        runs = [
            remembered("replicates", f"noise {name} {s}", partial(with_noise, *study, s))
            for s in range(FITS)
        ]
        rows.append([name, f"{np.sum(runs)} of {np.size(runs)}"])
    return table(["Study", "95% intervals that exclude 0"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (replicates, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {list(parts)}; by default all")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    for name in parser.parse_args().parts or parts:
        write_section(name, parts[name]())
