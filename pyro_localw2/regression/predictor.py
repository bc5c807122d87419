"""A cohort's outcome, learned from labelled cohorts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from .._process import default_device, seeded
from ..analysis.arguments import check_count
from ..population.intervals import check_level
from .cohorts import MARGIN, Cohorts, UnlikeTrainingError, labelled, padded, refuse
from .features import Designs, Scales
from .networks import Moments, SetNetwork, Standardiser, check_pooling, conformal, train
from .reading import Reader
from .trained import Trained

if TYPE_CHECKING:
    from pandas import DataFrame

_FOLDS = 5
"""Each network leaves out one fold, whose errors give the intervals. Their mean is the answer."""
_FEWEST = 20
"""Cohorts. With fewer, the held-out errors cannot give a 95% interval."""
_HIDDEN, _BATCH, _DECAY = 32, 32, 0.3
"""Small and firmly shrunk, since labelled cohorts are few."""
_SIZES = 2.0
"""A cohort may be smaller or larger than all of the training's by this factor."""
_LEAST_ODD = 6.0
"""In SDs between cohorts. A few dozen cohorts do not show how long the tails are."""
_MOST_SUBJECTS = 128
"""Of a cohort in one step. Fresh ones each time keep the network from learning them by heart."""


class Predictor(Trained):
    """What `train_predictor` returns. Call it on cohorts."""

    kind = "predictor"

    def networks(self) -> nn.Module:
        inputs, outputs = self.layout["inputs"], len(self.layout["outcomes"])
        folds = [
            SetNetwork(inputs, outputs, self.layout["pooling"], _HIDDEN, 4) for _ in range(_FOLDS)
        ]
        parts = {"outcomes": Standardiser(outputs), "moments": Standardiser(2 * inputs)}
        modules = nn.ModuleDict({"folds": nn.ModuleList(folds), **parts})
        modules.register_buffer("errors", torch.zeros(self.layout["cohorts"], outputs))
        modules.register_buffer("oddest", torch.zeros(()))
        return modules

    @property
    def error(self) -> dict[str, float]:
        """Each outcome's root mean square error, on cohorts that were held out of the training."""
        errors = self.modules.get_buffer("errors").square().mean(0).sqrt()
        return dict(zip(self.layout["outcomes"], errors.tolist(), strict=True))

    def __call__(
        self, cohorts: Cohorts, *, level: float = 0.9, unlike: str = "raise"
    ) -> "DataFrame":
        import pandas as pd

        check_level(level)
        given, names = labelled(cohorts), self.layout["outcomes"]
        net: Any = self.modules
        estimates = {label: np.full(len(names), np.nan) for label in given}
        with default_device("cpu"), torch.no_grad():
            sets, reasons = self.reader.read_all(given)
            for label, rows in sets.items():
                one = padded([rows])
                if _oddness(net.moments, *one) > MARGIN * net.oddest:
                    reasons[label] = "its values lie far from those of every training cohort"
                    continue
                mean = torch.cat([fold(*one) for fold in net.folds]).mean(0)
                estimates[label] = (mean * net.outcomes.scale + net.outcomes.centre).numpy()
        refuse(reasons, unlike)
        estimate = np.stack(list(estimates.values()), dtype=float)
        reach = conformal(net.errors, level).numpy()
        columns = {"estimate": estimate, "low": estimate - reach, "high": estimate + reach}
        index = [(label, name) for label in given for name in names]
        return pd.DataFrame(
            {name: x.ravel() for name, x in columns.items()},
            pd.MultiIndex.from_tuples(index, names=["cohort", "outcome"]),
        )

    def __repr__(self) -> str:
        errors = ", ".join(f"{name} {value:.3g}" for name, value in self.error.items())
        return f"Predictor({self.layout['cohorts']} cohorts, held-out error: {errors})"


def train_predictor(
    cohorts: Cohorts,
    outcomes: Any,
    *,
    pooling: str = "mean",
    steps: int = 600,
    seed: int | None = None,
) -> Predictor:
    """Learn a number of each cohort from its trajectories. It needs no model.

    ``predictor(cohorts, level=0.9, unlike="raise")`` then gives a table with a row for each
    cohort and outcome, and the columns ``estimate``, ``low`` and ``high``.

    Args:
        cohorts: A list or a dict of at least 20 `Trajectories`, with equally many times.
        outcomes: A number for each cohort, in their order, or a dict or a table of such columns.
            With a dict of cohorts, the rows of a table are matched by label.
        pooling: ``"mean"``, or ``"attention"``, which can single out a few subjects.
        steps: Of each of five networks.
        seed: Makes the result repeatable, and leaves the global random state alone.
    """
    check_pooling(pooling)
    check_count("steps", steps, 1)
    given = labelled(cohorts)
    if len(given) < _FEWEST:
        raise ValueError(f"There are {len(given)} cohorts, and a regression needs {_FEWEST}.")
    names, targets = _outcomes(outcomes, list(given), isinstance(cohorts, Mapping))
    with seeded(seed), default_device("cpu"), torch.no_grad():
        reader = _reader(list(given.values()))
        sets, reasons = reader.read_all(given)
        refuse(reasons, "raise")
        rows, counts = padded(list(sets.values()))
        layout = {"inputs": rows.shape[2], "outcomes": names, "cohorts": len(rows)}
        predictor = Predictor(reader, layout | {"pooling": pooling})
        net: Any = predictor.modules
        net.outcomes.learn(targets)
        net.moments.learn(torch.cat(Moments.of(rows, counts)[:2], 1))
        # The largest is left out, since one odd cohort in the training must not excuse all others.
        net.oddest = _oddness(net.moments, rows, counts).topk(2).values[1].clamp(min=_LEAST_ODD)
        targets, order = net.outcomes(targets), torch.randperm(len(rows))
        for fold, held in zip(net.folds, order.tensor_split(_FOLDS), strict=True):
            _train_fold(fold, rows, counts, targets, held, steps)
            net.errors[held] = (fold(rows[held], counts[held]) - targets[held]) * net.outcomes.scale
    return predictor


def _train_fold(
    network: SetNetwork, rows: Tensor, counts: Tensor, targets: Tensor, held: Tensor, steps: int
) -> None:
    used = torch.ones(len(rows)).index_fill(0, held, 0).nonzero()[:, 0]
    network.prepare(rows[used], counts[used])

    def loss() -> Tensor:
        some = used[torch.randint(len(used), (_BATCH,))]
        # A bootstrap of each cohort, which has the outcome that the cohort has.
        size = min(rows.shape[1], _MOST_SUBJECTS)
        index = (torch.rand(_BATCH, size) * counts[some, None]).long()
        output = network(rows[some[:, None], index], counts[some].clamp(max=size))
        return (output - targets[some]).square().mean()

    def held_out() -> Tensor:
        return (network(rows[held], counts[held]) - targets[held]).square().mean()

    for _ in train(network, loss, held_out, steps, _DECAY):
        pass


def _oddness(standard: nn.Module, rows: Tensor, counts: Tensor) -> Tensor:
    return standard(torch.cat(Moments.of(rows, counts)[:2], 1)).abs().amax(1)


def _reader(cohorts: list[Any]) -> Reader:
    if len(shapes := {(x.values.shape[1], x.channels) for x in cohorts}) > 1:
        raise ValueError(
            f"The cohorts differ in their number of times or their channels: {sorted(shapes)}. Put "
            "them on one grid, with NaN in the gaps."
        )
    try:
        designs = Designs.of(cohorts)
    except UnlikeTrainingError as error:
        raise ValueError(f"A cohort is not laid out as the others are: {error}.") from None
    values = torch.cat([x.values.detach().cpu() for x in cohorts])
    scales = Scales.of(values[~values.isnan().flatten(1).all(1)])
    sizes = [max(2, min(map(len, cohorts)) / _SIZES), max(map(len, cohorts)) * _SIZES]
    return Reader(designs, scales, list(cohorts[0].channels), sizes, near=False)


def _outcomes(outcomes: Any, labels: list[Any], by_label: bool) -> tuple[list[str], Tensor]:
    import pandas as pd

    if isinstance(outcomes, Mapping) and set(outcomes) == set(labels):
        outcomes = pd.Series(outcomes).loc[labels]
    if isinstance(outcomes, pd.Series | pd.DataFrame) and by_label:
        outcomes = outcomes.reindex(labels)
    if not isinstance(outcomes, Mapping | pd.DataFrame):
        array = np.asarray(outcomes)
        outcomes = {"outcome": array}
        if array.ndim == 2 and array.size:
            outcomes = {f"outcome[{index}]": x for index, x in enumerate(array.T)}
    arrays = {str(name): np.asarray(outcomes[name]) for name in outcomes}
    for name, x in arrays.items():
        if x.shape != (len(labels),) or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
            raise ValueError(
                f"{name} must be one finite number for each of the {len(labels)} cohorts. Code a "
                "class as 0 or 1, and leave out cohorts that have no outcome."
            )
    return list(arrays), torch.tensor(np.stack(list(arrays.values()), 1), dtype=torch.float32)
