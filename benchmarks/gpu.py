"""Time a CUDA device beside one core of the same machine: ``python -m benchmarks.gpu``."""

import argparse
import warnings

import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw
from pyro_localw2.problems.predator_prey import rates
from pyro_localw2.transport.published import local_w2

from .record import table, timed, write_section
from .speed import noisy_study
from .transport import RADIUS, lotka_volterra


def model(data):
    """That of `problems.lotka_volterra`, with its priors on the data's device."""
    zero = data.times.new_zeros(())
    noise = pyro.sample("noise", dist.LogNormal(zero - 2, zero + 1))
    with pyro.plate("subjects", len(data)):
        c = pyro.sample("c", dist.LogNormal(zero + 0.916, zero + 0.3))
        states = lw.solve_ode(rates, data.initial, data.times, args=(c,))
        lw.observe("animals", dist.Normal(states, noise[..., None, None]), data)


def transport():
    initial = 1 + torch.rand(200, 2, dtype=torch.float64)
    clouds = [lotka_volterra(initial, 80) for _ in range(2)]

    def prepare(device):
        observed, simulated = (x.detach().to(device) for x in clouds)
        simulated.requires_grad_()
        return lambda: torch.autograd.grad(
            local_w2(observed, simulated, initial, RADIUS), simulated
        )

    return prepare


def solves(subjects):
    initial, c = 1 + torch.rand(subjects, 2), 2 + 2 * torch.rand(subjects)

    def prepare(device):
        start, own = initial.to(device), c.detach().to(device).requires_grad_()
        times = torch.linspace(0.4, 8, 20, device=device)
        return lambda: torch.autograd.grad(
            lw.solve_ode(rates, start, times, args=(own,)).sum(), own
        )

    return prepare


def step(subjects):
    _, data = noisy_study(subjects, 20)

    def prepare(device):
        own, optimiser = data.to(device), pyro.optim.Adam({"lr": 0.02})
        svi = pyro.infer.SVI(model, lw.AutoSNN(model), optimiser, lw.LocalW2Loss())
        return lambda: svi.step(own)

    return prepare


def fit(subjects):
    _, data = noisy_study(subjects, 20)
    return lambda device: lambda: lw.fit(model, data.to(device), seed=0, progress=False)


# What is timed, how to make it, and its number of warm runs.
WORK = {
    "transport": ("16,000 transport problems, with the gradient", transport, 21),
    "solves": ("100,000 ODE solves, with the gradient", lambda: solves(100_000), 7),
    "step": ("A step of `SVI` on 100,000 subjects", lambda: step(100_000), 11),
    "small-step": ("A step of `SVI` on 200 subjects", lambda: step(200), 21),
    "fit": ("`fit` of 100,000 subjects, in its default minibatches", lambda: fit(100_000), 0),
}


def measure(prepare, device, repeats):
    pyro.clear_param_store()
    work = prepare(device)
    return timed(lambda: (work(), torch.cuda.synchronize()), repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORK, help="these only print the table")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(message="Skipped: torch finds no CUDA device.\n")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    rows = []
    for name in options.only or WORK:
        torch.manual_seed(0)
        label, make, repeats = WORK[name]
        prepare = make()
        cpu, gpu = (measure(prepare, device, repeats) for device in ("cpu", "cuda"))
        spread = f"{gpu['min']:.3g} to {gpu['max']:.3g}" if repeats else "one run"
        ratio = cpu["median"] / gpu["median"]
        rows.append([label, cpu["median"], gpu["median"], spread, ratio, gpu["first"]])
        print(*rows[-1], flush=True)
    header = ["", "One core (s)", "GPU (s)", "GPU's range", "Speed-up", "GPU's first call (s)"]
    hardware = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    note = f"`python -m benchmarks.gpu`: {hardware}."
    text = f"{note}\n\n{table(header, rows)}"
    if options.only:
        print(text)
    else:
        write_section("gpu", text, "speed.md")


if __name__ == "__main__":
    main()
