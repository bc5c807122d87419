"""The values that change what is learned from simulations alone, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Simulated:
    # A simulator with no gradient.
    gradient_check: float = 0.02
    """In prior SDs: a step that rounding cannot hide, and over which a smooth model is linear."""
    gradient_error: float = 0.5
    """A gradient that misses this share of a site's effect is replaced."""
    difference_effect: float = 0.3
    """What a shared value's difference adds to the loss: that of a shift by half an SD."""
    slope_ridge: float = 4.0
    """In draws. It keeps the potential's regression smooth in a small study."""

    # Published summaries, and the errors of a transport fit.
    rounding: float = 0.003
    """A printed number is known to this share of itself, as three digits are."""
    summary_shrinkage: float = 0.2
    """Added to the summaries' correlations. Full whitening would chase a misread curve."""
    feature_ridge: float = 0.02
    """A combination of features with less variance than this says little to transport either."""
    moment_draws: int = 4096
    """Simulated subjects for the features' covariance: several for each of some hundreds."""
    differences: int = 100
    """Pairs of simulated studies for the slopes, a fifth of what a fit simulates."""
    most_moves: int = 100
    """Each costs twelve simulated studies, and more would take longer than the fit."""
    most_simulated: int = 200_000
    """Subjects. The errors of a larger study are those of so many of them."""
    skew: float = 0.7
    """It lets a free shape's median lie a fifth of an SD from the fit's, at the same mean."""
    peak: float = 0.15
    """And lets its middle be a tenth narrower, at the same SD. That shows only in large studies."""
    worth_a_step: float = 3.0
    """In squared standard errors, how far from the best estimate a fit with no gradient may be."""
    holding: float = 0.5
    """A flat site is drawn to its start as by so many subjects."""


SIMULATED = Simulated()
