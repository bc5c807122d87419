"""Small random mixed models, with their exact maximum from a grid for each subject.

The reference owes nothing to the library. A fit is right if it says that it converged, its
estimates are within 0.15 standard errors, its standard errors are within 12% of the range from the
information's to the sandwich's, and its log-likelihood is within 0.25.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw

SPELLINGS = "free", "centred", "noncentred", "kept"


class Family(NamedTuple):
    own: dict
    """Each site's true mean, and SDs to choose from."""
    shared: dict
    outcome: Callable
    samples: tuple = (3, 5, 9)
    censored: bool = False


def bolus(t, a, b):
    return 100 * torch.exp(-b - (a - b).exp() * 24 * t)


def proportional(t, a, b, noise):
    return dist.Normal(bolus(t, a, b), noise * bolus(t, a, b) + 0.01)


def logged(t, a, b, noise):
    return dist.Normal((bolus(t, a, b) + 1e-9).log(), noise)


def emax(t, a, top, noise):
    return dist.Normal(top * t / (t + a.exp()), noise)


def student(t, a, slope, noise):
    return dist.StudentT(4.0, a + slope * t, noise)


def counts(t, a, slope):
    return dist.Poisson((a + slope * t).clamp(max=20).exp())


def binary(t, a, slope):
    return dist.Bernoulli(logits=a + slope * t)


def ordinal(t, a, slope, gap):
    return dist.OrderedLogistic(a + slope * t, torch.stack([0 * gap, gap, 2 * gap], -1))


def line(t, a, b, noise):
    return dist.Normal(a + b * t, noise)


KINETICS = {"a": (1.4, (0.2, 0.5)), "b": (3.7, (0.2, 0.4))}
FAMILIES = [
    Family({"a": (2, (0.5, 2)), "b": (1, (1, 2))}, {"noise": 0.5}, line),
    Family(KINETICS, {"noise": 0.2}, proportional, (2, 3, 6)),
    Family(KINETICS, {"noise": 0.25}, logged, (3, 6), True),
    Family({"a": (-1, (0.5, 1.2))}, {"top": 5.0, "noise": 0.6}, emax),
    Family({"a": (1, (0.5, 2))}, {"slope": 1.0, "noise": 0.5}, student),
    Family({"a": (0, (0.5, 1.5))}, {"slope": -1.0}, counts),
    Family({"a": (0.5, (1, 2.5, 4))}, {"slope": -3.0}, binary, (5, 9)),
    Family({"a": (3, (1.5, 5))}, {"slope": -3.0, "gap": 2.0}, ordinal, (4, 7)),
]


def positive(name):
    return name in ("noise", "gap") or name.startswith("sd_")


class Study:
    def __init__(self, seed, family=None, subjects=(30, 100, 400)):
        random = np.random.default_rng(seed)
        torch.manual_seed(seed)
        self.family = family = family or FAMILIES[seed % len(FAMILIES)]
        self.n, count = int(random.choice(subjects)), int(random.choice(family.samples))
        self.times, self.truth, own = torch.linspace(0.05, 1, count).double(), {**family.shared}, {}
        for site, (mean, sds) in family.own.items():
            self.truth |= {f"mu_{site}": float(mean), f"sd_{site}": float(random.choice(sds))}
            own[site] = mean + self.truth[f"sd_{site}"] * torch.randn(self.n, 1).double()
        shared = {k: torch.tensor(x).double() for k, x in family.shared.items()}
        self.y = family.outcome(self.times, **own, **shared).sample().double()
        self.lower = float(self.y.quantile(0.25)) if family.censored else None
        self.y = self.y.clamp(min=self.lower) if family.censored else self.y
        # Nothing starts at the answer.
        self.start = {
            k: x * math.exp(random.normal(0, 0.5)) if positive(k) else x + random.normal(0, 0.7)
            for k, x in self.truth.items()
        }

    def joint(self, point, nodes):
        values = dict(zip(self.truth, point, strict=True))
        own = dict(zip(self.family.own, nodes[..., None].unbind(-2), strict=True))
        law = self.family.outcome(self.times, **own, **{k: values[k] for k in self.family.shared})
        terms = law.log_prob(y := self.y[:, None])
        if self.lower is not None:
            below = torch.special.log_ndtr((y - law.loc) / law.scale)
            terms = torch.where(y > self.lower, terms, below)
        priors = (dist.Normal(values[f"mu_{k}"], values[f"sd_{k}"]) for k in own)
        return terms.sum(-1) + sum(
            p.log_prob(x[..., 0]) for p, x in zip(priors, own.values(), strict=True)
        )

    def grid(self, point, reach, step):
        """Nodes that cover each subject's posterior, and the logarithm of the volume of each."""
        size, values = len(self.family.own), dict(zip(self.truth, point, strict=True))
        axis = torch.arange(-reach, reach + step / 2, step / (6 if size == 1 else 1)).double()
        unit, width = torch.cartesian_prod(*[axis] * size).view(-1, size), float(axis[1] - axis[0])
        centre, sd = (
            torch.stack([values[f"{x}_{k}"] for k in self.family.own]) for x in ("mu", "sd")
        )
        centre, root = centre.expand(self.n, size), sd.diag().expand(self.n, size, size)
        for _ in range(8):
            nodes = centre[:, None] + unit @ root.mT
            weights = self.joint(point, nodes).softmax(1)[..., None]
            centre = (weights * nodes).sum(1)
            offset = nodes - centre[:, None]
            spread = (weights * offset).mT @ offset + (width / 4) ** 2 * root @ root.mT
            root = torch.linalg.cholesky(spread)
        return centre[:, None] + unit @ root.mT, root.logdet() + size * math.log(width)

    @pyro.validation_enabled(False)
    def exact(self):
        """The maximum, its log-likelihood, and both kinds of standard error; None near a bound."""
        point = torch.tensor([*self.truth.values()]).double()
        logs, grid = torch.tensor([*map(positive, self.truth)]), []

        def each(x):
            return self.joint(x, grid[0]).logsumexp(1) + grid[1]

        for _ in range(25):
            grid[:] = self.grid(point, 8, 0.5)
            scores = torch.func.jacfwd(each)(point)
            information = -torch.autograd.functional.hessian(lambda x: each(x).sum(), point)
            concave = torch.linalg.eigvalsh(information)[0] > 0
            move = torch.linalg.solve(information if concave else scores.T @ scores, scores.sum(0))
            if concave and move @ scores.sum(0) < 1e-5:
                break
            point = point + move / max(1, 3 * float((move / point)[logs].abs().max()))
        else:
            return None
        inverse, value = information.inverse(), float(each(point).sum())
        errors = torch.stack(
            [inverse.diag(), (inverse @ scores.T @ scores @ inverse).diag()]
        ).sqrt()
        grid[:] = self.grid(point, 11, 0.35)
        if abs(float(each(point).sum()) - value) > 0.01 or (errors[0] > 0.35 * point)[logs].any():
            return None
        return point.tolist(), value, errors.tolist()

    def model(self, spelling):
        def shared(name):
            start = self.start[name]
            prior = (
                dist.LogNormal(math.log(start), 1.0) if positive(name) else dist.Normal(start, 2.0)
            )
            return pyro.sample(name, prior)

        def own(site, mu, sd):
            if spelling == "noncentred":
                return mu + sd * pyro.sample(f"z_{site}", dist.Normal(0.0, 1.0))
            return pyro.sample(site, dist.Normal(mu, sd), infer={"keep_prior": spelling == "kept"})

        def model(data):
            values = {k: shared(k) for k in self.family.shared}
            get = self.start.get if spelling == "free" else shared
            centres = {k: (get(f"mu_{k}"), get(f"sd_{k}")) for k in self.family.own}
            with pyro.plate("subjects", len(data)):
                values |= {k: own(k, *x) for k, x in centres.items()}
                values = {k: x[..., None] for k, x in values.items()}
                lw.observe("y", self.family.outcome(data.times, **values), data)

        return model

    def fitted(self, spelling, gaussian=True):
        """The fit, and its rows for the true values."""
        model = self.model(spelling)
        values = self.y.float()[..., None]
        data = lw.Trajectories(self.times.float(), values, start=0.0, lower=self.lower)
        guide = lw.AutoGaussianPopulation(model, correlated=False) if gaussian else None
        fit, rows = lw.fit(model, data, guide=guide, seed=0, progress=False), []
        for kind, _, site in (name.partition("_") for name in self.truth):
            free = site and spelling == "free"
            rows.append(
                (site, {"mu": "median"}.get(kind, kind)) if free else (kind + _ + site, "value")
            )
        return fit, fit.estimates().loc[rows]

    def faults(self, spelling, point, value, errors):
        (fit, table), errors = self.fitted(spelling), np.array(errors)
        off = (abs(table["estimate"] - point) / errors[0]).max(skipna=False)
        ratio = np.maximum(errors.min(0) / table["se"], table["se"] / errors.max(0)).max(
            skipna=False
        )
        gap = fit.likelihood.value - value
        checks = {
            "not converged": fit.converged,
            f"an estimate is {off:.2f} standard errors off": off <= 0.15,
            f"a standard error is {ratio:.2f} times off": ratio <= 1.12,
            f"log L is {gap:+.2f} off": abs(gap) <= 0.25,
        }
        return [text for text, holds in checks.items() if not holds]
