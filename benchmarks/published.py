"""Rerun the experiments of Xia et al., with their settings and with our defaults.

``python -m benchmarks.published`` resumes where it stopped, and writes ``docs/reproduction.md``.
The published loss solves one problem for every subject and time, so a step on the larger problems
takes up to a second. Unless ``--exact`` is given, all but the headline runs of the three smaller
problems draw one neighbourhood in each step, which estimates the same loss without bias.
"""

import argparse
import itertools
import math
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import pyro_localw2 as lw
from pyro_localw2 import baselines, problems

from .record import ROOT, remembered, table, write_section
from .recovery import diffusion_error, scores

PAGE = "reproduction.md"
FACTORS = (0.5, 1.0, 2.0)
EXAMPLES = {
    "Lotka-Volterra": problems.lotka_volterra,
    "Parabolic PDE": problems.parabolic_pde,
    "Jump-diffusion": problems.jump_diffusion,
    "Ocular": problems.ocular,
}
PDE, JUMPS = {"c1_sd": 0.1, "c2_sd": 0.2}, {"jump_mean": 0.3}
# The problem, its fixed settings, and the two that are swept with their middle values.
SWEEPS = [
    ("Parabolic PDE", {}, {"c1_sd": 0.15, "c2_sd": 0.1}),
    ("Parabolic PDE", PDE, {"initial_sd": 0.2, "radius": 0.1}),
    ("Parabolic PDE", PDE, {"coupling": 1.0, "modes": 12}),
    ("Jump-diffusion", {}, {"jump_mean": 0.35, "jump_sd": 0.15}),
    ("Jump-diffusion", JUMPS, {"volatility": 0.3, "jump_sd": 0.15}),
    ("Jump-diffusion", JUMPS, {"jump_sd": 0.15, "initial_sd": 0.1}),
]
# Width, layers, residual connections, initial SD, and the published error.
ARCHITECTURES = [
    (10, 1, False, 0.03, 7.79e-3),
    (10, 2, False, 0.03, 1.39e-3),
    (10, 3, False, 0.03, 1.10e-3),
    (10, 4, False, 0.03, 8.93e-4),
    (5, 3, False, 0.03, 8.85e-4),
    (15, 3, False, 0.03, 9.20e-4),
    (20, 3, False, 0.03, 0.156),
    (10, 2, True, 0.03, 8.25e-4),
    (10, 3, True, 0.03, 8.67e-4),
    (10, 4, True, 0.03, 8.71e-4),
    (10, 3, False, 0.0, 0.609),
    (10, 3, False, 0.01, 7.98e-4),
    (10, 3, False, 0.02, 8.42e-4),
]
OTHER_LOSSES = {
    "time-decoupled W2": (baselines.TimeDecoupledW2Loss, 1.24e-3),
    "MMD": (baselines.MMDLoss, 1.21e-3),
    "MSE": (baselines.MSELoss, 1.23e-3),
    "Mean²+Var": (baselines.MeanVarianceLoss, 1.19e-3),
}


def one_neighbourhood(model, radius):
    """The model on the neighbours of one random subject. A lone subject counts twice."""

    def sampled(data):
        near = (data.initial - data.initial[torch.randint(len(data), ())]).norm(dim=1) <= radius
        rows = near.nonzero()[:, 0]
        return model(data[rows.repeat(2) if len(rows) == 1 else rows])

    return sampled


def run(key, make, recipe, extra=None, batch_size=None, loss=None, **changes):
    """One fit on data seed 0. ``recipe`` is "defaults", "exact" or "sampled"."""

    def measure():
        torch.manual_seed(0)
        problem, options = make(), {}
        data, own = problem.generate(0)
        model = problem.model
        if recipe != "defaults":
            published = replace(problem.published, **changes)
            if recipe == "sampled" and not loss:
                model = one_neighbourhood(model, published.radius)
                published = replace(published, radius=math.inf)
            options = published.arguments(model) | {"batch_size": batch_size}
            options |= {"loss": loss()} if loss else {}
        start = time.process_time()
        fitted = lw.fit(model, data, seed=0, progress=False, **options).sample(20_000, seed=0)
        record = {"seconds": time.process_time() - start}
        if "volatility" in fitted:
            fitted["volatility"] = fitted["volatility"].abs()
        found = extra(problem, data, own, fitted) if extra else {}
        return (
            record
            | scores(problem, own, fitted)
            | {k: np.asarray(x).tolist() for k, x in found.items()}
        )

    return remembered("published", f"{key}-{recipe}", measure)


def draws(problem, data, own, fitted):
    return {f"draws of {name}": fitted[name][:4000] for name in own}


def save(figure, name, caption):
    (ROOT / "docs" / "images").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "images" / name, dpi=90)
    return f"\n\n![{caption}](images/{name})"


def examples(recipe):
    rows, panels = [], []
    for name, make in EXAMPLES.items():
        theirs = run(name, make, recipe if name == "Ocular" else "exact", draws)
        ours = run(name, make, "defaults", draws)
        errors = [record[key] for key in ("published", "error") for record in (theirs, ours)]
        rows.append(
            (name, *errors[:2], ours["point mass"], *errors[2:], ours["floor"], ours["seconds"])
        )
        panels += [(name, site, true, theirs, ours) for site, true in make().truth().items()]
    header = ["Published error: their settings", "defaults", "point mass"]
    header += ["Scaled error: their settings", "defaults", "floor", "CPU seconds, defaults"]
    figure = Figure(figsize=(12, 7), layout="constrained")
    for axes, (name, site, true, *records) in zip(figure.subplots(3, 4).flat, panels, strict=True):
        low, high = np.quantile(true, [0.001, 0.999])
        bins = np.linspace(low - 0.25 * (high - low), high + 0.25 * (high - low), 36)

        def bars(values, axes=axes, bins=bins, **style):
            axes.hist(values, bins, weights=np.full(len(values), 1 / len(values)), **style)

        bars(true, color="0.82", label="true")
        for record, label in zip(records, ("their settings", "defaults"), strict=True):
            bars(record[f"draws of {site}"], histtype="step", linewidth=1.6, label=label)
        axes.set(title=f"{name}: {site}", yticks=[])
        axes.locator_params(axis="x", nbins=4)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    picture = save(figure, "examples.png", "The true and fitted marginals of the four examples")
    write_section("examples", table(["", *header], rows) + picture, PAGE)


def sweep_cell(name, settings, recipe):
    settings = dict(settings)
    radius = settings.pop("radius", 0.1)
    key = f"{name}-{sorted(settings.items())}-{None if recipe == 'defaults' else radius}"
    return run(key, lambda: EXAMPLES[name](**settings), recipe, radius=radius)["error"]


def sweeps(recipe):
    figure = Figure(figsize=(16, 6.6), layout="constrained")
    rows, grid = [], figure.subplots(2, len(SWEEPS))
    for column, (name, fixed, swept) in zip(grid.T, SWEEPS, strict=True):
        levels = {k: [type(x)(x * factor) for factor in FACTORS] for k, x in swept.items()}
        cells = [
            fixed | dict(zip(levels, at, strict=True)) for at in itertools.product(*levels.values())
        ]
        (down, heights), (across, widths) = levels.items()
        rows.append([name, f"{down}, {across}"])
        for axes, how, label in zip(
            column, (recipe, "defaults"), ("their settings", "defaults"), strict=True
        ):
            errors = np.reshape([sweep_cell(name, cell, how) for cell in cells], (3, 3))
            rows[-1] += [float(np.median(errors)), float(errors.max())]
            axes.imshow(errors, norm=LogNorm(0.01, 3), cmap="YlOrRd", alpha=0.7)
            for (i, j), error in np.ndenumerate(errors):
                axes.text(j, i, f"{error:.2g}", ha="center", va="center")
            axes.set_xticks(range(3), [f"{x:g}" for x in widths])
            axes.set_yticks(range(3), [f"{x:g}" for x in heights])
            axes.set(xlabel=across, ylabel=down, title=f"{name}\n{label}")
    picture = save(figure, "sweeps.png", "The scaled error in each cell of the six sweeps")
    header = ["", "Swept", "Their settings: median", "worst", "Defaults: median", "worst"]
    write_section("sweeps", table(header, rows) + picture, PAGE)


def architectures(recipe):
    rows = []
    for width, layers, residual, sd, theirs in ARCHITECTURES:
        network = {
            "hidden": (width,) * layers,
            "residual": residual,
            "weight_sd": sd,
            "bias": (0.0, sd),
        }
        label = f"{layers} x {width} {'residual' if residual else 'ELU'}, initial SD {sd:g}"
        headline = (width, layers, residual, sd) == (10, 3, False, 0.03)
        record = run(
            "Ocular" if headline else label, problems.ocular, recipe, draws, network=network
        )
        rows.append((label, "local W2", theirs, record["published"], record["error"]))
    for label, (loss, theirs) in OTHER_LOSSES.items():
        record = run(
            label, problems.ocular, recipe, batch_size=None if recipe == "exact" else 64, loss=loss
        )
        rows.append(
            ("3 x 10 ELU, initial SD 0.03", label, theirs, record["published"], record["error"])
        )
    header = ["Network", "Loss", "Published error: in the paper", "here", "Scaled error here"]
    write_section("architectures", table(header, rows), PAGE)


def unknown_diffusion(recipe):
    rows = []
    for volatility, jump_sd in [(0.3, 0.15), (0.15, 0.075), (0.6, 0.3)]:
        make = lambda s=volatility, sd=jump_sd: problems.unknown_diffusion(s, sd)  # noqa: E731
        extra = lambda *given, s=volatility: diffusion_error(*given, s)  # noqa: E731
        both = [
            run(f"unknown-{volatility}-{jump_sd}", make, how, extra) for how in (recipe, "defaults")
        ]
        rows.append(
            (volatility, jump_sd, *(x[key] for key in ("diffusion", "error") for x in both))
        )
    header = ["Diffusion: their settings", "defaults", "Jump size: their settings", "defaults"]
    write_section("unknown-diffusion", table(["volatility", "jump_sd", *header], rows), PAGE)


PARTS = {part.__name__: part for part in (examples, sweeps, unknown_diffusion, architectures)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact", action="store_true", help="every neighbourhood: many hours")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in options.only:
        PARTS[name]("exact" if options.exact else "sampled")


if __name__ == "__main__":
    main()
