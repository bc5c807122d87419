"""Simulate Lotka-Volterra, fit it, and set the population beside the truth."""

from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from ..infer import fit
from ..transport import scaled_error
from .predator_prey import lotka_volterra


def main(picture: Path = Path("demo.png")) -> None:
    problem = lotka_volterra("two_modes", noise=0.05)
    data, actual = problem.generate(seed=0)
    print(f"Simulated {data}.\nThe first run on a machine also compiles the kernels.")
    result = fit(problem.model, data, seed=0)
    fitted = result.sample(20_000, seed=0)
    draws = {"true population": problem.truth()["c"], "these subjects": actual["c"]}
    draws["fitted"] = fitted["c"]
    table = {
        name: {"mean": c.mean(), "sd": c.std(), "share below 3": (c < 3).float().mean()}
        for name, c in draws.items()
    }
    print(f"\nPredation rate c\n{pd.DataFrame(table).T.map(float).round(3)}")
    print(f"\nNoise: {fitted['noise'][0]:.3f}, truly {problem.shared['noise']}")
    print(f"Scaled error against these subjects: {scaled_error(actual['c'], fitted['c']):.4f}")

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    assert data.values is not None
    left.plot(data.times, data.values[:40, :, 0].T, color="0.35", linewidth=0.5)
    left.set(xlabel="time", ylabel="prey", title="40 of the 200 trajectories")
    bins = torch.linspace(1.5, 4.5, 61).tolist()
    right.hist(draws["true population"], bins, density=True, color="0.8", label="true")
    right.hist(fitted["c"], bins, density=True, histtype="step", linewidth=2, label="fitted")
    right.set(xlabel="predation rate c", ylabel="density", title="The population behind them")
    right.legend(frameon=False, loc="upper left")
    figure.savefig(picture, dpi=110)
    print(f"Saved {picture}")


if __name__ == "__main__":
    main()
