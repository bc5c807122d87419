"""The claims of Xia et al., each on its own: ``python -m benchmarks.claims [part ...]``.

The parts are locality, bound and width. A run resumes where it stopped.
"""

import math
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2.population.networks import Network, PublishedNetwork

from .record import remembered, run_parts, span, table, write_section

SEEDS, STEPS = range(5), 250
TIMES = torch.linspace(0, 2, 5)


def decay(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(-0.7, 0.5))
        level = data.initial * torch.exp(-k[..., None] * data.times)
        return lw.observe("level", dist.Delta(level), data)


def oscillator(data):
    """Released from rest. Starts on both sides of 0 hide the sign of ``cos(k t)`` from a crowd."""
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(-0.7, 0.5))
        place = data.initial * torch.cos(k[..., None] * data.times)
        return lw.observe("place", dist.Delta(place), data)


def problem(model, low, high):
    """200 subjects with ``k ~ U(0.6, 1.4)``, whose initial states are uniform on this range."""

    def design(n):
        return lw.Trajectories(TIMES, initial=low + (high - low) * torch.rand(n, 1))

    return lw.problems.Problem(model, 200, lambda n: {"k": 0.6 + 0.8 * torch.rand(n)}, design)


# Each with the range of its initial states, of which a radius is a share.
PROBLEMS = {
    "Decay from 1.98 to 2.02": (problem(decay, 1.98, 2.02), 0.04),
    "Decay from 0.2 to 5": (problem(decay, 0.2, 5.0), 4.8),
    "Oscillator from -2 to 2": (problem(oscillator, -2.0, 2.0), 4.0),
}
SHARES = 0.005, 0.02, 0.08, 0.3, math.inf


def fitted(name, share, seed):
    """The default network and optimiser, with the published loss or else the default one."""
    own_problem, width = PROBLEMS[name]
    data, own = own_problem.generate(seed)
    loss = lw.LocalW2Loss() if share is None else lw.LocalW2Loss.published(share * width)
    fit = lw.fit(own_problem.model, data, loss=loss, steps=STEPS, seed=seed, progress=False)
    drawn = fit.sample(20_000, seed=0)["k"]
    return {"error": lw.scaled_error(own["k"], drawn), "sd": float(drawn.std() / own["k"].std())}


def locality():
    rows = []
    for share in (*SHARES, None):
        rows.append(["The default loss" if share is None else f"{share:g}".replace("inf", "∞")])
        for name in PROBLEMS:
            runs = [
                remembered("claims", f"{name} {share} {s}", partial(fitted, name, share, s))
                for s in SEEDS
            ]
            rows[-1] += [span([x["error"] for x in runs]), f"{median(x['sd'] for x in runs):.2f}"]
    header = [text for name in PROBLEMS for text in (name, "SD")]
    write_section("locality", table(["Radius", *header], rows))


def at_the_truth(subjects, radius, repeats=6):
    """On Lotka-Volterra at 8 times: the loss, and the factor on the true SD that makes it least."""
    whole, times = lw.problems.lotka_volterra(), torch.linspace(0, 8, 9)
    coarse = replace(whole, design=lambda n: whole.design(n).replace(times=times))
    factors, losses, sizes = torch.linspace(0.4, 1.2, 5), [], []
    for seed in range(repeats):
        data, fresh = coarse.generate(seed, subjects)[0], coarse.truth(subjects, 100 + seed)["c"]
        design = data.replace(values=None)
        paths = [pyro.condition(coarse.model, {"c": 3 + x * (fresh - 3)})(design) for x in factors]
        losses.append(
            lw.local_w2(data.values, torch.stack(paths), data.initial, radius, times=times)
        )
        sizes.append((torch.cdist(data.initial, data.initial) <= radius).sum(1).double())
    loss, size = torch.stack(losses).mean(0), torch.cat(sizes)
    _, slope, bend = torch.linalg.lstsq(factors[:, None] ** torch.arange(3), loss).solution
    return {
        "neighbours": float(size.mean()),
        "loss": float(loss[3]),
        "h": float((2 * size**-0.5 * (size.log1p() + 1)).mean()),
        "least": float(-slope / (2 * bend)),
    }


def bound():
    cases = [(200, x) for x in (0.05, 0.1, 0.2, 0.4, math.inf)] + [(50, 0.2), (800, 0.2)]
    rows = []
    for case in cases:
        x = remembered("claims", f"bound {case}", partial(at_the_truth, *case))
        shown = x["neighbours"], x["loss"], x["h"], x["loss"] / x["h"], f"{x['least']:.2f}"
        rows.append([case[0], f"{case[1]:g}".replace("inf", "∞"), *shown])
    header = ["Subjects", "Radius", "Neighbours", "Loss at the truth", "h", "Loss / h"]
    write_section("bound", table([*header, "SD of least loss"], rows))


def mixture(count):
    """Three Gaussians, with a mean near 0 and an SD near 1."""
    which = torch.tensor([0.3, 0.45, 0.25]).multinomial(count, True)
    mean, sd = torch.tensor([[-1.3, 0.1, 1.4], [0.2, 0.15, 0.25]])[:, which]
    return mean + sd * torch.randn(count)


NETWORKS = {
    "Published, 1 ELU layer": lambda width: _published([width]),
    "Published, 3 ELU layers": lambda width: _published([width] * 3),
    "The same, with weights that start large": lambda width: PublishedNetwork(
        1, 0, [width] * 3, "elu", False, width**-0.5, [0.0, 1.0], [0.0, 0.01]
    ),
    "The default": lambda width: Network(1, 0, [width]),
}


def _published(hidden):
    return PublishedNetwork(1, 0, hidden, "elu", False, 0.01, [0.0, 0.01], [0.0, 0.01], True)


def approximated(name, width, seed, steps=800, count=400):
    """Trained straight on W2 to the mixture's quantiles, so that no dynamics are in the way."""
    torch.manual_seed(seed)
    network, quantiles = NETWORKS[name](width), mixture(count * 250).sort().values[125::250]
    optim = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optim, steps)
    for _ in range(steps):
        optim.zero_grad()
        drawn = network.rsample(torch.zeros(count, 0))[0][:, 0]
        (drawn.sort().values - quantiles).square().mean().backward()
        optim.step()
        schedule.step()
    drawn = network.rsample(torch.zeros(20_000, 0))[0][:, 0].detach()
    return {"error": lw.scaled_error(mixture(20_000), drawn), "modes": lw.count_modes(drawn)}


def width():
    widths, rows = (2, 8, 32), []
    for name in NETWORKS:
        rows.append([name])
        for size in widths:
            runs = [
                remembered("claims", f"{name} {size} {s}", partial(approximated, name, size, s))
                for s in range(3)
            ]
            modes = fmean(x["modes"] for x in runs)
            rows[-1].append(f"{median(x['error'] for x in runs):.2g}; {modes:.2g}")
    torch.manual_seed(0)
    drawn = mixture(20_000)
    plain = lw.scaled_error(drawn, drawn.mean() + drawn.std() * torch.randn(20_000))
    text = table(["Network", *(f"Width {x}" for x in widths)], rows)
    write_section("width", f"{text}\n\nOne Gaussian scores {plain:.2g}.")


if __name__ == "__main__":
    run_parts(locality, bound, width)
