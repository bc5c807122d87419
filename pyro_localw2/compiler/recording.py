"""Watch a run on real tensors, to learn its results as expressions for one subject at one time.

A tensor that depends on the marked inputs has an array of expressions, of its own shape but that
the axes of subjects and of times have length 1. All other tensors are data. The axes are told by
their lengths, so what is recorded has to be checked against the run itself.

The leaves have the bases ``"own"`` for the inputs, ``"state"`` for what a solver gave, and
``"shared"``, ``"subject"`` and ``"value"`` for numbers, ``(N,)`` data and ``(N, T)`` data.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .expression import ZERO, Expr, equal, load, where
from .operations import ELEMENTWISE, Untraceable, as_array, evaluate
from .rewriting import REWRITTEN
from .tracing import canonical

if TYPE_CHECKING:
    from .mapping import Inputs

ACTIVE: ContextVar["Recording | None"] = ContextVar("recording", default=None)

_MOST_UNROLLED = 256
_DESCRIBING = {"get", "dim", "size", "numel", "len", "is_floating_point", "is_complex"}
# Of these, only the first argument reaches the result.
_COPYING = {"to", "type_as", "double", "float", "cpu", "clone", "contiguous", "pos", "as_tensor"}
_EXPANDING = {"expand", "expand_as", "broadcast_to"}
_RESHAPING = {"reshape", "reshape_as", "view_as", "unsqueeze", "squeeze", "flatten", "unflatten"}
# These are right along any axis but those of subjects and times, whose length they would change.
_ALONG_AN_AXIS = {"getitem", "select", "unbind", "split", "movedim", "sum", "mean", "prod"}


class Recording(TorchFunctionMode):
    """Of a run on so many ``subjects`` and ``times``. ``solves`` is for solvers to add to."""

    def __init__(self, subjects: int, times: int) -> None:
        super().__init__()
        self.subjects, self.times, self.paused = subjects, times, False
        self.data: dict[str, list[Any]] = {"shared": [], "subject": [], "value": []}
        self.solves: list[Any] = []
        self.spoiled: str | None = None
        # By id: the tensor, which keeps that id its own, and its expressions or why it has none.
        self._known: dict[int, tuple[Tensor, np.ndarray | str]] = {}
        self._leaves: dict[tuple[str, bytes], Expr] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = ACTIVE.set(self)
        try:
            with self:
                yield
        finally:
            ACTIVE.reset(token)
        if self.spoiled:
            raise Untraceable(self.spoiled)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def mark(self, tensor: Tensor, expressions: np.ndarray) -> None:
        """From now on, follow what is computed from this tensor."""
        pairs = zip(expressions.shape, tensor.shape, strict=True)
        shape = [traced if real in (self.subjects, self.times) else real for traced, real in pairs]
        if math.prod(shape) > _MOST_UNROLLED:
            raise Untraceable(f"it makes a tensor of shape {tuple(tensor.shape)}")
        self._known[id(tensor)] = tensor, np.broadcast_to(expressions, shape)

    def expressions(self, x: Any, shape: Sequence[int], unrolled: Sequence[int] = ()) -> np.ndarray:
        """Of a tensor or a number that is broadcast to ``shape``.

        Where ``unrolled``, the shape of other expressions, is longer than 1, an axis is known to be
        neither that of the subjects nor that of the times.
        """
        if not isinstance(x, Tensor):
            self.data["shared"].append(float(x))
            return as_array(load("shared", len(self.data["shared"]) - 1))
        if id(x) in self._known:
            if isinstance(known := self._known[id(x)][1], str):
                raise Untraceable(known)
            return known
        unrolled = np.broadcast_shapes((1,) * len(shape), tuple(unrolled))
        free = [axis for axis, length in enumerate(unrolled) if length == 1]
        subject = next((axis for axis in free if shape[axis] == self.subjects), -1)
        time = next((axis for axis in free if shape[axis] == self.times and axis > subject), -1)
        with self.looking_away():
            array = x.detach().double().numpy().reshape((1,) * (len(shape) - x.dim()) + x.shape)
        sizes = [1 if axis in (subject, time) else size for axis, size in enumerate(array.shape)]
        if math.prod(sizes) > _MOST_UNROLLED:
            raise Untraceable(f"it uses data of shape {tuple(x.shape)}")
        lengths = [array.shape[axis] if axis >= 0 else 1 for axis in (subject, time)]
        named = [axis for axis in (subject, time) if axis >= 0]
        parts = np.moveaxis(array, named, range(-len(named), 0)).reshape(-1, *lengths)
        return as_array([self._leaf(part) for part in parts]).reshape(sizes)

    def by_channel(self, tensors: Sequence[Tensor]) -> tuple[Expr, ...]:
        """One for each channel of these ``(1, N, T, D)`` tensors."""
        subjects, times = self.subjects, self.times
        formulas = [self.expressions(x, (1, subjects, times, x.shape[3])) for x in tensors]
        if any(x.shape[:2] != (1, 1) for x in formulas):
            raise Untraceable("its subjects are taken one by one")
        columns: list[np.ndarray] = []
        for traced, real in zip(formulas, tensors, strict=True):
            columns += [*np.broadcast_to(traced[0, 0].T, (real.shape[3], traced.shape[2]))]
        # Where times are taken one by one, as with a value for each visit, each has a formula.
        clock = self.expressions(torch.arange(times), (subjects, times)).item
        return tuple(x[0] if len(x) == 1 else chosen(clock(), x) for x in columns)

    def inputs(self) -> "Inputs":
        """The data that its leaves read."""
        from .mapping import Inputs, varies_in_time  # imports numba

        if varies_in_time([x for solve in self.solves for x in solve.inputs]):
            raise Untraceable("a solve starts from the results of another")
        return Inputs(
            np.empty((0, 0)),
            np.hstack([np.empty((self.subjects, 0)), *self.data["subject"]]),
            np.dstack([np.empty((self.subjects, self.times, 0)), *self.data["value"]]),
            shared=np.array(self.data["shared"], np.float64),
        )

    def _leaf(self, part: np.ndarray) -> Expr:
        if part.size == 1:
            return self.expressions(part.item(), ()).item()
        base = "subject" if part.shape[1] == 1 else "value"
        part = np.broadcast_to(part, (self.subjects, part.shape[1])).copy()
        if (key := (base, part.tobytes())) not in self._leaves:
            self._leaves[key] = load(base, len(self.data[base]))
            self.data[base].append(part)
        return self._leaves[key]

    def _unrolled(self, operands: Sequence[Any]) -> tuple[int, ...]:
        followed = filter(self._follows, operands)
        return np.broadcast_shapes(*(self.expressions(x, ()).shape for x in followed))

    def _follows(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._follows, value))
        return id(value) in self._known

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(x, Tensor) for x in types):
            return NotImplemented  # such as `ByOccasion`, whose own calls are then seen
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.paused or not self._follows([args, *kwargs.values()]):
            return result
        name, reflected, in_place = canonical(func.__name__)
        results = result if isinstance(result, list | tuple) else [result]
        made = isinstance(result, Tensor) or name == "setitem"
        if made and name in REWRITTEN and not in_place and "out" not in kwargs:
            self._rewrite(name, args[::-1] if reflected else args, kwargs, result)
        elif in_place or "out" in kwargs or kwargs.get("inplace"):
            self.spoiled = "it writes into a tensor"
        elif not results or not all(isinstance(x, Tensor) for x in results):
            if name not in _DESCRIBING:
                self.spoiled = f"it takes a value out of torch, with {name}"
        else:
            try:
                outputs = self._results(name, args[::-1] if reflected else args, kwargs, results)
                for tensor, expressions in zip(results, outputs, strict=True):
                    if expressions is not None and tensor.numel():
                        self.mark(tensor, self._fitting(name, expressions, tensor))
            except Exception as reason:  # this matters only if a result is used
                why = str(reason) if isinstance(reason, Untraceable) else f"its {name} is unusual"
                self._known |= {id(x): (x, why) for x in results if id(x) not in self._known}
        return result

    def _rewrite(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Give the result the expressions of the same operation in simpler ones."""
        target = args[0] if name == "setitem" else result
        try:
            with self:
                twin = REWRITTEN[name](*args, **kwargs)
            self.mark(target, self.expressions(twin, twin.shape))
        except Exception as reason:  # this matters only if the result is used
            why = str(reason) if isinstance(reason, Untraceable) else f"its {name} is unusual"
            self._known[id(target)] = target, why
            if name == "setitem":  # it may have been written through a view
                self.spoiled = "it writes into a tensor"

    @staticmethod
    def _fitting(name: str, expressions: np.ndarray, tensor: Tensor) -> np.ndarray:
        truth = tensor.dtype == torch.bool and name not in (*_COPYING, "add", "sum")
        moved = name in _EXPANDING | _RESHAPING | {"getitem", "movedim", "long"}
        if not (tensor.is_floating_point() or truth or moved):
            raise Untraceable(f"its {name} gives {tensor.dtype}")
        return expressions.reshape((1,) * (tensor.dim() - expressions.ndim) + expressions.shape)

    def _results(
        self, name: str, args: Any, kwargs: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[np.ndarray | None]:
        """The expressions of each result, or None for one that is data."""
        shape = results[0].shape
        if name == "broadcast_tensors":
            return [self.expressions(x, shape) if self._follows(x) else None for x in args]
        if name.endswith("_like") or name.startswith("new_"):
            if self._follows([args[1:], *kwargs.values()]) or name.startswith("rand"):
                raise Untraceable(f"it calls {name}")
            return [None]
        if name in ELEMENTWISE:
            return [self._elementwise(name, args, kwargs, shape)]
        if name == "long":
            return [self._elementwise("trunc", args[:1], {}, shape)]
        if name == "getitem" and self._follows(args[1]) and _is_lookup(args[1]):
            return [self._looked_up(*args)]
        if name == "stack":
            unrolled = self._unrolled(args[0])
            given = np.broadcast_arrays(*(self.expressions(x, x.shape, unrolled) for x in args[0]))
            parts = [x.reshape((1,) * (len(shape) - 1 - x.ndim) + x.shape) for x in given]
            return [np.stack(parts, args[1] if len(args) > 1 else kwargs.get("dim", 0))]
        if name in _COPYING | _EXPANDING | _RESHAPING and not self._follows(args[0]):
            return [None]
        if name not in _COPYING | _EXPANDING | _RESHAPING | _ALONG_AN_AXIS:
            raise Untraceable(f"it calls {name}, which has no compiled form")
        if name in _ALONG_AN_AXIS:
            return self._along_an_axis(name, args, kwargs, results)
        source = self.expressions(args[0], args[0].shape)
        if name not in _RESHAPING:
            return [source]
        pairs = zip(args[0].shape, source.shape, strict=True)
        long = [(real, size) for real, size in pairs if real > 1]
        if [real for real, _ in long] != [real for real in shape if real > 1]:
            raise Untraceable(f"it merges or splits axes, with {name}")
        sizes = iter(long)
        return [source.reshape([next(sizes)[1] if real > 1 else 1 for real in shape])]

    def _elementwise(
        self, name: str, args: Any, kwargs: dict[str, Any], shape: Sequence[int]
    ) -> np.ndarray:
        unrolled = self._unrolled([*args, *kwargs.values()])

        def traced(x: Any) -> Any:
            return x if x is None or isinstance(x, str) else self.expressions(x, shape, unrolled)

        if name == "pow" and isinstance(args[1], int | float) and 2 * args[1] % 1 == 0:
            return evaluate(name, (traced(args[0]), as_array(args[1])), {})
        return evaluate(name, tuple(map(traced, args)), {k: traced(x) for k, x in kwargs.items()})

    def _looked_up(self, table: Tensor, index: Tensor) -> np.ndarray:
        """A value for each class."""
        if table.dim() != 1 or len(table) in (self.subjects, self.times):
            raise Untraceable("it indexes with a value that depends on the parameters")
        entries = self.expressions(table, table.shape)
        choices = self.expressions(index, index.shape)
        return as_array(np.frompyfunc(lambda x: chosen(x, entries), 1, 1)(choices))

    def _along_an_axis(
        self, name: str, args: Any, kwargs: dict[str, Any], results: Sequence[Tensor]
    ) -> Sequence[np.ndarray]:
        first, *others = args
        if self._follows([others, *kwargs.values()]):
            raise Untraceable("it indexes with a value that depends on the parameters")
        source = self.expressions(first, first.shape)
        if name == "getitem" and source.shape == first.shape[:1] and _is_lookup(others[0]):
            choices = self.expressions(others[0] % len(source), results[0].shape)
            return [as_array(np.frompyfunc(lambda x: chosen(x, source), 1, 1)(choices))]
        index = others[0] if name == "getitem" else ()
        for part in index if isinstance(index, tuple) else [index]:
            if not (part is None or part is Ellipsis or type(part) in (int, slice)):
                raise Untraceable("it indexes with a tensor or a list")
        parts = evaluate(name, (source, *others), kwargs)
        parts = parts if isinstance(parts, tuple) else (parts,)
        for expressions, tensor in zip(parts, results, strict=True):
            if _collapsed(expressions, tensor) != _collapsed(source, first):
                raise Untraceable(f"its {name} works across subjects or times")
        return parts


def _is_lookup(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)


def chosen(index: Expr, table: np.ndarray) -> Expr:
    return sum((where(equal(index, i), x, 0) for i, x in enumerate(table)), ZERO)


def _collapsed(expressions: np.ndarray, tensor: Tensor) -> list[int]:
    """The lengths of the axes along which one expression serves."""
    return [
        real for traced, real in zip(expressions.shape, tensor.shape, strict=True) if traced != real
    ]
