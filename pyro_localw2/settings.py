"""Every value that changes an estimate, with its reason. One set serves every problem.

What users may choose, such as a view's size or the learning rate, is an argument instead.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    # Residuals and views.
    linear_residual: float = 3.0
    """Residuals grow logarithmically beyond so many SDs, or one huge draw would own the loss."""
    largest_residual: float = 8.0
    """Compressed residuals are clipped here, about 150 SDs out, so that failing has a price."""
    pilots: int = 16
    """The simulations that first set each subject's centre and scale, to within a quarter SD."""
    pooled_from: int = 512
    """Minibatches this large are local enough to share one residual map, with no pilot runs."""
    least_spike: float = 10.0
    """A wild value stands out from its neighbours in time by at least this factor."""
    wild_share: float = 0.05
    """More wild values than this share are the model's misfit, which a fit has to see."""
    wild_from: int = 64
    """Before this step, a value may seem wild only because the population is still far off."""
    least_noise: float = 0.003
    """As a share of a residual's variance. It bounds the weights of times in a path."""
    bandwidth: float = 0.3
    """Of `LocalKLLoss`'s kernels, for clouds of variance 1: a few hundred points stay smooth."""
    neighbours: int = 32
    """For a view that does not say: between those of slices and of paths."""

    # The network.
    knee: float = 1.25
    """With this much room, ``tanh`` makes a standard Normal nearly uniform."""
    sharpness: float = 3.0
    """The units' first slope. Flat ones split more slowly. Saved networks rely on it and `knee`."""
    first_weight_sd: float = 0.02
    """Small, so that the population starts at its prior."""

    # The transport stage.
    betas: tuple[float, float] = (0.9, 0.99)
    """Adam forgets in 100 steps, since gradients shrink as the population narrows."""
    gradient_norm: float = 1.0
    """Gradients are clipped here: the first are huge, and would silence Adam for long."""
    balance_memory: float = 0.95
    """The whitening of gradients averages over 20 steps, in which the population moves little."""
    balance_damping: float = 0.01
    """No direction gains more than ten times on another."""
    drift_window: int = 100
    """The steps over which a drift shows above the noise of the gradient."""
    drift: float = 0.15
    """A change of a log spread or a shared value, in prior SDs, that would matter."""
    longest_hold: int = 1500
    """At the full rate a weight travels 30 prior SDs in these steps; more is a wrong prior."""
    anneal: tuple[int, int] = (300, 4000)
    """The fewest and most steps of annealing. With 200, errors on clean data grow by half."""
    passes: int = 7
    """Through a large study while annealing, which brings a million subjects to their floor."""
    batch_from: int = 10_000
    """Larger studies get minibatches, since more subjects no longer improve a step."""
    batch: int = 2048
    """Where a step's cost per subject has levelled off."""
    nearby_from: int = 16
    """In a study of fewer minibatches, a random one has neighbours almost as close."""
    poor_fit: float = 5.0
    """A loss this many times that of chance is a misfit. Sound real studies reach 2 to 3."""

    # The likelihood stage.
    rough_steps: tuple[int, int] = (20, 80)
    """The fewest and most before the likelihood takes over. They only have to find the basin."""
    near_enough: float = 2.0
    """It takes over at a loss this many times that of chance, as good as sound studies reach."""
    most_subjects: int = 100_000
    """Beyond this, the nodes of all subjects outgrow a laptop's memory."""
    most_own: int = 24
    """Continuous values in a subject. Integration on nodes fails in many more dimensions."""
    most_shared: int = 256
    """Shared values. Each costs one more pass over the nodes for the information."""
    most_weights: int = 40
    """Of a model's own networks. Larger ones have flat directions without number."""
    most_classes: int = 16
    """Combinations of a subject's discrete sites. Each has nodes of its own."""
    search_subjects: tuple[int, int] = (16, 48)
    """The fewest and most. Enough to tell basins apart, which differ by nats for each subject."""
    search: tuple[int, int] = (128, 3)
    """Draws from the population, which find a peak that holds 1% of it, and climbs from them."""
    mirror_subjects: int = 8
    """A second mode that most of so many subjects have is a second basin of the population."""
    wide_search: float = 4.0
    """Such a mode is sought in a population so many times as wide."""
    tolerance: float = 0.005
    """A gain in log-likelihood below this is a move of under a tenth of a standard error."""
    refit_tolerance: float = 0.5
    """A resampled study's fit ends by taking a gain below this, and leaves a small part of it."""
    converged: float = 0.5
    """A fit whose score is more standard errors than this from 0 says that it is not final."""
    likelihood_error: float = 0.2
    """Nodes are added until the log-likelihood changes by less, which no comparison would feel."""
    work: int = 2**20
    """Values in a pass over the nodes of up to 250 subjects. More must earn their cost."""
    barrier: float = 0.05
    """Keeps a spread from exactly 0, where no nodes can be placed, for at most so many nats."""
    shape_prior: float = 1.0
    """The SD of a mixture's log widths and of a skew, so that none collapses on one subject."""
    strays: tuple[float, float] = (0.01, 1.5)
    """The share and relative width of a Gaussian that gives a network's stand-in its tails."""
    tie: float = 2.0
    """Solutions closer than this in log-likelihood fit equally well."""
    broad_share: float = 1e-5
    """Of the noise's broad component, until it is known how many values are mistakes."""
    broad_noise: float = 5.0
    """Its Cauchy scale in SDs of the noise, with which it takes over at about 4 SDs."""
    wild_deficit: float = 32.0
    """A value that costs as many nats as one 8 SDs out is a mistake, and asks for it."""
    odd_subject: tuple[float, float] = (6.0, 10.0)
    """SDs from all other subjects at which one is named, and at which transport passes it over."""
    odd_beyond: float = 5.0
    """Transport leaves one out at this multiple of its farthest simulation. Long tails reach 4."""
    odd_share: float = 0.02
    """More odd subjects than this share, or than one, are a subgroup."""
    odd_among: int = 8
    """Among fewer subjects, none can be called odd."""
    wrong_stop: float = 10.0
    """The nats that a draw loses if its stopping rule ends it at another time than the data."""

    entry_level: float = 0.01
    """A covariate is tried at this p-value, since two effects can hide each other when alone."""
    shortlist: int = 3
    """Of the effects that scores favour, so many are fitted in a forward step; at last, all."""

    # The filter for random dynamics.
    filter_error: float = 0.01
    """Of a forecast's SD, and four times as much of its mean in SDs: a variance is within 2%."""
    most_parts: int = 256
    """Steps between two measurements. An SDE that needs more is too stiff to filter."""
    most_states: int = 64
    """An ensemble has four times as many members, and their covariance is kept whole."""
    rare_count: float = 2e-3
    """More jumps in an interval than have this chance, at twice the present rate, are ignored."""
    most_jumps: int = 24
    """Each number of jumps in an interval costs an ensemble of its own."""
    particles: int = 32
    """For each of up to four states. They are quasi-random, and start from the Gaussian answer."""
    most_work: int = 1_000_000
    """Steps of single states in one pass over a study. A fit makes some ten thousand passes."""

    # Its numerical methods.
    largest_step: float = 1.0
    """The first trust region, in prior SDs or on the log scale."""
    most_steps: int = 100
    """Of Newton's method on one rule. A fit that needs more is wandering, and says so."""
    nearness: float = 0.04
    """The most curvature that is added to hold a flat direction still, in nats at a prior SD."""
    curvature_step: tuple[float, float] = (0.02, 0.1)
    """In standard errors, for the change of an exact score, and of one from differences."""
    search_barrier: float = 0.5
    """A search is on few subjects and nodes, which would let a spread vanish too soon."""
    adaptations: int = 4
    """Rounds in which a poor subject's patches are fitted to its posterior, on each level."""
    search_tolerance: float = 0.3
    """The coarsest rule is no more exact than this."""
    difference: float = 0.25
    """In posterior SDs: far above rounding, and well within the curvature."""
    mode_tolerance: float = 0.1
    """With no more nats than this left to gain, one more step finds a subject's mode."""
    follows: float = 2.0
    """A posterior that moves by more of its SDs is climbed to again."""
    efficient: float = 0.5
    """A subject with a smaller share of its nodes effective gets patches that fit it better."""
    thin: float = 0.15
    """Where data remove less than this share of a variance, Sobol's error would drown its score."""
    promising: float = 1.5
    """A shape gets nodes of its own if so many times its gain on another's would win."""
    hardly_shown: float = 0.25
    """A spread with less of a sample's information has over twice a sample's standard error."""
    vague: float = 0.25
    """With less information than this, a standard error is over twice the prior's SD."""
    least_information: float = 0.01
    """Given to a weight of a shape that has next to none, such as an empty component's."""


SETTINGS = Settings()
