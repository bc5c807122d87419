"""Filters, forecasts, rare failures and control: ``python -m benchmarks.stochastic [part ...]``."""

import time
from functools import partial
from itertools import pairwise

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import integrate, stats

import pyro_localw2 as lw

from . import stochastic_models as models
from .record import remembered, run_parts, table, write_section
from .stochastic_models import as_written

SEEDS = 3


def panel(seed):
    torch.manual_seed(seed)
    times, past = torch.linspace(0.25, 8.5, 34), 30
    whole, paths, rate, level = models.panel(100, times)
    data = lw.Trajectories(times[:past], whole.values[:, :past])
    start = time.process_time()
    fit = lw.fit(models.ornstein_uhlenbeck, data, seed=seed, progress=False)
    seconds, found = time.process_time() - start, lw.forecast(fit, data, times[past:])
    hidden = whole.values[..., 0].masked_fill(times > times[past - 1], torch.nan)
    known, truth = models.kalman(times, hidden, rate, level)[0][:, past:], paths[:, past:, 0]
    errors = [
        (x - truth).square().mean().sqrt() for x in (found.mean[..., 0], known, data.values[:, -1])
    ]
    low, high = found.draws[..., 0].quantile(torch.tensor([0.05, 0.95]), dim=0)
    covered = ((low < truth) & (truth < high)).float().mean()
    return [
        seed,
        float(errors[0] / errors[1]),
        float(errors[2] / errors[1]),
        f"{covered:.0%}",
        seconds,
    ]


def lorenz(noise, members=None):
    torch.manual_seed(0)
    initial, design = 8 + torch.randn(2, 40), torch.arange(1, 1001) * 0.05
    design = lw.Trajectories(design, initial=initial)
    trace = pyro.poutine.trace(models.lorenz).get_trace(design, noise)
    data = design.replace(values=trace.nodes["y"]["value"], initial=initial + 0.1 * noise)
    fit = as_written(
        models.lorenz, data.replace(times=data.times[:3], values=data.values[:, :3]), noise=noise
    )
    if members:
        found = lw.assimilate(fit, data[0], members=members).mean[0]
    else:
        found = lw.forecast(fit, data[0], data.times, draws=32).draws.mean(0)[0]
    errors = (found - trace.nodes["states"]["value"][0]).square().mean(1).view(4, -1).mean(1).sqrt()
    return [noise, *errors.tolist()]


def chaotic(size, noise, cycles, seed=0):
    """A fit that is `models.chaos` itself, one subject's data, and its true states."""
    torch.manual_seed(seed)
    start = lw.solve_ode(models.lorenz_drift, 8 + torch.randn(size), [0.0, 5.0])[-1:]
    design = lw.Trajectories(torch.arange(1, cycles + 1) * 0.05, initial=start)
    nodes = pyro.poutine.trace(models.chaos).get_trace(design, noise).nodes
    data = design.replace(values=nodes["y"]["value"])
    few = data.replace(times=data.times[:2], values=data.values[:, :2])[[0, 0]]
    fit = as_written(models.chaos, few, ["offset", "forcing"], noise=noise)
    return fit, data, nodes["states"]["value"][0]


def followed(size, noise, members, inflation, cycles=600):
    """The error of the states in the second quarter of the cycles, and in the last."""
    fit, data, truth = chaotic(size, noise, cycles)
    found = lw.assimilate(fit, data, members=members, inflation=inflation)
    return (found.mean[0] - truth).square().view(4, -1).mean(1).sqrt()[1::2].tolist()


def inflated():
    cases = [(40, 24, 1.0), (40, 24, 1.05), (40, 24, None), (100, 64, None)]
    rows = []
    for size, members, inflation in cases:
        rows.append([size, members, {None: "chosen", 1: "none"}.get(inflation, inflation)])
        for noise in (1.0, 0.3, 0.1):
            case = size, noise, members, inflation
            errors = remembered("stochastic", f"inflated {case}", partial(followed, *case))
            rows[-1].append(", ".join(f"{x:.2g}" for x in errors))
    header = ["States", "Members", "Inflation", "Noise 1", "0.3", "0.1"]
    noisy = [remembered("stochastic", f"noisy {x}", partial(lorenz, 1.0, x)) for x in (24, 64)]
    text = "With the process noise of the last table, at noise 1, its last error is "
    text += f"{noisy[0][-1]:.2g} with 24 members and {noisy[1][-1]:.2g} with 64."
    write_section("inflated", f"{table(header, rows)}\n\n{text}")


def jumps(seed):
    problem = lw.problems.jump_diffusion()
    data, own = problem.generate(seed)
    row, truth = [seed], problem.population(200_000)
    for refine in (False, None):
        fit = lw.fit(problem.model, data, seed=seed, progress=False, refine=refine)
        row += [lw.scaled_error(own[name], fit.sample(20_000, seed=0)[name]) for name in own]
    found, inside = fit.estimates(), []
    for name, x in truth.items():
        for statistic, value in (("median", x.median()), ("sd", x.std())):
            inside.append(found["low"][name, statistic] < value < found["high"][name, statistic])
    return [*row, f"{sum(map(int, inside))} of {len(inside)}"]


def filters():
    rows = [remembered("stochastic", f"panel {i}", partial(panel, i)) for i in range(SEEDS)]
    header = ["Seed", "Our error", "Repeating the last value", "90% bands cover", "Fit (s)"]
    write_section("panel", table(header, rows))
    rows = [remembered("stochastic", f"lorenz {x}", partial(lorenz, x)) for x in (1.0, 0.3, 0.1)]
    header = ["Noise", "Cycles 1 to 250", "to 500", "to 750", "to 1,000"]
    write_section("lorenz", table(header, rows))
    rows = [remembered("stochastic", f"jumps {i}", partial(jumps, i)) for i in range(SEEDS)]
    header = [f"{x}, {y}" for x in ("Transport", "Likelihood") for y in ("volatility", "jump")]
    write_section("jumps", table(["Seed", *header, "90% intervals that cover"], rows))


def normal_sites(data, size):
    with pyro.plate("subjects", len(data)):
        x = pyro.sample("x", dist.Normal(torch.zeros(size), 1.0).to_event(1))
        lw.observe("y", dist.Normal(x[..., None, :], 1.0), data)


def limit_state(kind, size, probability):
    """A margin of standard Normals, and its exact probability."""
    beta, unit = -stats.norm.ppf(probability), torch.ones(size) / size**0.5
    if kind == "linear":
        return lambda x: beta - x @ unit.to(x), probability
    if kind == "two-sided":
        return lambda x: beta - (x @ unit.to(x)).abs(), 2 * probability

    def curved(x):
        along = x @ unit.to(x)
        return beta - along + 0.1 * (x.square().sum(-1) - along.square() - size + 1)

    exact = integrate.quad(
        lambda r: stats.chi2.pdf(r, size - 1) * stats.norm.sf(beta + 0.1 * (r - size + 1)),
        0,
        200,
        epsabs=0,
    )
    return curved, exact[0]


def cross_entropy(margin, size, solves, seed):
    """With one Gaussian, a tenth of elite draws, and the rest of the solves for the estimate."""
    torch.manual_seed(seed)
    prior = proposal = dist.MultivariateNormal(torch.zeros(size).double(), torch.eye(size).double())
    for used in range(5000, solves - 20_000, 5000):  # noqa: B007
        x = proposal.sample((5000,))
        level = margin(x).quantile(0.1).clamp(min=0)
        elite = x[margin(x) <= level]
        weights = (prior.log_prob(elite) - proposal.log_prob(elite)).softmax(0)
        scatter = elite.T.cov(aweights=weights, correction=0) + 0.3 * torch.eye(size)
        proposal = dist.MultivariateNormal(weights @ elite, scatter)
        if level == 0:
            break
    x = proposal.sample((solves - used,))
    return float(((prior.log_prob(x) - proposal.log_prob(x)).exp() * (margin(x) < 0)).mean())


def rare_case(kind, size, probability):
    margin, exact = limit_state(kind, size, probability)
    data = lw.Trajectories([0.0], torch.randn(8, 1, size))
    fit = as_written(normal_sites, data, ["x"], size=size)
    design, ours, theirs = data[0].replace(values=None), [], []
    for seed in range(SEEDS):
        ours.append(
            lw.rare_probability(fit, design, lambda c: margin(c.predictions[:, 0]), seed=seed)
        )
        theirs.append(cross_entropy(margin, size, 150_000, seed))
    worst = [
        f"{max(abs(x / exact - 1) for x in each):.1%}"
        for each in ([x.estimate for x in ours], theirs)
    ]
    stated = f"{np.mean([x.error / x.estimate for x in ours]):.1%}"
    return [
        kind,
        size,
        f"{exact:.1e}",
        worst[0],
        stated,
        f"{max(x.solves for x in ours):,}",
        worst[1],
    ]


def rare():
    cases = [
        (k, n, p)
        for k in ("linear", "curved", "two-sided")
        for n, p in ((2, 1e-6), (2, 1e-9), (10, 1e-6), (10, 1e-9))
    ]
    rows = [remembered("stochastic", f"rare {x}", partial(rare_case, *x)) for x in cases]
    header = [
        "Margin",
        "Sites",
        "Probability",
        "Worst error",
        "Stated error",
        "Solves",
        "Cross-entropy's worst",
    ]
    write_section("rare", table(header, rows))


def regulator(data, noise=0.1):
    with pyro.plate("subjects", len(data)):
        drift, args = lambda t, x, u: 0.5 * x + u, (data.covariates["u"],)
        states = lw.solve_sde(drift, lambda t, x, u: 0.5, torch.ones(1), data.times, args=args)
        return lw.observe("y", dist.Normal(states, noise), data)


def riccati(horizon=2.0, effort=0.5):
    """The gain as a function of time, and the cost, of ``x² + effort u²`` and a final ``x²``."""

    def slopes(t, y):
        return [y[0] ** 2 / effort - y[0] - 1, -0.25 * y[0]]

    found = integrate.solve_ivp(
        slopes, (horizon, 0), [1, 0], dense_output=True, rtol=1e-9, atol=1e-9
    )
    return lambda t: found.sol(t)[0] / effort, found.y[:, -1].sum()


def solved_on_a_grid(low, high):
    """The same problem's cost with bounded inputs, from the HJB equation by central differences."""
    x, dx = np.linspace(-8, 10, 451, retstep=True)
    value, dt = x**2, 0.001
    for _ in range(2000):
        slope = np.gradient(value, dx, edge_order=2)
        u, bend = (-slope).clip(low, high), np.pad(np.diff(value, 2), 1, "edge") / dx**2
        value = value + dt * (x**2 + 0.5 * u**2 + (0.5 * x + u) * slope + 0.125 * bend)
    return float(np.interp(1, x, value))


def quadratic(t, x, u):
    return x.square() + 0.5 * u.square()


def regulated(particles=2000, bounds=(-np.inf, np.inf), running=quadratic):
    design = lw.Trajectories([0.0, 2.0], covariates={"u": [0.0, 0.0]})
    fit = as_written(regulator, design.replace(values=regulator(design)))
    costs = running, torch.square
    return lw.feedback_policy(fit, design, "u", *costs, bounds=bounds, particles=particles)


def infusion(data):
    with pyro.plate("subjects", len(data)):
        k, v = (pyro.sample(x, dist.LogNormal(y, 0.3)) for x, y in (("k", -1.0), ("v", 0.0)))
        args = k, data.covariates["rate"] / v
        terms = lambda t, x, k, u: u - k * x, lambda t, x, k, u: 0.2 * x
        level = lw.solve_sde(*terms, torch.zeros(1), data.times, args=args)
        return lw.observe("y", dist.Normal(level, 0.1), data)


def dosing_cost(t, x, u, effort=0.05):
    return (x[:, 0] - 1).square() + effort * u[:, 0].square()


def best_schedule(steps=40):
    """Bounded inputs that depend on the time alone, by Adam on simulated subjects."""
    k, v = (torch.tensor([[-1.0], [0.0]]) + 0.3 * torch.randn(2, 4000)).exp()
    noise, rates = torch.randn(steps, 4000), torch.full((steps,), 0.5, requires_grad=True)
    optim, dt = torch.optim.Adam([rates], 0.05), 8 / steps
    for _ in range(300):
        level, cost = torch.zeros(4000), 0
        for rate, shock in zip(rates, noise, strict=True):
            cost = cost + dosing_cost(0, level[:, None], rate.view(1, 1)).mean() * dt
            level = level + (rate / v - k * level) * dt + 0.2 * level * shock * dt**0.5
        optim.zero_grad()
        cost.backward()
        optim.step()
        rates.data.clamp_(0, 1.5)
    return lambda t, x: rates.detach()[min(int(t / dt + 1e-6), steps - 1)].expand(len(x), 1)


def control_rows():
    torch.manual_seed(0)
    (gain, cost), policy = riccati(), regulated()
    errors = [
        float(policy(t, [0.3]) - policy(t, [0.8])) * 2 / gain(t) - 1 for t in (0, 0.5, 1, 1.5, 1.9)
    ]
    simulated = float(policy.simulate(40_000, seed=0).costs.mean())
    bounded = float(regulated(bounds=(-1.0, 0.0)).simulate(40_000, seed=0).costs.mean())
    design = lw.Trajectories([0.0, 8.0], covariates={"rate": [0.5, 0.5]})
    fit = as_written(infusion, design.replace(values=infusion(design)), ["k", "v"])
    dosing = lw.feedback_policy(fit, design, "rate", dosing_cost, bounds=(0, 1.5))
    costs = [dosing.simulate(10_000, rule=x, seed=0).costs.mean() for x in (None, best_schedule())]
    return [
        [
            "Linear-quadratic: worst gain at five times",
            f"{max(errors, key=abs):+.1%} from Riccati's",
        ],
        ["Linear-quadratic: cost", f"{simulated / cost - 1:+.1%} from Riccati's"],
        ["The same with bounds: cost", f"{bounded / solved_on_a_grid(-1, 0) - 1:+.1%} from HJB's"],
        [
            "Infusion with unknown parameters: cost",
            f"{costs[0]:.3f}; the best fixed schedule's is {costs[1]:.3f}",
        ],
    ]


GENTLE = partial(dosing_cost, effort=0.25)


def treated(fit, first, seed, visits=(0.0, 1.5, 3.0, 4.5)):
    """One subject's cost in three ways of dosing, with a rate that is held between its visits."""
    schedule, costs = first.simulate(seed=0), []

    def planned(times, levels, rates, until):
        inside = (schedule.times[:-1] >= times[-1]) & (schedule.times[:-1] < until)
        return schedule.inputs[:, inside].mean()

    def fed_back(times, levels, rates, until):
        return first(times[-1], levels[-1:])

    def again(times, levels, rates, until):
        past = {"rate": lw.Stepwise(times[:-1], rates)}
        given = lw.Trajectories(times[1:], torch.tensor([levels])[..., None], varying=past)
        design = lw.Trajectories([times[-1] + 2], covariates={"rate": [0.5]})
        options = {"given": given, "bounds": (0, 1.5), "particles": 400}
        return lw.feedback_policy(fit, design, "rate", GENTLE, **options).mean_input(until)

    for way in (planned, fed_back, again):
        random, level, cost, levels, rates = np.random.default_rng(seed), 0.0, 0.0, [], []
        k, v = np.exp(random.normal([-1, 0], 0.3))
        for index, (now, until) in enumerate(pairwise(visits), 1):
            rate = way(visits[:index], levels, rates, until) if levels else first.mean_input(until)
            rates.append(rate := float(rate))
            for shock in random.normal(size=round((until - now) / 0.01)):
                cost += 0.01 * ((level - 1) ** 2 + 0.25 * rate**2)
                level += 0.01 * (rate / v - k * level) + 0.02 * level * shock
            levels.append(float(level + random.normal(0, 0.1)))
        costs.append(cost)
    return costs


def receding(subjects=8):
    torch.manual_seed(0)
    design = lw.Trajectories([0.0, 5.0], covariates={"rate": [0.5, 0.5]})
    fit = as_written(infusion, design.replace(values=infusion(design)), ["k", "v"])
    first = lw.feedback_policy(fit, design, "rate", GENTLE, bounds=(0, 1.5), particles=400)
    each = [partial(treated, fit, first, seed) for seed in range(subjects)]
    costs = np.array([remembered("stochastic", f"receding {i}", x) for i, x in enumerate(each)]).T
    names = "Planned once", "Planned once, and fed each measured level", "Planned again"
    excess = [f"{x.mean():.2f} ± {stats.sem(x):.2f}" for x in costs[:2] - costs[2]]
    rows = zip(names, costs.mean(1).tolist(), [*excess, ""], strict=True)
    write_section("receding", table(["Dosing", "Mean cost", "Excess"], rows))


def control():
    write_section(
        "control",
        table(["Problem", "Result"], remembered("stochastic", "control", control_rows)),
    )


if __name__ == "__main__":
    run_parts(control, receding, rare, filters, inflated)
