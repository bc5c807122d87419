"""Switch off each departure from the published method in turn: ``python -m benchmarks.ablation``.

Every fit is by transport alone, since the likelihood stage would hide what transport does.
"""

import argparse
import math
import statistics
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2 import problems
from pyro_localw2.infer.losses import matching
from pyro_localw2.settings import SETTINGS
from pyro_localw2.transport import residuals
from pyro_localw2.transport.assignment import assign
from pyro_localw2.transport.debiased import Debiased, debiased_w2

from . import populations, studies
from . import study_models as models
from .record import DATA, remembered, table, write_section


def plain_w2(points, blocks, weight):
    """The mean of ``W(data, a)`` and ``W(data, b)``, with the default's potentials."""
    with torch.enable_grad():
        leaf = points.detach().requires_grad_()
        data, *pair = leaf[:, :, torch.from_numpy(blocks)].flatten(1, 2)
        total = 0
        for simulated in pair:
            partner = assign(simulated.detach(), data.detach())[0][..., None].expand_as(data)
            total = total + (simulated - data.detach().gather(1, partner)).square().sum()
        total = total * weight / points.shape[1] / 2
        gradient = torch.autograd.grad(total, leaf)[0]
    return Debiased(total.item(), gradient, debiased_w2(points, blocks, weight).potential, math.inf)


def without_potentials(*given):
    found = debiased_w2(*given)
    return found._replace(potential=torch.zeros_like(found.potential))


def setting(name, value):
    return lambda: patch.dict(vars(SETTINGS), {name: value})


def views(keep=(0, 1, 2), **options):
    def chosen(self, simulation):
        paths = lw.Paths(**options)
        return [[lw.TimeSlices(), paths, lw.Projections(paths)][index] for index in keep]

    return lambda: patch.object(lw.LocalW2Loss, "_default_views", chosen)


def pooled(pilots, observed, mask, _):
    return residuals.Residuals(pilots, observed, mask, pooled=True)


def anywhere(context, subjects, size, blocks=matching.nearest_blocks):
    return blocks(None, subjects, size)


SWITCHES = {
    "nothing": nullcontext,
    "the second simulation": lambda: patch.object(
        lw.LocalW2Loss, "_divergence", staticmethod(plain_w2)
    ),
    "each subject's own residuals": lambda: patch.object(matching, "Residuals", pooled),
    "compression": lambda: patch.object(residuals, "LINEAR", 1e6),
    "the common grid": lambda: patch.object(residuals.Regrid, "plan", lambda *given: None),
    "time slices": views((1, 2)),
    "paths": views((0, 2)),
    "projections": views((0, 1)),
    "half whitening": views(whitening=0.0),
    "weights of times": setting("least_noise", 1e6),
    "clipping of paths": views(reach=math.inf),
    "neighbourhoods": lambda: patch.object(matching, "nearest_blocks", anywhere),
    "shortened tails": setting("knee", 1e3),
    "sharp units": setting("sharpness", 1.0),
    "whitened gradients": setting("balance_damping", 1e6),
}


def transport_fit(model, data, seed, **options):
    return lw.fit(model, data, seed=seed, progress=False, refine=False, **options)


def known(make, seed):
    """The scaled error against the subjects' own parameters."""
    problem = make()
    data, own = problem.generate(seed)
    draws = transport_fit(problem.model, data, seed).sample(20_000, seed=0)
    return lw.scaled_error(*(torch.stack([x[name] for name in own], 1) for x in (own, draws)))


def real(model, read, reference, seed):
    """The root mean square of the log ratios to the reference."""
    found = studies.estimates(transport_fit(model, read(), seed))
    names = [name for name in reference if name != "correlation"]
    return math.sqrt(statistics.fmean(math.log(abs(found[x] / reference[x])) ** 2 for x in names))


def class_share(seed):
    torch.manual_seed(seed)
    values = 3.0 * (torch.arange(200) < 50) + 0.3 * torch.randn(200)

    def model(values):
        with pyro.plate("subjects", len(values)):
            pyro.sample(
                "y", dist.Normal(3 * pyro.sample("class", dist.Bernoulli(0.5)), 0.3), obs=values
            )

    return abs(float(transport_fit(model, values, seed).sample(20_000)["class"].mean()) - 0.25)


def covariate_effect(seed):
    """The error of a conditional log median that has a kink."""
    torch.manual_seed(seed)
    x, times = 4 * torch.rand(200) - 2, torch.linspace(0.5, 3, 6)
    k = (0.5 * x.abs() - 1 + 0.15 * torch.randn(200)).exp()
    data = lw.Trajectories(times, torch.exp(-k[:, None] * times)[..., None], covariates={"x": x})

    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.7))
            lw.observe("y", dist.Delta(torch.exp(-k[..., None] * data.times)), data)

    fit = transport_fit(model, data, seed, guide=lw.AutoSNN(model, covariates=["x"]))
    places = torch.linspace(-1.5, 1.5, 5)
    found = [fit.sample(2000, covariates={"x": float(x)}, seed=0)["k"].median() for x in places]
    return float((torch.stack(found).log() - 0.5 * places.abs() + 1).square().mean().sqrt())


def mistyped():
    data = models.tumour_data()
    values = data.values.clone()
    values[0, 2] *= 1000
    return data.replace(values=values)


def other_unit():
    rows = pd.read_csv(DATA / "theophylline.csv")
    return lw.read_table(rows.assign(DV=rows["DV"].where(rows["ID"] != 4, 10 * rows["DV"])))


CASES = {
    "uniform": partial(known, partial(populations.decay, "uniform", 0.05)),
    "two modes": partial(known, partial(populations.decay, "two modes")),
    "banana": partial(known, partial(populations.curved, "banana")),
    "Lotka-Volterra": partial(known, problems.lotka_volterra),
    "tumours": partial(real, models.tumour, models.tumour_data, studies.TUMOUR),
    "phenobarbital": partial(
        real, models.phenobarbital, models.phenobarbital_data, studies.PHENOBARBITAL
    ),
    "Virkler": partial(real, models.virkler, models.virkler_data, studies.VIRKLER),
}
# These act in one kind of study only.
SPECIAL = {
    "sorted increments": (views(), "jump-diffusion", partial(known, problems.jump_diffusion)),
    "time slices": (SWITCHES["time slices"], "a covariate's effect", covariate_effect),
    "neighbourhoods": (SWITCHES["neighbourhoods"], "a covariate's effect", covariate_effect),
    "dual potentials": (
        lambda: patch.object(lw.LocalW2Loss, "_divergence", staticmethod(without_potentials)),
        "a class's share",
        class_share,
    ),
    "wild values": (
        setting("least_spike", math.inf),
        "tumours, one value times 1000",
        partial(real, models.tumour, mistyped, studies.TUMOUR),
    ),
    "odd subjects": (
        setting("odd_among", math.inf),
        "theophylline, one subject times 10",
        partial(real, models.theophylline, other_unit, studies.THEOPHYLLINE),
    ),
}


def error(name, switch, case, measure, seeds):
    def once(seed):
        with switch():
            return measure(seed)

    found = [remembered("ablation", f"{name} {case} {s}", partial(once, s)) for s in range(seeds)]
    return statistics.fmean(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    special = [
        [
            name,
            case,
            error("nothing", nullcontext, case, f, seeds),
            error(name, off, case, f, seeds),
        ]
        for name, (off, case, f) in SPECIAL.items()
    ]
    rows = [
        [name, *(error(name, off, *case, seeds) for case in CASES.items())]
        for name, off in SWITCHES.items()
    ]
    rows[1:] = [
        [name, *(round(x / y, 1) for x, y in zip(row, rows[0][1:], strict=True))]
        for name, *row in rows[1:]
    ]
    parts = (
        table(["Without", *CASES], rows),
        table(["Without", "Case", "Error with", "Error without"], special),
    )
    write_section("ablation", f"Means over {seeds} seeds.\n\n" + "\n\n".join(parts))


if __name__ == "__main__":
    main()
