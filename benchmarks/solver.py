"""`solve_ode` with its backward pass on Lotka-Volterra, beside torchdiffeq and diffrax.

Run as ``python -m benchmarks.solver``. Every solver gets one thread and a process of its own, so
that its first call pays for its imports and compilation.
"""

import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
from functools import cache

import numpy as np
from scipy.integrate import solve_ivp

from .record import table, timed, write_section

SUBJECTS, TIMES, TARGET = 200, np.linspace(0, 8, 81), 1e-4
RANDOM = np.random.default_rng(0)
RATE, INITIAL = RANDOM.uniform(2, 4, SUBJECTS), RANDOM.uniform(1, 2, (SUBJECTS, 2))
TOLERANCES = [10 ** (-exponent / 4) for exponent in range(20, 41)]


def rates(x, y, c):
    return [2 * x - c * x * y, c * x * y / 4 - 2 * y]


def in_torch(solve):
    import torch

    torch.set_num_threads(1)
    rate, initial, times = (
        torch.tensor(RATE, requires_grad=True),
        *map(torch.tensor, (INITIAL, TIMES)),
    )

    def work():
        states = solve(initial, times, rate)
        return states.detach().numpy(), torch.autograd.grad(states.square().sum(), rate)[0].numpy()

    return work


def ours(tolerance):
    from pyro_localw2.dynamics import solve_ode

    return in_torch(lambda y0, t, c: solve_ode(lambda t, y, c: rates(*y, c), y0, t, args=(c,)))


def torchdiffeq(tolerance):
    import torch
    from torchdiffeq import odeint

    options = {"rtol": tolerance, "atol": tolerance / 100} if tolerance else {}

    def solve(y0, times, c):
        path = odeint(lambda t, y: torch.stack(rates(*y.T, c), 1), y0, times, **options)
        return path.transpose(0, 1)

    return in_torch(solve)


@cache
def jitted(forward):
    """The tolerance is an argument, so that tuning it compiles once."""
    import diffrax as dx
    import jax

    jax.config.update("jax_enable_x64", True)
    term = dx.ODETerm(lambda t, y, c: jax.numpy.stack(rates(*y, c)))

    def loss(c, y0, tolerance):
        options = {
            "saveat": dx.SaveAt(ts=TIMES),
            "stepsize_controller": dx.PIDController(rtol=tolerance, atol=tolerance / 100),
            "adjoint": dx.ForwardMode() if forward else dx.RecursiveCheckpointAdjoint(),
        }
        states = dx.diffeqsolve(term, dx.Tsit5(), 0.0, TIMES[-1], None, y0, c, **options).ys
        return (states**2).sum(), states

    both = (jax.jacfwd if forward else jax.grad)(loss, has_aux=True)
    return jax.jit(jax.vmap(both, (0, 0, None)))


def diffrax(tolerance, forward=False):
    both = jitted(forward)
    return lambda: [np.asarray(x) for x in reversed(both(RATE, INITIAL, tolerance))]


# The label, then the package it needs, the solver, and whether its tolerance is tuned to TARGET.
ENTRIES = {
    "solve_ode, nothing cached": ("pyro_localw2", ours, False),
    "solve_ode": ("pyro_localw2", ours, False),
    "torchdiffeq, default": ("torchdiffeq", torchdiffeq, False),
    "torchdiffeq, equal error": ("torchdiffeq", torchdiffeq, True),
    "diffrax, equal error": ("diffrax", diffrax, True),
    "diffrax, forward mode, equal error": ("diffrax", lambda tol: diffrax(tol, True), True),
}


def truth():
    """States and gradients from SciPy, on the system and its hand-written sensitivities."""

    def extended(t, z):
        x, y, dx, dy = z.reshape(4, SUBJECTS)
        meeting = x * y + RATE * (dx * y + x * dy)
        return np.concatenate([*rates(x, y, RATE), 2 * dx - meeting, meeting / 4 - 2 * dy])

    start = np.concatenate([INITIAL.T.ravel(), np.zeros(2 * SUBJECTS)])
    z = solve_ivp(extended, (0, TIMES[-1]), start, "DOP853", TIMES, rtol=1e-13, atol=1e-13).y
    states, tangents = z.reshape(2, 2, SUBJECTS, -1).transpose(0, 2, 3, 1)
    return states, 2 * (states * tangents).sum((1, 2))


def tune(label):
    """The loosest tolerance that meets TARGET, which is the peer's fastest."""
    states, solver = truth()[0], ENTRIES[label][1]
    return next(tol for tol in TOLERANCES if abs(solver(tol)()[0] - states).max() <= TARGET)


def measure(label, tolerance):
    work = ENTRIES[label][1](tolerance)
    seconds = timed(work, repeats=200 if label.startswith("solve_ode") else 7)
    (states, gradients), (true_states, true_gradients) = work(), truth()
    return seconds | {
        "error": abs(states - true_states).max(),
        "gradient": abs(gradients - true_gradients).max() / abs(true_gradients).max(),
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def in_process(folder, *request):
    settings = {"OMP_NUM_THREADS": "1", "PYRO_LOCALW2_CACHE": folder}
    settings["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    command = [sys.executable, "-m", __spec__.name, json.dumps(request)]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main():
    if hasattr(os, "sched_setaffinity"):  # XLA has no reliable setting for its thread count
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results, missing = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        for label, (package, _, tuned) in ENTRIES.items():
            if importlib.util.find_spec(package) is None:
                missing.add(package)
                continue
            tolerance = in_process(folder, "tune", label) if tuned else None
            results[label] = in_process(folder, "measure", label, tolerance)
    header = ["solver", "error", "gradient error", "first call, s", "warm, ms", "least", "most"]
    rows = [
        [label, r["error"], r["gradient"], r["first"]]
        + [1e3 * r[key] for key in ("median", "min", "max")]
        + [r["median"] / results["solve_ode"]["median"], r["memory"]]
        for label, r in results.items()
    ]
    text = (
        f"Values and gradients for {SUBJECTS} Lotka-Volterra subjects at {len(TIMES)} times, in "
        "float64 on one core (`python -m benchmarks.solver`). The error is the largest of any "
        "state, and the gradient error is relative to the largest gradient. At equal error, a peer "
        f"has its loosest tolerance that meets {TARGET:g}. diffrax runs Tsit5 under jit and vmap."
    )
    text += "".join(f" {name} is not installed, and was skipped." for name in sorted(missing))
    write_section(
        "solver", f"{text}\n\n{table([*header, 'time / ours', 'peak MB'], rows)}", "speed.md"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        task, *arguments = json.loads(sys.argv[1])
        print(json.dumps({"tune": tune, "measure": measure}[task](*arguments)))
    else:
        main()
