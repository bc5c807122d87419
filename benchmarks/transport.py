"""Time the published loss with its backward pass beside loops over three other solvers.

The work is Lotka-Volterra's 16,000 problems: 200 neighbourhoods of radius 0.4 at 80 times.

    python -m benchmarks.transport [--repeats 3] [--times 80]
"""

import argparse
import importlib.util
import os
import platform
import tempfile

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torchdiffeq import odeint

from pyro_localw2.transport.neighbourhoods import find_neighbourhoods
from pyro_localw2.transport.published import local_w2

from .record import table, timed, write_section

RADIUS = 0.4


def lotka_volterra(initial, times):
    """Trajectories after the initial time, for a fresh draw of the true population."""
    c = 2 + 2 * torch.rand(len(initial), dtype=torch.float64)

    def rhs(t, state):
        x, y = state
        return torch.stack([2 * x - c * x * y, c * x * y / 4 - 2 * y])

    grid = torch.linspace(0, 8, times + 1, dtype=torch.float64)
    return odeint(rhs, initial.T, grid)[1:].permute(2, 0, 1).contiguous()


def ours(observed, simulated, initial):
    loss = local_w2(observed, simulated, initial, RADIUS)
    return loss.item(), torch.autograd.grad(loss, simulated)[0].numpy()


def emd2_loop(observed, simulated, initial):
    """The published recipe, on tensors."""
    import ot

    subjects, times, _ = observed.shape
    groups = [torch.from_numpy(members) for members in find_neighbourhoods(initial, RADIUS)]
    uniform = [observed.new_full((len(members),), 1 / len(members)) for members in groups]
    total, gradient = 0.0, np.zeros(observed.shape)
    for t in range(times):
        # A backward pass for each time spares the peer a graph of 16,000 plans.
        x, y = observed[:, t], simulated[:, t].detach().requires_grad_()
        terms = [ot.emd2(w, w, ot.dist(x[m], y[m])) for m, w in zip(groups, uniform, strict=True)]
        loss = torch.stack(terms).sum() / (subjects * times)
        total += loss.item()
        gradient[:, t] = torch.autograd.grad(loss, y)[0].numpy()
    return total, gradient


def assignment_loop(solve, observed, simulated, initial):
    """A loop on arrays with the gradient written out, which is the fastest way to use a solver."""
    groups = list(find_neighbourhoods(initial, RADIUS))
    xs, ys = observed.numpy(), simulated.detach().numpy()
    total, gradient = 0.0, np.zeros(xs.shape)
    for t in range(xs.shape[1]):
        x, y, slope = xs[:, t].copy(), ys[:, t].copy(), gradient[:, t]
        for members in groups:
            here = x[members]
            partners = members[solve(cdist(here, y[members], "sqeuclidean"))]
            gap = y[partners] - here
            total += np.vdot(gap, gap) / len(members)
            slope[partners] += gap * (2 / len(members))
    count = xs.shape[0] * xs.shape[1]
    return total / count, gradient / count


def scipy_loop(*problem):
    from scipy.optimize import linear_sum_assignment

    return assignment_loop(lambda cost: linear_sum_assignment(cost)[1], *problem)


def lapx_loop(*problem):
    import lap

    return assignment_loop(lambda cost: lap.lapjv(cost, return_cost=False)[0], *problem)


CONTESTANTS = [
    ("`local_w2`", "numba", ours, 1),
    ("`local_w2`", "numba", ours, 2),
    ("`ot.emd2` loop on tensors", "ot", emd2_loop, 1),
    ("SciPy loop", "scipy", scipy_loop, 1),
    ("lapx loop", "lap", lapx_loop, 1),
]


def measure(method, problem, threads, repeats):
    torch.set_num_threads(threads)
    results = []
    return timed(lambda: results.append(method(*problem)), repeats), results[-1]


def compare(problem, repeats):
    rows, skipped, reference = [], [], None
    for name, module, method, threads in CONTESTANTS:
        if importlib.util.find_spec(module) is None:
            skipped.append(f"Skipped the {name}: `{module}` is not installed.")
            continue
        count = 3 * repeats if method is ours else repeats
        seconds, (value, gradient) = measure(method, problem, threads, count)
        reference = reference or (seconds["median"], value, gradient)
        difference = max(abs(value - reference[1]), np.abs(gradient - reference[2]).max())
        spread = f"{seconds['min']:.3g} to {seconds['max']:.3g}"
        ratio = seconds["median"] / reference[0]
        rows.append([name, threads, seconds["first"], seconds["median"], spread, ratio, difference])
    return rows, skipped


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3, help="warm runs of each peer")
    parser.add_argument("--times", type=int, default=80, help="others only print the table")
    options = parser.parse_args()
    torch.manual_seed(0)
    initial = 1 + torch.rand(200, 2, dtype=torch.float64)
    observed, simulated = (lotka_volterra(initial, options.times) for _ in range(2))
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PYRO_LOCALW2_CACHE"] = empty  # so that the first call compiles
        rows, skipped = compare((observed, simulated.requires_grad_(), initial), options.repeats)
    header = ["Method", "Threads", "First call (s)", "Warm median (s)", "Warm range (s)"]
    header += ["Time / ours on one thread", "Largest difference in value or gradient"]
    note = (
        f"`python -m benchmarks.transport`: {200 * options.times:,} problems in float64, value and "
        f"gradient, on {platform.machine()} with {os.cpu_count()} cores. Our first call compiles "
        "the kernels, which are then cached on disk."
    )
    text = "\n\n".join([note, table(header, rows), *skipped])
    if options.times == 80:
        write_section("transport", text, "speed.md")
    else:
        print(text)


if __name__ == "__main__":
    main()
