"""Distribution regression: ``python -m benchmarks.regression wells``, ``outcomes`` or both.

Seconds are of the processor, on one thread. ``wells 384`` fits every well, and not only 32.
"""

import math
import sys
import time
from functools import cache, partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw

from .record import RESULTS, remembered, table, write_section
from .study_models import positive

WELLS = 384
DESIGN = lw.Trajectories(torch.linspace(1, 12, 12), subjects=100, channels="size")
ROWS = [("rate", "median"), ("capacity", "median"), ("noise", "value")]
ROWS += [("rate", "sd_log"), ("capacity", "sd_log")]


def logistic(t, size, rate, capacity):
    return rate * size * (1 - size / capacity)


def cells(data):
    noise = positive("noise", 0.1, 0.5)
    with pyro.plate("cells", len(data)):
        args = positive("rate", 0.6, 0.5), positive("capacity", 10.0, 0.5)
        size = lw.solve_ode(logistic, torch.ones(1), data.times, args=args, t0=0.0)
        return lw.observe("size", dist.LogNormal(size.log(), noise[..., None, None]), data)


@cache
def screen():
    """Wells whose populations are drawn in another way than the training's are."""
    pyro.set_rng_seed(2)
    centres = torch.tensor([0.6, 10.0, 0.1]) * (0.3 * torch.randn(WELLS, 3)).exp()
    sds, wells = 0.1 + 0.25 * torch.rand(WELLS, 2), []
    for centre, sd in zip(centres, sds, strict=True):
        rate, capacity = (centre[:2] * (sd * torch.randn(100, 2)).exp()).T
        given = {"rate": rate, "capacity": capacity, "noise": centre[2]}
        wells.append(DESIGN.replace(values=pyro.condition(cells, given)(DESIGN)))
    return wells, torch.cat([centres, sds], 1).numpy()


def picked(estimates):
    return estimates.loc[ROWS, ["estimate", "low", "high"]].to_numpy().tolist()


def fitted(index):
    if not index:
        lw.fit(cells, screen()[0][0], seed=0, progress=False)  # compiles
    start = time.process_time()
    estimates = lw.fit(cells, screen()[0][index], seed=0, progress=False).estimates()
    return {"seconds": time.process_time() - start, "rows": picked(estimates)}


def estimated():
    wells, start = screen()[0], time.process_time()
    estimator = lw.regression.train_estimator(cells, DESIGN, seed=0, progress=False)
    training, start = time.process_time() - start, time.process_time()
    found = estimator(wells, unlike="warn")
    seconds = time.process_time() - start
    estimator.save(RESULTS / "wells.net")
    return {
        "training": training,
        "seconds": seconds,
        "rows": [picked(found.loc[i]) for i in range(WELLS)],
    }


def write_wells(count):
    ours, truth = remembered("regression", "estimator", estimated), screen()[1]
    fits = [remembered("regression", f"fit {i}", partial(fitted, i)) for i in range(count)]
    mine, theirs = np.array(ours["rows"]), np.array([x["rows"] for x in fits])

    def error(rows):
        return np.sqrt(np.nanmean(np.log(rows[..., 0] / truth[: len(rows)]) ** 2, 0))

    covered = ((mine[..., 1] < truth) & (truth < mine[..., 2])).mean(0)
    columns = error(mine[:count]), error(theirs), error(mine[:count]) / error(theirs), covered
    rows = [[" ".join(row), *map(float, x)] for row, *x in zip(ROWS, *columns, strict=True)]
    header = [
        "Estimate",
        "Error of the estimator",
        "Of `fit`",
        "Ratio",
        "Coverage of 90% intervals",
    ]
    each = float(np.mean([x["seconds"] for x in fits]))
    text = (
        f"Training took {ours['training']:.0f} s. All {WELLS} wells took {ours['seconds']:.2f} "
        f"s, and a fit {each:.2f} s for each: {WELLS * each / ours['seconds']:,.0f} times faster. "
        f"{int(np.isnan(mine[:, 0, 0]).sum())} wells were refused.\nErrors are root mean squares "
        f"of the logarithm, over the {count} wells that were also fitted. Coverage is over all."
    )
    write_section("wells", f"{text}\n\n{table(header, rows)}")


def cohorts(count, size):
    """Decays whose rates are log-normal. The outcome is the share that is faster than 1."""
    centre, sd = 0.4 * torch.randn(count), 0.1 + 0.9 * torch.rand(count)
    rates = (centre[:, None] + sd[:, None] * torch.randn(count, size)).exp()
    times = torch.tensor([0.25, 0.5, 1.0, 2.0])
    values = torch.exp(-rates[..., None] * times) + 0.05 * torch.randn(count, size, 4)
    return (
        [lw.Trajectories(times, x[..., None]) for x in values],
        values,
        torch.special.ndtr(centre / sd),
    )


def ridge(known, outcomes, new):
    """Ridge regression, with the penalty that has the least leave-one-out error."""
    centre, scale = known.mean(0), known.std(0).mean()
    known, new, mean = (
        ((known - centre) / scale).double(),
        ((new - centre) / scale).double(),
        outcomes.mean(),
    )
    gram, best, y = known @ known.T, (math.inf, None), (outcomes - mean).double()
    for penalty in torch.logspace(-4, 4, 17):
        inverse = torch.linalg.inv(gram + penalty * torch.eye(len(gram)))
        error = float((inverse @ y / inverse.diag()).square().mean())
        best = min(best, (error, new @ known.T @ inverse @ y + mean), key=lambda x: x[0])
    return best


def outcome_errors(count, size):
    torch.manual_seed(count + size)
    (known, values, outcomes), (new, new_values, true) = cohorts(count, size), cohorts(300, size)
    found = {}
    for pooling in ("mean", "attention"):
        predictor = lw.regression.train_predictor(known, outcomes, pooling=pooling, seed=0)
        answer = predictor(new, unlike="warn")
        found[pooling] = answer.estimate.to_numpy()
    low, high = (answer[x].to_numpy() for x in ("low", "high"))
    waves, shifts = torch.randn(4, 256), 2 * math.pi * torch.rand(256)
    embedded = [
        [torch.cos(x @ waves / width + shifts).mean(1) for x in (values, new_values)]
        for width in (0.1, 0.3, 1.0)
    ]
    found["kernel"] = min((ridge(a, outcomes, b) for a, b in embedded), key=lambda x: x[0])[1]
    found["means"] = ridge(values.mean(1), outcomes, new_values.mean(1))[1]
    true = true.numpy()
    errors = [float(np.sqrt(np.nanmean((np.asarray(x) - true) ** 2))) for x in found.values()]
    return [*errors, float(((low < true) & (true < high)).mean()), int(np.isnan(low).sum())]


def write_outcomes():
    rows = [
        [*sizes, *remembered("regression", f"outcomes {sizes}", partial(outcome_errors, *sizes))]
        for sizes in ((40, 25), (400, 25), (40, 200), (400, 200))
    ]
    header = ["Cohorts", "Subjects in each", "Mean", "Attention", "Kernel mean embedding"]
    header += ["Regression on means", "Coverage at 90%", "Refused, of 300"]
    write_section("cohort-outcomes", table(header, rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    RESULTS.mkdir(exist_ok=True)
    if "wells" in (asked := sys.argv[1:] or ["wells", "outcomes"]):
        write_wells(next((int(x) for x in asked if x.isdigit()), 32))
    if "outcomes" in asked:
        write_outcomes()
