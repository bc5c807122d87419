"""Some subjects' likelihoods on one rule's nodes around each mode, with scores and information.

With ``w`` the nodes' posterior weights and ``s`` the joint density's gradient, a subject's score is
``E_w[s]``, and its information is ``-E_w[ds] - Cov_w(s)`` (Louis, J. R. Stat. Soc. B 44, 1982).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy import ndarray as Array

from ..settings import SETTINGS
from .joint import IMPOSSIBLE
from .modes import Patches, cholesky, climb, distinct, firsts, flipped, times
from .moves import along, flow, moves_of
from .parameters import Parameters
from .rules import Rule, rotations, rule_at

_AT_ONCE = 2**22
_MOST_THIN = 3
_BY_PATCH = ("points", "base", "slopes", "moves")


@dataclass(frozen=True, eq=False)
class Integral:
    """Over the subjects that the patches cover, on the rule of this ``level``.

    Attributes:
        patches: With the roots that take the rule's nodes to the ``(R, K, d)`` ``points``.
        base: ``(R, K)`` log weights, which lack only the population's density.
        slopes: ``(R, K, m)``, the data's gradient in the shared values.
        moving: Which of those act by their ``moves``, and have their scores as slopes.
        thin: The population's axes of which the data say little.
    """

    at: Parameters
    patches: Patches
    level: int
    thin: tuple[int, ...]
    rule: Rule
    moving: Array
    moves: Array
    points: Array
    base: Array
    slopes: Array

    @staticmethod
    def of(
        at: Parameters,
        patches: Patches,
        level: int = 0,
        thin: tuple[int, ...] = (),
        rule: Rule | None = None,
    ) -> "Integral":
        """By default on the level's own rule. Axes that were ``thin`` stay so."""
        size = patches.mean.shape[1]
        # In the axes in which the population is a standard Normal.
        precision = at.quadratic(patches.unit, patches.mean)[2]
        whitener = flipped(cholesky(precision[:, ::-1, ::-1]))[:, ::-1, ::-1]
        root = whitener @ patches.root
        learned = np.sqrt(np.square(1 - np.square(root).sum(2).clip(max=1)).mean(0))
        weak = [int(i) for i in np.argsort(learned) if learned[i] < SETTINGS.thin]
        new = (i for i in weak if i < at.joint.layout.width and i not in thin)
        # Along such an axis a move's score is the noisier one, and the data's own is taken.
        moving = at.joint.moving[at.used]
        moves = moves_of(at.joint, patches.unit, patches.mean, at.shared, at.used[moving])
        sizes = np.square(whitener[:, None] @ moves).sum((0, 3))
        moving[moving] = sound = sizes[:, weak].sum(1) <= 1e-3 * sizes.sum(1)
        if level and not rule and rule_at(size, 0).exact < size:
            thin = (*thin, *new)[:_MOST_THIN]
        order = [*thin, *(i for i in range(size) if i not in thin)]
        rule = rule or rule_at(size, level, len(thin))
        root = cholesky(root[:, order] @ flipped(root[:, order]))
        if rule.exact < size:
            turns = rotations(size - rule.exact, len(at.joint) * at.joint.classes)[patches.unit]
            root[:, :, rule.exact :] = root[:, :, rule.exact :] @ turns
        patches = patches._replace(root=np.linalg.solve(whitener[:, order], root))
        given = rule, moving, moves[:, sound]
        return Integral(at, patches, level, thin, *given, *_evaluated(at, patches, *given))

    @cached_property
    def subjects(self) -> Array:
        return self.patches.unit[self._heads] // self.at.joint.classes

    @cached_property
    def _heads(self) -> Array:
        return firsts(self.patches.unit // self.at.joint.classes)

    @cached_property
    def owner(self) -> Array:
        """The place in `subjects` of each patch."""
        return np.searchsorted(self.subjects, self.patches.unit // self.at.joint.classes)

    @property
    def counts(self) -> Array:
        """How often each subject counts."""
        return self.at.joint.weights[self.subjects]

    @cached_property
    def _weighed(self) -> tuple[Array, Array, Array]:
        logs = self.base + self.at.log_prob(self.patches.unit, self.points)
        logs = np.where(logs > 2 * IMPOSSIBLE, logs, 2 * IMPOSSIBLE)
        top = logs.max(1)
        within = np.exp(logs - top[:, None])
        total = within.sum(1)
        log_mass = top + np.log(total)
        return np.logaddexp.reduceat(log_mass, self._heads), log_mass, within / total[:, None]

    @property
    def terms(self) -> Array:
        """Each subject's log-likelihood."""
        return self._weighed[0]

    @cached_property
    def shares(self) -> Array:
        """Of each patch in its subject's posterior."""
        return np.exp(self._weighed[1] - self.terms[self.owner])

    @cached_property
    def weights(self) -> Array:
        """``(R, K)``: of each node in its subject's posterior."""
        return self._weighed[2] * self.shares[:, None]

    def by_subject(self, values: Array) -> Array:
        return values if len(values) == len(self._heads) else np.add.reduceat(values, self._heads)

    @property
    def variances(self) -> Array:
        """Of the `terms`, were Sobol's points independent. A product rule has no random error."""
        excess = self.weights - self.shares[:, None] * self.rule.weights
        return self.by_subject(np.square(excess).sum(1)) * (self.rule.exact < self.points.shape[2])

    @property
    def means(self) -> Array:
        """``(n, d)``: of the posteriors, less those of the population."""
        centre = self.at.gaussians(self.patches.unit).merged().mean[:, 0].numpy()
        return self.by_subject(
            (self.weights[:, None] @ self.points)[:, 0] - self.shares[:, None] * centre
        )

    @cached_property
    def scores(self) -> Array:
        """``(n, P)``: the gradient of each of the `terms`."""
        own = self.at.mean_scores(self.patches.unit, self.points, self.weights)
        return self.by_subject(np.hstack([own, (self.weights[:, None] @ self.slopes)[:, 0]]))

    def information(self, steps: Array, carry: Array) -> Array:
        """Minus the Hessian, where a shared value's column is the change of the score over a step.

        One may move the posteriors by many of their SDs, so that the two terms of Louis's identity
        nearly cancel. For those the nodes are carried along.
        """
        own, size = len(self.at.free), self.scores.shape[1]
        matrix, score = np.zeros((size, size)), self.counts @ self.scores
        cheap = np.concatenate([np.ones(own, bool), self.moving])
        if by_autograd := self._autograd_serves():  # so that its gap from differences cancels
            score[~cheap] = self._autograd_score()
        for index in np.flatnonzero(~self.moving).tolist():
            step = np.eye(1, size, own + index)[0] * steps[index]
            at = self.at.moved(step)
            patches = self._carried(step[own:]) if carry[index] else self.patches
            given = self.rule, self.moving, self._moves_at(at)
            at_nodes = _evaluated(at, patches, *given, scored=not by_autograd)
            there = Integral(at, patches, self.level, self.thin, *given, *at_nodes)
            moved = self.counts @ there.scores
            if by_autograd:
                moved[~cheap] = there._autograd_score()
            matrix[own + index] = (score - moved) / steps[index]
        matrix[cheap] = matrix.T[cheap]
        if cheap.any():
            matrix[np.ix_(cheap, cheap)] = self._louis(self.scores[:, cheap], steps)
        return (matrix + matrix.T) / 2

    def _autograd_serves(self) -> bool:
        """Where differences would take two runs for each shared value, and it agrees with them."""
        joint, few = self.at.joint, (~self.moving).sum() < 3
        if few or joint.kernels or joint.runner.filter or not joint.bound.divisible:
            return False
        scores = self.scores[:, len(self.at.free) :][:, ~self.moving]
        gaps = abs(self._autograd_score() - self.counts @ scores)
        return bool((gaps < 3e-3 * np.linalg.norm(scores, axis=0)).all())

    def _autograd_score(self) -> Array:
        at, weights = self.at, self.weights * self.counts[self.owner, None]
        gradient = at.joint.runner.gradient(
            self.patches.unit, self.points, at.shared, at.joint.broad, weights
        )
        return gradient[at.used[~self.moving]]

    def _moves_at(self, at: Parameters) -> Array:
        return moves_of(
            at.joint, self.patches.unit, self.patches.mean, at.shared, at.used[self.moving]
        )

    def _louis(self, scores: Array, steps: Array) -> Array:
        """For the weights and the moves, which need no solve."""
        at, unit, (own, size) = self.at, self.patches.unit, (len(self.at.free), scores.shape[1])
        weights, score = self.weights * self.counts[self.owner, None], self.counts @ scores
        matrix, axes = np.zeros((size, size)), np.eye(len(at.vector))
        for index in range(own):
            moved = at.moved(1e-6 * axes[index]).mean_scores(unit, self.points, weights).sum(0)
            matrix[index, :own] = (score[:own] - moved) / 1e-6
        for row, index in enumerate(np.flatnonzero(self.moving).tolist()):
            length = steps[index] * (0.05 if at.joint.kernels else 0.3)
            there = at.moved(length * axes[own + index])
            points = self.points + length * along(self.moves[:, row], self.points)
            moved = _move_scores(there, unit, points, self._moves_at(there))
            moved = [there.mean_scores(unit, points, weights).sum(0), np.tensordot(weights, moved)]
            matrix[own + row] = (score - np.concatenate(moved)) / length
        matrix[:own, own:] = matrix[own:, :own].T
        matrix += scores.T * self.counts @ scores
        for rows in np.array_split(np.arange(len(unit)), 1 + weights.size * size // _AT_ONCE):
            slopes = self.slopes[rows][..., self.moving]
            each = np.concatenate([at.node_scores(unit[rows], self.points[rows]), slopes], 2)
            matrix -= (each * weights[rows, :, None]).reshape(-1, size).T @ each.reshape(-1, size)
            if self.rule.exact < self.points.shape[2]:
                projection, missed = self.rule.fourth_moments
                squares, mass = projection @ each, weights[rows].sum(1)[:, None, None]
                matrix -= (missed @ squares * mass).reshape(-1, size).T @ squares.reshape(-1, size)
        return matrix

    def _response(self, step: Array, small: bool = False) -> tuple[Array, Array]:
        """How each patch's mean and covariance change with the shared values, in its own axes.

        Sobol's points miss part of the third and fourth moments. The square of such an error would
        add to the information, so the slopes' linear part is taken out; and for a ``small`` step,
        whose patches need not stay sound for long, the rest is made good.
        """
        within, nodes, size = self._weighed[2], self.rule.nodes, self.points.shape[2]
        slopes, random = self.slopes @ (step * ~self.moving), self.rule.exact < size
        centred = nodes - (within @ nodes)[:, None]
        weighted = flipped(centred * within[..., None])
        shift = times(weighted, slopes)
        if random:
            linear = np.linalg.solve(weighted @ centred + 1e-3 * np.eye(size), shift[..., None])
            slopes = slopes - (centred @ linear)[..., 0]
        stretch = weighted * (slopes - (within * slopes).sum(1, keepdims=True))[:, None] @ centred
        if random and small:
            (projection, missed), (i, j) = self.rule.fourth_moments, np.tril_indices(size)
            more = (slopes - slopes @ self.rule.weights[:, None]) @ (missed @ projection).T
            stretch[:, i, j] = stretch[:, j, i] = stretch[:, i, j] + more * np.sqrt(1 + (i == j))
        return shift, stretch

    def _carried(self, step: Array) -> Patches:
        """The patches after a small step in the shared values."""
        (shift, stretch), (_, mean, root, _) = self._response(step, small=True), self.patches
        return self.patches._replace(mean=mean + times(root, shift), root=root + root @ stretch / 2)

    def moved(self, at: Parameters, step: Array, scored: bool = True) -> "Integral":
        """After any step. The patches follow as they would if all were Gaussian, or else climb."""
        (unit, mean, root, _), shared = self.patches, step[len(at.free) :]
        shift, stretch = self._response(shared)
        # Else a heavy node would stay so, and the optimiser would chase it.
        if self.level and (poor := self.efficiency < SETTINGS.efficient / 4).any():
            fitted, keep = self.adapted(), ~poor[:, None]
            mean = np.where(keep, mean, fitted.mean)
            root = np.where(keep[..., None], root, fitted.root)
            stretch = stretch * keep[..., None]

        def prior(at: Parameters) -> tuple[Array, Array]:
            _, gradient, precision = at.quadratic(unit, mean)
            return times(flipped(root), gradient), flipped(root) @ precision @ root

        before, way = prior(self.at), shared[self.moving]
        if way.any():
            carry = flow(np.tensordot(way, self._moves_at(self.at.moved(step / 2)), (0, 1)))
            mean, root = along(carry, mean[:, None])[:, 0], carry[..., 1:] @ root
        after = prior(at)
        change = after[1] - before[1] - stretch
        values, axes = np.linalg.eigh(np.eye(mean.shape[1]) + change.clip(-1e12, 1e12))
        half = axes * values.clip(0.1)[:, None] ** -0.5
        shift = times(half @ flipped(half), shift + after[0] - before[0])
        patches = Patches(unit, mean + times(root, shift), root @ half, self._weighed[1])
        far = np.square(shift).sum(1) > SETTINGS.follows**2 * (abs(way).max(initial=0) < 0.7)
        if self.level == 0:
            patches = distinct(climb(at, patches, 8))
        elif far.any():
            patches = patches._replace(log_mass=patches.log_mass.copy())
            for field, new in zip(patches, climb(at, patches.take(far), 8), strict=True):
                field[far] = new
        at = at if scored else replace(at, used=at.used[:0], pull=None)
        return Integral.of(at, patches, self.level, self.thin)

    def reweighed(self, at: Parameters) -> "Integral":
        if len(at.used):
            return replace(self, at=at)
        slopes, moving, moves = self.slopes[..., :0], self.moving[:0], self.moves[:, :0]
        return replace(self, at=at, slopes=slopes, moving=moving, moves=moves)

    def take(self, rows: Array) -> "Integral":
        arrays = {name: getattr(self, name)[rows] for name in _BY_PATCH}
        return replace(self, patches=self.patches.take(rows), **arrays)

    @staticmethod
    def merged(parts: list["Integral"]) -> list["Integral"]:
        """As one, if they are on one rule."""
        if len(parts) == 1 or any(
            x.rule is not parts[0].rule or (x.moving != parts[0].moving).any() for x in parts
        ):
            return parts
        patches = Patches(*map(np.concatenate, zip(*(x.patches for x in parts), strict=True)))
        arrays: dict = {k: np.concatenate([getattr(x, k) for x in parts]) for k in _BY_PATCH}
        return [
            replace(parts[0], patches=patches, **arrays).take(patches.unit.argsort(kind="stable"))
        ]

    @property
    def efficiency(self) -> Array:
        """Each patch's effective nodes, as a share of what they would be were it exact."""
        return np.square(self.rule.weights).sum() / np.square(self._weighed[2]).sum(1)

    def adapted(self) -> Patches:
        """Patches with the moments that the nodes show, as far as enough of those have weight."""
        (unit, mean, root, _), within, nodes = self.patches, self._weighed[2], self.rule.nodes
        size, centre = nodes.shape[1], within @ nodes
        spread = nodes.T * within[:, None] @ nodes - centre[:, :, None] * centre[:, None]
        effective = 1 / np.square(within).sum(1)[:, None, None]
        # What a patch was counts as a few nodes, unless the rule has hardly more itself.
        doubt = (size + 1) * (1 - self.efficiency.clip(max=0.98))[:, None, None]
        spread = (effective * spread + doubt * np.eye(size)) / (effective + doubt)
        return Patches(unit, mean + times(root, centre), root @ cholesky(spread), self._weighed[1])


def _move_scores(at: Parameters, unit: Array, points: Array, moves: Array) -> Array:
    gradient, each = at.gradient(unit, points), moves.swapaxes(0, 1)
    traces = np.trace(moves[..., 1:], axis1=2, axis2=3)[:, None]
    if not at.joint.stretching:
        return gradient @ flipped(moves[..., 0])
    return traces + np.stack(
        [np.einsum("rkd,rkd->rk", gradient, along(x, points)) for x in each], 2
    )


def _evaluated(
    at: Parameters, patches: Patches, rule: Rule, moving: Array, moves: Array, scored: bool = True
) -> tuple[Array, Array, Array]:
    points = patches.mean[:, None] + rule.nodes @ flipped(patches.root)
    slopes, others = np.zeros((*points.shape[:2], len(moving))), ~moving & scored
    density, slopes[..., others] = at.joint.scored(patches.unit, points, at.shared, at.used[others])
    if moving.any():
        slopes[..., moving] = _move_scores(at, patches.unit, points, moves)
    volume = np.linalg.slogdet(patches.root)[1]
    base = density.clip(IMPOSSIBLE) + rule.log_volumes + volume[:, None]
    return points, base + _log_partition(patches, points, volume), slopes


def _log_partition(patches: Patches, points: Array, volume: Array) -> Array | float:
    """Where a unit has several patches, each takes its own share of the integrand at a point."""
    heads = firsts(patches.unit)
    if len(heads) == len(points):
        return 0.0
    sizes = np.diff(heads, append=len(points))
    head, size, rows = heads.repeat(sizes), sizes.repeat(sizes), np.arange(len(points))
    top = np.maximum.reduceat(patches.log_mass, heads).repeat(sizes)
    height = (patches.log_mass - top).clip(-30) - volume
    inverse, own = np.linalg.inv(patches.root), np.zeros(points.shape[:2])
    total = np.where(size[:, None] > 1, -np.inf, own)
    for slot in range(sizes.max()):
        some = rows[size > max(slot, 1)]
        other = head[some] + slot
        white = (points[some] - patches.mean[other, None]) @ flipped(inverse[other])
        term = height[other, None] - np.einsum("rkd,rkd->rk", white, white) / 2
        total[some] = np.logaddexp(total[some], term)
        own[some[other == some]] = term[other == some]
    return own - total


def settled(integral: Integral, rounds: int) -> Patches:
    """Its patches, adapted until each subject's are efficient. No gradient is needed for that.

    Where they stay poor, as on a bent ridge, each is split in three along its longest axis
    (Cappé et al., Stat. Comput. 18, 2008).
    """
    at, done = replace(integral.at, used=integral.at.used[:0]), []
    for turn in range(rounds):
        patches, squares = integral.adapted(), np.square(integral.shares)
        efficiency = integral.by_subject(squares) / integral.by_subject(
            squares / integral.efficiency
        )
        poor = ((efficiency < SETTINGS.efficient) & (integral.terms > IMPOSSIBLE / 2))[
            integral.owner
        ]
        done.append(patches.take(~poor))
        patches = patches.take(poor)
        if not poor.any():
            break
        if turn == 1 and integral.rule.exact < integral.points.shape[2]:
            few = np.bincount(integral.owner)[integral.owner][poor] <= 2
            patches = Patches.joined(patches.take(~few), *_split(patches.take(few)))
        if turn < rounds - 1:
            integral = Integral.of(at, patches, integral.level, integral.thin, integral.rule)
    return Patches.joined(*done, patches)


def _split(patches: Patches) -> list[Patches]:
    unit, mean, root, log_mass = patches
    spread = root @ flipped(root)
    variances, axes = np.linalg.eigh(spread)
    longest = axes[..., -1:] * np.sqrt(variances[:, None, -1:])
    root = cholesky(spread - 0.6 * longest @ flipped(longest))
    return [
        Patches(unit, mean + x * longest[..., 0], root, log_mass - 0.7 - x * x / 2)
        for x in (-1.1, 0.0, 1.1)
    ]
