"""The three networks of an estimator.

``encoder`` guesses one subject's parameters. A simulation knows them, so it learns from every
subject, and not only from every cohort. ``pool`` corrects the moments of a cohort's guesses for
their noise and shrinkage. ``decoder`` says what the data of that population should look like.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .networks import Moments, SetNetwork, Standardiser, layers

_ENCODER, _POOL, _DECODER = 128, 128, 96
"""The widths of the hidden layers."""


class Guessed(NamedTuple):
    """A cohort's truth is ``anchor + unit * t``, where ``t`` is left for the pool to learn."""

    guesses: Tensor
    anchor: Tensor
    unit: Tensor
    look: Tensor
    """The mean and log SD of each feature."""


class Stages(nn.Module):
    errors: Tensor
    oddest: Tensor

    def __init__(self, inputs: int, own: int, shared: int, pooling: str, held_out: int) -> None:
        super().__init__()
        self.own, sites = own, own + shared
        outputs = sites + own * (own + 1) // 2
        self.encoder = layers(inputs, _ENCODER, _ENCODER, _ENCODER, 2 * sites)
        self.pool = SetNetwork(2 * sites, 2 * outputs, pooling, _POOL, own)
        self.decoder = layers(outputs + 1, _DECODER, _DECODER, 4 * inputs)
        self.targets, self.looks = Standardiser(outputs), Standardiser(2 * inputs)
        self.register_buffer("errors", torch.zeros(held_out, outputs))
        self.register_buffer("oddest", torch.zeros(()))

    def guess(self, rows: Tensor, counts: Tensor) -> Guessed:
        guesses = self.encoder(rows)
        mean, log_sd, pairs = Moments.of(guesses.chunk(2, 2)[0], counts, self.own)
        anchor = torch.cat([mean, log_sd[:, : self.own], pairs], 1)
        unit = torch.ones_like(anchor)
        doubt = Moments.of(guesses.chunk(2, 2)[1], counts, 0).mean
        unit[:, : mean.shape[1]] = torch.hypot(log_sd.exp(), doubt.exp())
        return Guessed(guesses, anchor, unit, torch.cat(Moments.of(rows, counts, 0)[:2], 1))

    def estimate(self, guessed: Guessed, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Each truth's estimate and standard error."""
        mean, log_sd = self.pool(guessed.guesses, counts).chunk(2, 1)
        centre, scale = self.targets.centre, self.targets.scale
        estimate = guessed.anchor + guessed.unit * (centre + scale * mean)
        return estimate, guessed.unit * scale * log_sd.exp()

    def expected(self, estimate: Tensor, counts: Tensor) -> Tensor:
        return self.decoder(torch.cat([estimate, counts.log()[:, None] / 4], 1))

    def oddness(self, guessed: Guessed, estimate: Tensor, counts: Tensor) -> Tensor:
        """The root mean square of the data's misfit, in its own SDs."""
        mean, log_sd = self.expected(estimate, counts).chunk(2, 1)
        return ((self.looks(guessed.look) - mean) / log_sd.exp()).square().mean(1).sqrt()
