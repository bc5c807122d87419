"""Networks of a set of subjects, and how they are trained.

A network of each subject is pooled by a mean (Shi, Yu and Zhou, Constr. Approx. 62, 2025) or by
attention (Liu and Zhou, Neural Comput. 37, 2025), and a second network reads the result.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

POOLINGS = ("mean", "attention")
_UNITS, _HEADS = 32, 4
"""For each subject. They are most of the cost of a step."""
_MOST_CORRELATED = 12
"""The first so many features also give their correlations, which a mean would be slow to learn."""
_RATE, _CHECKS = 5e-3, 12
"""Adam's highest rate, and how often the weights are scored on held-out cohorts."""


class Moments(NamedTuple):
    mean: Tensor
    log_sd: Tensor
    correlation: Tensor
    """Fisher's z of each pair."""

    @staticmethod
    def of(rows: Tensor, counts: Tensor, paired: int = _MOST_CORRELATED) -> "Moments":
        """Of ``(cohorts, subjects, features)``, whose first ``counts`` subjects are real."""
        weights = ((torch.arange(rows.shape[1]) < counts[:, None]) / counts[:, None])[:, None]
        mean = weights @ rows
        sd = (weights @ (rows - mean).square() + 1e-6).sqrt()
        some = ((rows - mean) / sd)[..., :paired]
        first, second = torch.triu_indices(some.shape[2], some.shape[2], 1)
        pairs = (some.mT * weights @ some)[:, first, second]
        return Moments(mean[:, 0], sd[:, 0].log(), (0.99 * pairs).atanh())


def layers(*widths: int) -> nn.Sequential:
    stack = [x for pair in pairwise(widths) for x in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*stack[:-1])


class Standardiser(nn.Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def learn(self, rows: Tensor) -> None:
        sd = rows.std(0)
        self.centre, self.scale = rows.mean(0), sd.where(sd > 1e-5 * rows.abs().amax(0), 1.0)

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) / self.scale


class SetNetwork(nn.Module):
    """Each subject is seen as it is and within its cohort, whose moments also go to the head."""

    def __init__(self, inputs: int, outputs: int, pooling: str, hidden: int, paired: int) -> None:
        super().__init__()
        self.paired = min(paired, inputs, _MOST_CORRELATED)
        width = 2 * inputs + math.comb(self.paired, 2) + 1
        self.subjects, self.cohorts = Standardiser(inputs), Standardiser(width)
        self.each = layers(2 * inputs, _UNITS, _UNITS)
        self.keys = nn.Linear(_UNITS, _HEADS) if pooling == "attention" else None
        self.head = layers(width + _UNITS, hidden, hidden, outputs)
        self.direct = nn.Linear(width + _UNITS, outputs)
        for last in (self.head[-1], self.direct):
            for weight in last.parameters():
                nn.init.zeros_(weight)

    def prepare(self, rows: Tensor, counts: Tensor) -> None:
        self.subjects.learn(rows[torch.arange(rows.shape[1]) < counts[:, None]])
        self.cohorts.learn(self.summary(rows, counts)[1])

    def summary(self, rows: Tensor, counts: Tensor) -> tuple[Moments, Tensor]:
        moments = Moments.of(rows, counts, self.paired)
        return moments, torch.cat([*moments, counts.log()[:, None]], 1)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        moments, summary = self.summary(rows, counts)
        within = (rows - moments.mean[:, None]) / moments.log_sd.exp()[:, None]
        real = (torch.arange(rows.shape[1]) < counts[:, None])[..., None]
        units = nn.functional.silu(self.each(torch.cat([self.subjects(rows), within], 2) * real))
        if self.keys is None:
            pooled = (units * real).sum(1) / counts[:, None]
        else:
            weights = self.keys(units).masked_fill(~real, -math.inf).softmax(1)
            pooled = (units.unflatten(2, (_HEADS, -1)) * weights[..., None]).sum(1).flatten(1)
        both = torch.cat([self.cohorts(summary), pooled], 1)
        return self.head(both) + self.direct(both)


def gaussian_loss(output: Tensor, target: Tensor) -> Tensor:
    """``output`` holds the means, and then the log SDs."""
    mean, log_sd = output.chunk(2, 1)
    return (log_sd + ((target - mean) / log_sd.exp()).square() / 2).mean()


def train(
    network: nn.Module,
    loss: Callable[[], Tensor],
    held_out: Callable[[], Tensor],
    steps: int,
    decay: float = 0.01,
) -> Iterator[None]:
    """Yields after each step, and leaves the weights that did best on ``held_out``."""
    optim = torch.optim.AdamW(network.parameters(), _RATE, (0.9, 0.99), 1e-8, decay, fused=True)
    best, weights = math.inf, deepcopy(network.state_dict())
    for step in range(steps):
        rise, fall = (step + 1) / (steps / 30), 1.25 * (1 - step / steps)
        optim.param_groups[0]["lr"] = _RATE * min(rise, 1, fall)
        optim.zero_grad()
        with torch.enable_grad():
            loss().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optim.step()
        if (steps - 1 - step) % max(1, steps // _CHECKS) == 0:
            with torch.no_grad():
                if (score := float(held_out())) < best:
                    best, weights = score, deepcopy(network.state_dict())
        yield
    network.load_state_dict(weights)


def check_pooling(pooling: str) -> None:
    if pooling not in POOLINGS:
        raise ValueError(f"pooling={pooling!r} is not one of {list(POOLINGS)}.")


def conformal(errors: Tensor, level: float) -> Tensor:
    """The size that a new cohort's error stays within, by ``(cohorts, outputs)`` held-out ones."""
    if (rank := math.ceil((len(errors) + 1) * level - 1e-9)) > len(errors):
        raise ValueError(
            f"level={level} needs more than the {len(errors)} held-out cohorts of the training. "
            f"Use at most {math.floor(1000 * len(errors) / (len(errors) + 1)) / 1000}."
        )
    return errors.abs().kthvalue(rank, 0).values
