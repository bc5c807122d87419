"""Rerun the experiments of Xia et al., with their settings and with our transport stage.

``python -m benchmarks.published`` resumes where it stopped, and writes ``docs/figures.md``.
The published loss solves one problem for every subject and time, so one fit takes 3 minutes on
Lotka-Volterra and 45 on the ocular model. Unless ``--exact`` is given, all fits but those to the
headline jump-diffusion draw one neighbourhood in each step, which estimates that loss without bias.
"""

import argparse
import itertools
import math
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import pyro_localw2 as lw
from pyro_localw2 import baselines, problems
from pyro_localw2.population import networks

from .record import ROOT, remembered, span, table, write_section
from .recovery import diffusion_error, middle, scores

FACTORS, SEEDS = (0.5, 1.0, 2.0), range(3)
EXAMPLES = {
    "Lotka-Volterra": problems.lotka_volterra,
    "Parabolic PDE": problems.parabolic_pde,
    "Jump-diffusion": problems.jump_diffusion,
    "Ocular": problems.ocular,
}
COSTLY = {"Lotka-Volterra", "Parabolic PDE", "Ocular"}
# Whether a weight's spread starts from a variance, and whether the weight decay is decoupled.
READINGS = {
    "SD, Adam": (False, False),
    "SD, AdamW": (False, True),
    "variance, Adam": (True, False),
    "variance, AdamW": (True, True),
}
# The paper's output biases in the other order, which is the truth.
AT_THE_TRUTH = problems.parabolic_pde().published.network | {"output_bias": ([0.5, 1.5], 0.1**0.5)}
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


def chosen(make):
    """The name of the reading in a problem's own published settings."""
    recipe = make().published
    own = recipe.network.get("variances", False), recipe.decoupled
    return next(name for name, reading in READINGS.items() if reading == own)


def one_neighbourhood(model, radius):
    """The model on the neighbours of one random subject. A lone subject counts twice."""

    def sampled(data):
        near = (data.initial - data.initial[torch.randint(len(data), ())]).norm(dim=1) <= radius
        rows = near.nonzero()[:, 0]
        return model(data[rows.repeat(2) if len(rows) == 1 else rows])

    return sampled


def run(label, make, seed, reading=None, exact=True, loss=None, without=(), **changes):
    """One fit, whose seed is also that of its data. Without a ``reading`` it is our transport.

    ``changes`` are to the recipe, and ``without`` names its arguments that are left to `fit`.
    """

    def measure():
        torch.manual_seed(seed)
        problem, options = make(), {}
        data, own = problem.generate(seed)
        model = problem.model
        if reading:
            variances, decoupled = READINGS[reading]
            network = changes.get("network", problem.published.network) | {"variances": variances}
            recipe = replace(problem.published, **changes | {"network": network})
            recipe = replace(recipe, decoupled=decoupled)
            if not (exact or loss):
                model = one_neighbourhood(model, recipe.radius)
                recipe = replace(recipe, radius=math.inf)
            options = {k: x for k, x in recipe.arguments(model).items() if k not in without}
            if loss:
                options |= {"loss": loss(), "batch_size": None if exact else 64}
        fit = lw.fit(model, data, seed=seed, progress=False, refine=False, **options)
        fitted = fit.sample(20_000, seed=0)
        if "volatility" in fitted:
            fitted["volatility"] = fitted["volatility"].abs()
        record, truth = scores(problem, own, fitted), problem.truth()
        if problem.source:
            found = diffusion_error(problem, data, own, fitted, *make.args[:1])
            record["diffusion"] = float(found["diffusion"])
        record["spread"] = {name: float(fitted[name].std() / truth[name].std()) for name in own}
        record["centre"] = {name: float(fitted[name].mean() / truth[name].mean()) for name in own}
        return record | {"draws": {name: fitted[name][:4000].tolist() for name in own}}

    how = f"{reading}-{'exact' if exact else 'sampled'}" if reading else "ours"
    return remembered("published", f"{label}-{how}-{seed}", measure)


def save(figure, name, caption):
    (ROOT / "docs" / "images").mkdir(exist_ok=True)
    figure.savefig(ROOT / "docs" / "images" / name, dpi=90)
    return f"\n\n![{caption}](images/{name})"


def headline(name, reading, exact):
    """An example's fits, one for each seed."""
    if reading and not EXAMPLES[name]().published.weight_decay:
        reading = reading.replace("AdamW", "Adam")
    return [run(name, EXAMPLES[name], s, reading, exact or name not in COSTLY) for s in SEEDS]


def readings(exact):
    rows = []
    for name in ("Lotka-Volterra", "Jump-diffusion", "Ocular"):  # the PDE has no weight decay
        columns = [headline(name, reading, exact) for reading in READINGS]
        rows.append([name, "Published error"])
        rows[-1] += [span([x["published"] for x in records]) for records in columns]
        for site in columns[0][0]["spread"] if name != "Ocular" else ():
            rows.append(["", f"SD of `{site}`, fitted over true"])
            rows[-1] += [span([x["spread"][site] for x in records]) for records in columns]
    write_section("readings", table(["", "", *READINGS], rows))


def examples(exact):
    rows, panels = [], []
    for name, make in EXAMPLES.items():
        theirs = headline(name, chosen(make), exact)
        ours = headline(name, None, exact)
        errors = [middle(x, key) for key in ("published", "error") for x in (theirs, ours)]
        mass, floor = middle(ours, "point mass"), middle(ours, "floor")
        rows.append((name, *errors[:2], mass, *errors[2:], floor))
        panels += [(name, site, true, theirs[0], ours[0]) for site, true in make().truth().items()]
    header = ["Published error: their settings", "ours", "point mass"]
    header += ["Scaled error: their settings", "ours", "floor"]
    figure = Figure(figsize=(12, 7), layout="constrained")
    for axes, (name, site, true, *records) in zip(figure.subplots(3, 4).flat, panels, strict=True):
        low, high = np.quantile(true, [0.001, 0.999])
        bins = np.linspace(low - 0.25 * (high - low), high + 0.25 * (high - low), 36)

        def bars(values, axes=axes, bins=bins, **style):
            axes.hist(values, bins, weights=np.full(len(values), 1 / len(values)), **style)

        bars(true, color="0.82", label="true")
        for record, label in zip(records, ("their settings", "ours"), strict=True):
            bars(record["draws"][site], histtype="step", linewidth=1.6, label=label)
        axes.set(title=f"{name}: {site}", yticks=[])
        axes.locator_params(axis="x", nbins=4)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    picture = save(figure, "examples.png", "The true and fitted marginals of the four examples")
    write_section("examples", table(["", *header], rows) + picture)


def sweep_cell(name, settings, reading, exact):
    settings = dict(settings)
    radius = settings.pop("radius", 0.1)
    key = f"{name}-{sorted(settings.items())}-{reading and radius}"
    changes = {"radius": radius} | ({"network": AT_THE_TRUTH} if name == "Parabolic PDE" else {})
    return run(key, partial(EXAMPLES[name], **settings), 0, reading, exact, **changes)["error"]


def sweeps(exact):
    figure = Figure(figsize=(16, 6.6), layout="constrained")
    rows, grid = [], figure.subplots(2, len(SWEEPS))
    for column, (name, fixed, swept) in zip(grid.T, SWEEPS, strict=True):
        levels = {k: [type(x)(x * factor) for factor in FACTORS] for k, x in swept.items()}
        cells = [
            fixed | dict(zip(levels, at, strict=True)) for at in itertools.product(*levels.values())
        ]
        (down, heights), (across, widths) = levels.items()
        rows.append([name, f"{down}, {across}"])
        for axes, reading in zip(column, (chosen(EXAMPLES[name]), None), strict=True):
            label = "their settings" if reading else "ours"
            errors = np.reshape([sweep_cell(name, x, reading, exact) for x in cells], (3, 3))
            rows[-1] += [float(np.median(errors)), float(errors.max())]
            axes.imshow(errors, norm=LogNorm(0.01, 3), cmap="YlOrRd", alpha=0.7)
            for (i, j), error in np.ndenumerate(errors):
                axes.text(j, i, f"{error:.2g}", ha="center", va="center")
            axes.set_xticks(range(3), [f"{x:g}" for x in widths])
            axes.set_yticks(range(3), [f"{x:g}" for x in heights])
            axes.set(xlabel=across, ylabel=down, title=f"{name}\n{label}")
    picture = save(figure, "sweeps.png", "The scaled error in each cell of the six sweeps")
    header = ["", "Swept", "Their settings: median", "worst", "Ours: median", "worst"]
    write_section("sweeps", table(header, rows) + picture)


def over_the_point_mass(theirs, record):
    """The paper has no point mass, but its MSE fit is nearly one."""
    ratios = theirs / OTHER_LOSSES["MSE"][1], record["published"] / record["point mass"]
    return [float(f"{x:.2g}") for x in ratios]


def drawn_weights(inputs, mean, sd, bias):
    """A layer as the paper has it, with no floor under the variance of its output."""
    weights = mean + sd * torch.randn(len(inputs), *sd.shape)
    return (inputs[:, None] @ weights)[:, 0] + bias


def scale(exact):
    """The ocular model at the perturbation whose point mass scores as the paper's MSE fit does."""
    make, zero = partial(problems.ocular, 0.032), {"hidden": (10,) * 3, "weight_sd": 0.0}
    one = partial(run, make=make, seed=0, reading=chosen(make), exact=exact)
    runs = {"Local W2": (1.10e-3, one("0.032"))}
    runs["MSE"] = OTHER_LOSSES["MSE"][1], one("0.032 MSE", loss=baselines.MSELoss)
    zero["bias"] = 0.0, 0.0
    runs["Initial SD 0"] = 0.609, one("0.032 zero", network=zero)
    with mock.patch.object(networks, "uncertain_linear", drawn_weights):
        runs["The same, with no floor"] = 0.609, one("0.032 zero, drawn", network=zero)
    rows = [(label, theirs, x["published"]) for label, (theirs, x) in runs.items()]
    rows.append(("A point mass", "", runs["MSE"][1]["point mass"]))
    write_section("ocular", table(["", "In the paper", "Here"], rows))


def moments_table(section, cases):
    """From each label's records: their error, and each site's mean and SD over the true ones."""
    rows, sites = [], list(next(iter(cases.values()))[0]["spread"])
    for label, records in cases.items():
        rows.append([label, span([x["error"] for x in records])])
        for site in sites:
            centre, spread = ([x[key][site] for x in records] for key in ("centre", "spread"))
            rows[-1] += [f"{np.median(centre):.2f}", span(spread)]
    header = [text for site in sites for text in (f"`{site}`: mean", "SD")]
    write_section(section, table(["", "Scaled error", *header], rows))


def starts(exact):
    name, make = "Parabolic PDE", problems.parabolic_pde
    near = [run(f"{name} near", make, s, chosen(make), exact, network=AT_THE_TRUTH) for s in SEEDS]
    cases = {"As printed": headline(name, chosen(make), exact), "At the truth": near}
    moments_table("starts", cases)


def jumps(_):
    """What the paper leaves out, one thing at a time; and then its parts, each beside ours."""
    make, reading = problems.jump_diffusion, chosen(problems.jump_diffusion)
    cases = {"Rate 1, five seeds": [run("Jump-diffusion", make, s, reading) for s in range(5)]}
    for rate in (0.3, 3.0):
        own = partial(make, rate=rate)
        cases[f"Rate {rate:g}"] = [run(f"Jump rate {rate}", own, s, reading) for s in SEEDS]
    changes = {
        "Their loss, our network": {"without": ("guide", "optim")},
        "Our loss, their network": {"without": ("loss",)},
    }
    for label, change in changes.items():
        cases[label] = [run(f"Jump {label}", make, s, reading, **change) for s in SEEDS]
    moments_table("published-jumps", cases)


def architectures(exact):
    rows, reading = [], chosen(problems.ocular)
    for width, layers, residual, sd, theirs in ARCHITECTURES:
        network = {
            "hidden": (width,) * layers,
            "residual": residual,
            "weight_sd": sd,
            "bias": (0.0, sd),
        }
        label = f"{layers} x {width} {'residual' if residual else 'ELU'}"
        label += f", initial SD {sd:g}" * (sd != 0.03)
        usual = (width, layers, residual, sd) == (10, 3, False, 0.03)
        key = "Ocular" if usual else label
        record = run(key, problems.ocular, 0, reading, exact, network=network)
        rows.append((label, *over_the_point_mass(theirs, record)))
    for label, (loss, theirs) in OTHER_LOSSES.items():
        record = run(label, problems.ocular, 0, reading, exact, loss)
        rows.append((f"3 x 10 ELU, with {label}", *over_the_point_mass(theirs, record)))
    header = ["Network", "In the paper", "Here"]
    write_section("architectures", table(header, rows))


def unknown_diffusion(_):
    rows = []
    for settings in [(0.15, 0.075), (0.3, 0.15), (0.6, 0.3)]:
        make = partial(problems.unknown_diffusion, *settings)
        both = [run(f"unknown-{settings}", make, 0, reading) for reading in (chosen(make), None)]
        rows.append((*settings, *(x[key] for key in ("diffusion", "error") for x in both)))
    header = ["Diffusion: their settings", "ours", "Jump size: their settings", "ours"]
    write_section("unknown-diffusion", table(["volatility", "jump_sd", *header], rows))


PARTS = readings, examples, starts, jumps, scale, unknown_diffusion, architectures, sweeps
PARTS = {x.__name__: x for x in PARTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact", action="store_true", help="every neighbourhood: many hours")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in options.only:
        PARTS[name](options.exact)


if __name__ == "__main__":
    main()
