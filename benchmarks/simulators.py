"""Studies with a known log-normal population, most of them of simulators with no gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.integrate import odeint

import pyro_localw2 as lw


@dataclass(frozen=True)
class Case:
    """``simulate(times, **sites)`` gives ``(N, T, D)``. A site is (prior's log median, truth)."""

    simulate: Callable
    times: np.ndarray
    subjects: int
    own: dict[str, tuple[float, float, float]]
    """Each also has the true SD of its logarithm."""
    shared: dict[str, tuple[float, float]]
    array: Callable = np.asarray

    def model(self, data):
        sites = {k: pyro.sample(k, dist.LogNormal(x[0], 0.7)) for k, x in self.shared.items()}
        with pyro.plate("subjects", len(data)):
            sites |= {k: pyro.sample(k, dist.LogNormal(x[0], 0.7)) for k, x in self.own.items()}
            sites = {name: self.array(x) for name, x in sites.items()}
            values = self.simulate(self.array(data.times), **sites)
            lw.observe("y", dist.Delta(torch.as_tensor(values)), data)

    def generate(self, seed):
        torch.manual_seed(seed)
        np.random.seed(seed)
        sites = {k: m * (s * torch.randn(self.subjects)).exp() for k, (_, m, s) in self.own.items()}
        sites |= {name: torch.tensor(x[1]) for name, x in self.shared.items()}
        times = torch.tensor(self.times).float()
        values = self.simulate(self.array(times), **{k: self.array(x) for k, x in sites.items()})
        return lw.Trajectories(times, torch.as_tensor(values).float(), start=0.0)

    @property
    def truth(self):
        rows = {(name, "value"): x[1] for name, x in self.shared.items()}
        for name, (_, median, sd) in self.own.items():
            rows |= {(name, "median"): median, (name, "sd_log"): sd}
        return rows


@numba.njit(cache=True)
def _birth_and_death(ends, births, death, seed):
    np.random.seed(seed)
    counts = np.zeros(len(ends))
    for cell in range(len(ends)):
        time, birth = 0.0, min(births[cell], 500.0)
        while True:
            total = birth + death * counts[cell]
            time += np.random.exponential(1 / total)
            if time > ends[cell]:
                break
            counts[cell] += 1 if np.random.random() * total < birth else -1
    return counts


def gillespie(times, k, g):
    """Each cell makes mRNA at its own rate, and is counted once."""
    return _birth_and_death(times[:, 0], k, float(g), np.random.randint(2**31))[:, None, None]


def saturating(times, vmax, volume, noise):
    """Michaelis-Menten elimination of a dose of 10, by SciPy."""
    grid = np.append(0.0, times)
    level = odeint(lambda x, t: -vmax * x / (2 + abs(x)), 10 / volume, grid, ml=0, mu=0, rtol=1e-4)
    return (level[1:].T + noise * np.random.randn(len(vmax), len(times)))[..., None]


def epidemic(times, spread, recovery):
    """The infected in villages of 500, by a chain of binomial draws."""
    well, ill, seen = np.full(len(spread), 490), np.full(len(spread), 10), []
    for day in range(1, int(times[-1]) + 1):
        new = np.random.binomial(well, -np.expm1(-spread * ill / 500))
        well, ill = well - new, ill + new - np.random.binomial(ill, -np.expm1(-recovery))
        seen += [ill] if day in times else []
    return np.stack(seen, 1)[..., None]


def decay(times, level, k, noise):
    mean = level[..., None] * torch.exp(-k[..., None] * times)
    return (mean + noise * torch.randn_like(mean))[..., None]


def exact(times, size, rate):
    """Logistic growth, seen with no noise."""
    return (size[..., None] / (1 + 9 * torch.exp(-rate[..., None] * times)))[..., None]


SNAPSHOTS = np.repeat([0.5, 1, 2, 4, 8], 200)[:, None]
_DECAY = np.array([0.25, 0.5, 1, 2, 3, 5]), 100, {"level": (2, 10, 0.2), "k": (0, 0.5, 0.3)}
CASES = {
    "Gillespie": Case(gillespie, SNAPSHOTS, 1000, {"k": (1.5, 10, 0.3)}, {"g": (0, 0.5)}),
    "SciPy ODE": Case(
        saturating,
        np.array([0.5, 1, 2, 4, 6, 9]),
        100,
        {"vmax": (0, 1.5, 0.3), "volume": (0.5, 1, 0.2)},
        {"noise": (-0.5, 0.25)},
    ),
    "epidemic": Case(
        epidemic, np.arange(3, 25, 3), 100, {"spread": (-1, 0.6, 0.25)}, {"recovery": (-1, 0.2)}
    ),
    "decay": Case(decay, *_DECAY, {"noise": (-0.5, 0.3)}, torch.as_tensor),
    "hidden decay": Case(decay, *_DECAY, {"noise": (-0.5, 0.3)}, torch.Tensor.detach),
    "no noise": Case(
        exact,
        np.arange(1, 7),
        100,
        {"size": (1, 5, 0.3), "rate": (0, 0.8, 0.2)},
        {},
        torch.as_tensor,
    ),
}


def markers(data):
    """Two markers of a cell under a dose. The first has intrinsic noise, and drives the second."""
    decay, noise, gain = (
        pyro.sample(name, dist.LogNormal(centre, 0.7))
        for name, centre in [("decay", 0.0), ("noise", -1.0), ("gain", 0.0)]
    )
    with pyro.plate("cells", len(data)):
        k, c = (pyro.sample(name, dist.LogNormal(0.5, 0.7)) for name in ("k", "c"))
        t, drive = data.times[:, 0], k * (1 + gain * data.covariates["dose"])
        # An Ornstein-Uhlenbeck process from 0, by its exact law.
        spread = noise * (-torch.expm1(-2 * decay * t) / (2 * decay)).sqrt()
        first = -drive / decay * torch.expm1(-decay * t) + spread * torch.randn_like(k)
        second = c * first + 0.3 * torch.randn_like(k)
        return lw.observe("y", dist.Delta(torch.stack([first, second], -1)[..., None, :]), data)


MARKERS = {("decay", "value"): 0.5, ("noise", "value"): 0.6, ("gain", "value"): 0.7}
MARKERS |= {("k", "median"): 2, ("k", "sd_log"): 0.25, ("c", "median"): 1.2, ("c", "sd_log"): 0.15}


def marker_data(cells, seed):
    torch.manual_seed(seed)
    times = torch.tensor([0.25, 0.5, 1, 2, 4, 8])[torch.randint(6, (cells, 1))]
    dose = torch.tensor([0.0, 0.5, 1, 2])[torch.randint(4, (cells,))]
    design = lw.Trajectories(times, covariates={"dose": dose}, start=0.0, channels=("a", "b"))
    sites = {name: torch.tensor(MARKERS[name, "value"]) for name in ("decay", "noise", "gain")}
    for name in ("k", "c"):
        sites[name] = MARKERS[name, "median"] * (MARKERS[name, "sd_log"] * torch.randn(cells)).exp()
    return design.replace(values=pyro.condition(markers, sites)(design))


def elimination(data):
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(-1.0, 0.7))
        return lw.observe("y", dist.Normal(10 * torch.exp(-k[..., None] * data.times), 0.1), data)


def two_classes(count):
    return torch.where(torch.rand(count) < 0.4, 0.2, 0.6) * (0.15 * torch.randn(count)).exp()


def percentiles(subjects, seed):
    """Five percentiles at five times, of slow and fast eliminators."""
    torch.manual_seed(seed)
    design = lw.Trajectories([0.5, 1, 2, 4, 8], subjects=subjects)
    values = pyro.condition(elimination, {"k": two_classes(subjects)})(design)
    levels = (0.05, 0.25, 0.5, 0.75, 0.95)
    return lw.Summaries(design, {level: values.quantile(level, 0) for level in levels})
