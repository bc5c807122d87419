"""The samplers beside Pyro's NUTS: ``python -m benchmarks.samplers``.

Seconds are of the processor, on one thread, and include the warm-up.
"""

import math
import time
import warnings
from functools import cache, partial

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS
from scipy import stats

import pyro_localw2 as lw

from .record import remembered, table, write_section
from .study_models import oral_concentration

WARMUP, DRAWS = 200, 400
NAMES = [x for x in lw.samplers.__all__ if x not in ("SMC", "SimulatedTempering")]
KERNELS = {"NUTS": NUTS} | {name: getattr(lw.samplers, name) for name in NAMES}
AXES = torch.linalg.qr(torch.randn(10, 10, generator=torch.Generator().manual_seed(0)))[0]
SDS = torch.logspace(-1, 1, 10)


def gaussian():
    """Its condition number is 10,000, along axes that are not the sites'."""
    x = pyro.sample("x", dist.Normal(torch.zeros(10), 10.0).mask(False).to_event(1))
    pyro.factor("shape", -(x @ AXES / SDS).square().sum(-1) / 2)


def banana():
    pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)) ** 2, 0.5))


def tails():
    pyro.sample("x", dist.StudentT(3.0, torch.zeros(5), 1.0).to_event(1))


def separated():
    """Weights 0.3 and 0.7, and SDs 0.2 and 1. The prior only says where to look."""
    x = pyro.sample("x", dist.Normal(torch.zeros(2), 5.0).mask(False).to_event(1))
    each = (dist.Normal(*pair).log_prob(x).sum(-1) for pair in ((-5.0, 0.2), (5.0, 1.0)))
    pyro.factor("modes", torch.logaddexp(next(each) + math.log(0.3), next(each) + math.log(0.7)))


def dosing(data):
    """Ten subjects after an oral dose, in the centred form: 37 dimensions."""
    centre = pyro.sample("centre", dist.Normal(torch.tensor([0.0, 1.0, 4.0]), 1.0).to_event(1))
    spread = pyro.sample("spread", dist.LogNormal(torch.full((3,), -1.2), 0.4).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(-2.0, 0.5))
    with pyro.plate("subjects", len(data)):
        own = pyro.sample("own", dist.Normal(centre, spread).to_event(1))
        level = oral_concentration(data, *own.exp().unbind(-1)).clamp(min=1e-6)
        return lw.observe("level", dist.LogNormal(level.log(), noise[..., None]), data)


@cache
def doses():
    pyro.set_rng_seed(0)
    given = {"doses": lw.Doses([0.0], [100.0]), "subjects": 10, "channels": "level"}
    design = lw.Trajectories([0.5, 1, 2, 4, 8, 12, 24], **given)
    truth = {"centre": torch.tensor([0.0, 1.4, 4.2]), "spread": torch.full((3,), 0.3)}
    return design.replace(values=pyro.condition(dosing, truth)(design))


def flat(draws):
    return torch.cat([x.reshape(len(x), -1) for x in draws.values()], 1).double().numpy()


def _two_modes(x):
    return 0.3 * stats.norm.cdf(x, -5, 0.2) + 0.7 * stats.norm.cdf(x, 5, 1)


# Each with the map that makes exact draws uniform, where that is known.
TARGETS = {
    "gaussian": (gaussian, lambda x: stats.norm.cdf(x["x"] @ AXES / SDS)),
    "banana": (banana, lambda x: stats.norm.cdf(np.c_[x["x"], 2 * (x["y"] - x["x"] ** 2)])),
    "tails": (tails, lambda x: stats.t.cdf(x["x"], 3)),
    "separated": (separated, lambda x: _two_modes(x["x"])),
    "dosing": (dosing, None),
}


def least_ess(columns):
    """The least bulk effective size of ``(chains, draws, columns)``."""
    return min(float(arviz.ess(x)) for x in np.moveaxis(columns, 2, 0))


def run(target, name, seed=0):
    warmup, draws = (WARMUP * 3 // 4, DRAWS // 2) if target == "dosing" else (WARMUP, DRAWS)
    model, uniform = TARGETS[target]
    args, calls = (doses(),) * (target == "dosing"), [0]

    def counted(*args):
        calls[0] += 1
        return model(*args)

    def hook(kernel, params, stage, index):
        calls[1:] = calls[:1] if stage == "Warmup" else calls[1:]

    # NUTS gets the dense mass matrix that the others have, where its warm-up can learn one.
    kernel = partial(NUTS, full_mass=target != "dosing") if name == "NUTS" else KERNELS[name]
    mcmc = MCMC(kernel(counted), draws, warmup, disable_progbar=True, hook_fn=hook)
    model(*args)
    pyro.set_rng_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        mcmc.run(*args)
        seconds, found, said = time.process_time() - start, mcmc.get_samples(), mcmc.diagnostics()
    result = {"seconds": seconds, "ess": least_ess(flat(found)[None])}
    result["gradients"] = calls[0] - calls[1] if name == "NUTS" else said["gradients"]["chain 0"]
    result["values"] = said.get("evaluations without gradient", {}).get("chain 0", 0)
    result["violations"] = said.get("violations", {}).get("chain 0", "")
    result["first mode"] = float((flat(found)[:, 0] < 0).mean())
    if uniform is not None:
        result["distance"] = max(stats.kstest(x, "uniform").statistic for x in uniform(found).T)
    return result


def write_table():
    rows = []
    for name in KERNELS:
        runs = {x: remembered("samplers", f"{x} {name}", partial(run, x, name)) for x in TARGETS}
        rows.append([name])
        for target, x in runs.items():
            rates = x["ess"] / x["seconds"], 1000 * x["ess"] / (x["gradients"] + x["values"])
            stuck = target == "separated" and x["first mode"] in (0, 1)
            rows[-1].append("stuck" if stuck else "/".join(f"{rate:.3g}" for rate in rates))
        rows[-1].append(max(runs[x]["distance"] for x in ("gaussian", "banana", "tails")))
    write_section("samplers", table(["Sampler", *TARGETS, "Distance"], rows), "speed.md")


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_table()
