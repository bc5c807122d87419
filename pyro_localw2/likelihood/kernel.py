"""The native route: a recorded run of the model as compiled code, with its exact derivatives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyro
import torch
from numpy import ndarray as Array
from pyro import poutine
from torch import Tensor

from .._kernels import thread_count
from .._process import seeded
from ..compiler.expression import ZERO, load, rows
from ..compiler.mapping import Inputs, Mapped
from ..compiler.operations import Untraceable, as_array
from ..compiler.recording import Recording
from ..compiler.slopes import slopes_of, stacked, steady_terms
from ..dynamics.ode.compiled import Replay
from ..model.outcomes import class_probabilities
from .running import Reading, Runner
from .terms import Broad, Columns, other_terms, value_terms

_VALUES_PER_CALL = 200_000
"""The states of more would leave the processor's cache."""
_KEPT = 2**23
"""Values of the last solves."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """What `Runner.read` gives, for one combination of classes.

    The first ``shared`` loads are the shared values, and the next two are those of `Broad`.
    """

    solves: list[Replay]
    outputs: dict[bool, Mapped]
    """With or without the broad component: the density, and the fields of `Columns`."""
    data: Inputs
    units: Array
    _solved: dict[tuple, tuple[Array, Array]] = field(default_factory=dict)

    def read(
        self, subjects: Array, points: Array, shared: Array, broad: Broad, described: bool = False
    ) -> Reading:
        outputs = self.outputs[bool(broad.share)]
        outputs, still = outputs if described else Mapped(outputs.totals), ((),) * len(self.solves)
        each = [self._run(outputs, x, still) for x in self._chunks(subjects, points, shared, broad)]
        density, groups = (_joined([x[i] for x in each], i) for i in (0, 1))
        columns = zip(Columns._fields, groups, strict=False)
        shaped = {name: x.reshape(*points.shape[:2], *x.shape[1:]) for name, x in columns}
        return shaped | {"density": density.reshape(points.shape[:2])}

    def scored(
        self, subjects: Array, points: Array, shared: Array, broad: Broad, used: tuple[int, ...]
    ) -> Reading:
        """The density, and its ``(R, K, len(used))`` ``gradient`` in those shared values."""
        inputs = tuple((x.size, x.inputs) for x in self.solves)
        density = self.outputs[bool(broad.share)].totals[0]
        leaves = tuple(load("shared", i) for i in used)
        slopes, each = slopes_of(density, inputs, points.shape[2], leaves), []
        for given in self._chunks(subjects, points, shared, broad):
            totals = self._run(slopes.summed, given, slopes.moving)[0]
            each.append((totals[:, 0], slopes.gradient(given, totals) * self.units[[*used]]))
        values, gradient = (_joined(x, 0) for x in zip(*each, strict=True))
        shape = points.shape[:2]
        return {"density": values.reshape(shape), "gradient": gradient.reshape(*shape, -1)}

    def steady(self, subjects: Array, points: Array, shared: Array) -> Array:
        """``(R, K, ...)``: all that the solves and the measurements take of a point."""
        solved_from = [x for solve in self.solves for x in solve.inputs]
        outputs = Mapped((*steady_terms(self.outputs[False].totals[0]), *solved_from))
        steady = _joined(
            [outputs(given)[0] for given in self._chunks(subjects, points, shared, Broad())], 0
        )
        return steady.reshape(*points.shape[:2], -1)

    def _chunks(self, subjects: Array, points: Array, shared: Array, broad: Broad) -> list[Inputs]:
        constants = self.data.shared.copy()
        constants[: len(shared) + 2] = *(shared * self.units), *broad
        subjects = subjects.repeat(points.shape[1])
        own = np.ascontiguousarray(points).reshape(len(subjects), points.shape[2])
        most = max(1, _VALUES_PER_CALL * thread_count() // self.data.value.shape[1])
        parts = (slice(first, first + most) for first in range(0, len(own), most))
        return [
            Inputs(own[x], self.data.subject, shared=constants, rows=subjects[x]) for x in parts
        ]

    def _run(
        self, outputs: Mapped, given: Inputs, moving: tuple[tuple[int, ...], ...]
    ) -> tuple[Array, Array]:
        pairs = zip(self.solves, moving, strict=True)
        solved = [self._solve(solve, given, own) for solve, own in pairs]
        if solved:
            given = given._replace(state=stacked([x for x, _ in solved]))
        totals, groups = outputs(given._replace(value=self.data.value))
        good = np.logical_and.reduce([np.isfinite(totals[:, 0]), *(x == 0 for _, x in solved)])
        totals[~good, 0] = -np.inf
        return totals, groups

    def _solve(self, solve: Replay, given: Inputs, moving: tuple[int, ...]) -> tuple[Array, Array]:
        """The last few are kept, since a change of the noise leaves them as they are."""
        values = Mapped(solve.inputs)(given)[0]
        if (key := (id(solve), moving, values.tobytes(), given.rows.tobytes())) not in self._solved:
            while len(self._solved) > 16 or sum(x.size for x, _ in self._solved.values()) > _KEPT:
                del self._solved[next(iter(self._solved))]
            self._solved[key] = solve(values, given.rows, moving)
        return self._solved[key]


def _joined(parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def compile_kernels(runner: Runner) -> list[Kernel]:
    """One for each combination of classes, checked against the model; or `Untraceable`."""
    layout, count, kernels = runner.layout, len(runner.bound), []
    classes = any(class_probabilities(x.base) is not None for x in runner.bound.plain.sites)
    with seeded(0), poutine.block(), torch.no_grad(), pyro.validation_enabled(False):
        points = torch.randn(count, 3, layout.size, dtype=torch.float64) / 2
        shared = runner.shared.read() + torch.randn(len(runner.shared)).numpy() / 10
        for combination in range(len(layout.labels)):
            kernels.append(_record(runner, points[None, :, 0].clone(), combination))
            given = points[:, 1:].numpy(), shared, Broad(0.01, 2.0), True
            subjects = np.arange(count)
            plain = runner.read(subjects * len(layout.labels) + combination, *given)
            if not _agrees(kernels[-1].read(subjects, *given), plain, classes):
                raise Untraceable("its recording gives other values than the model does")
    return kernels


def _record(runner: Runner, point: Tensor, combination: int) -> Kernel:
    bound, layout, shared = runner.bound, runner.layout, runner.shared
    subjects, times = len(bound), bound.plain.sites[0].measured.shape[1]
    recording, used, broad = Recording(subjects, times), 0, torch.tensor([0.5, 1.0])
    recording.data["shared"] += [0.0] * (len(shared) + 2)
    if layout.size:
        recording.mark(point, as_array(rows("own", 0, layout.size)).reshape(1, 1, -1))
    for leaf in (*shared.leaves, broad):
        recording.mark(leaf, as_array(rows("shared", used, leaf.numel())).reshape(leaf.shape))
        used += leaf.numel()
    with recording.watching():
        values = {k: x for each in layout.populations for k, x in each.shared_values().items()}
        own, volume = layout.values(point, np.full((1, 1), combination))
        run = bound.run(runner.fixed | values, own)
        for site in run.sites:
            if isinstance(site.until, Tensor) or site.unrecorded or site.measured.shape[1] != times:
                raise Untraceable(f"site {site.name!r} has a rule on states, or its own times")
        by_broad = {
            x is broad: [value_terms(run, s, x, True) for s in run.sites] for x in (None, broad)
        }
        others = [torch.as_tensor(volume), *other_terms(run, layout.drawn, runner.subjects)]

    by_channel = recording.by_channel
    steady, outputs = [recording.expressions(x, (1, subjects)) for x in others], {}
    if any(x.size != 1 for x in steady):
        raise Untraceable("its subjects are taken one by one")
    for tolerant, each in by_broad.items():
        density = sum(by_channel([terms for terms, _ in each]), ZERO)
        density += sum((x.item() for x in steady), ZERO) * (1 / times)
        columns = [x[0] for _, x in each] + [axis for _, x in each for axis in x[1:]]
        outputs[tolerant] = Mapped((density,), tuple(map(by_channel, zip(*columns, strict=True))))
    return Kernel(recording.solves, outputs, recording.inputs(), shared.units)


@np.errstate(all="ignore")
def _agrees(native: Reading, plain: Reading, classes: bool) -> bool:
    """Up to the rounding of a model in single precision, wherever that model gives a number.

    The logarithm of a rare class's probability has no digit left there.
    """
    counted = native["weight"] > 0
    sound = (plain["scale"] > 1e-15) & (abs(plain["gap"]) < 1e6 * plain["scale"])
    sound &= np.isfinite(plain["scale"]) & (plain["density"] > -np.inf)[..., None, None]
    whole = (sound | ~counted).all((2, 3)) & np.isfinite(plain["density"])
    whole &= (plain["density"] > -10) | (not classes)
    room = plain["scale"] + abs(plain["gap"])
    checks = [(name, room, sound & counted) for name in ("gap", "scale")]
    checks += [("density", abs(plain["density"]) + room[0, 0].size, whole)]
    close = (abs(native[k] - plain[k])[where] <= 1e-3 * x[where] for k, x, where in checks)
    return bool(np.isfinite(plain["density"]).any()) and all(x.all() for x in close)
