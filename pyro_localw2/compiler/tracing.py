"""Run a user's function on stand-ins for tensors, to learn what it computes.

The function is run on every solve, so a changed closure can never be missed. That is cheap because
an operation seen before is one dictionary look-up. Numbers and tensors that the function captured
become inputs, so new values need no new code.

A write in place reaches whatever shares the tensor's memory, as in torch. Where that sharing
depends on a dtype or a layout, and the difference could be seen, the function is not compiled.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import layout
from .expression import COMPARISONS, ZERO, Expr, as_expr, rows
from .operations import ELEMENTWISE, REARRANGING, SYNONYMS, Untraceable, as_array, evaluate

BUILDERS = (torch.tensor, torch.as_tensor, torch.asarray)
RANDOM = ("rand", "normal", "bernoulli", "poisson", "uniform", "multinomial")
_LEAKS = ("__float__", "item", "tolist", "numpy", "__array__")
_VIEWS = frozenset(
    "chunk diagonal expand expand_as movedim narrow permute select split squeeze t transpose "  # noqa: SIM905
    "unbind unflatten unsqueeze view_as".split()
)
_MAYBE_VIEWS = frozenset(
    ("broadcast_tensors", "detach", "flatten", "reshape", "reshape_as", "tensor")
)
_DESCRIBING = ("__get__", "__len__", "dim", "size", "numel", "is_floating_point")
_TESTS = {*COMPARISONS, "gt", "ge", "and", "or", "invert", "isnan", "isinf", "isfinite"}
_KEEPING_DTYPE = REARRANGING | {"add", "mul", "where", "maximum", "minimum", "max", "min"}
_MOST_CAPTURED = 100_000
_MOST_WEIGHTS = 500
"""A larger network takes many seconds to compile, and then runs no faster than in torch."""


class Node:
    """An array of expressions. Operations are remembered, so equal code gives the same node."""

    __slots__ = ("__weakref__", "array", "boolean")

    def __init__(self, array: np.ndarray, boolean: bool = False) -> None:
        self.array, self.boolean = array, boolean

    @property
    def elements(self) -> list[Expr]:
        return list(self.array.flat)


@lru_cache(maxsize=1 << 14)
def _leaf(base: str, first: int, shape: tuple[int, ...] = (), used: bytes | None = None) -> Node:
    array = as_array(rows(base, first, int(np.prod(shape))))
    if used is not None:
        array[~np.frombuffer(used, bool)] = ZERO
    return Node(array.reshape(shape))


@cache
def _constant(value: float) -> Node:
    return Node(as_array(as_expr(value)))


def _thaw(key: Any) -> Any:
    if isinstance(key, Node):
        return key.array
    if not isinstance(key, tuple):
        return key
    kind, *items = key
    if kind is Tensor:
        return torch.tensor(items[2], dtype=items[0]).reshape(items[1])
    return slice(*items) if kind is slice else kind(map(_thaw, items))


@lru_cache(maxsize=1 << 16)
def _operation(name: str, args: tuple[Any, ...], kwargs: tuple[Any, ...] = ()) -> Any:
    flags = [node.boolean for node in _nodes_in((args, kwargs))]
    boolean = name in _TESTS or (name in _KEEPING_DTYPE and all(flags))
    if name == "setitem" and flags[0] and not boolean:
        raise Untraceable("it writes numbers into booleans")
    name = "or" if name == "add" and boolean else name  # in torch, True + True is True
    result = evaluate(name, tuple(map(_thaw, args)), {key: _thaw(value) for key, value in kwargs})
    if isinstance(result, tuple):
        return tuple(Node(part, boolean) for part in result)
    return Node(result, boolean)


def _nodes_in(key: Any) -> Iterator[Node]:
    if isinstance(key, Node):
        yield key
    elif isinstance(key, tuple):
        for item in key:
            yield from _nodes_in(item)


class _View(NamedTuple):
    """The operation that gives a view of a tensor, and which of its results that view is."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[Any, ...] = ()
    part: int | None = None

    def of(self, whole: Node) -> Node:
        result = _operation(self.name, (whole, *self.args), self.kwargs)
        return result if self.part is None else result[self.part]


@lru_cache(maxsize=1 << 14)
def _written_through(whole: Node, view: _View, values: Node) -> Node:
    places = [x.value[1] for x in view.of(_leaf("place", 0, whole.array.shape)).elements]
    if len(set(places)) < len(places):
        raise Untraceable("it writes into an expanded tensor")
    array = whole.array.copy()
    array.flat[places] = values.array.ravel()
    return Node(array, whole.boolean)


def _gives_view(index: Any) -> bool:
    """Of an index's key. A list or a tensor copies, unless that tensor is one integer."""
    if not isinstance(index, tuple) or index[0] is slice:
        return True
    if index[0] is Tensor:
        return index[1] != torch.bool and index[2] == ()
    return index[0] is tuple and all(map(_gives_view, index[1:]))


def _index_key(index: Any) -> Any:
    if isinstance(index, Proxy):
        raise Untraceable("it indexes with a value that depends on the state, time or args")
    if isinstance(index, tuple | list):
        return (type(index), *map(_index_key, index))
    if isinstance(index, slice):
        return (slice, index.start, index.stop, index.step)
    if isinstance(index, Tensor | np.ndarray):
        index = torch.as_tensor(index)
        return (Tensor, index.dtype, tuple(index.shape), tuple(index.flatten().tolist()))
    return (Tensor, torch.bool, (), (index,)) if isinstance(index, bool) else index


@lru_cache(maxsize=1024)
def canonical(name: str) -> tuple[str, bool, bool]:
    """The operation behind a method's name; is it reflected, and does it work in place?"""
    special, bare = name.startswith("__"), name.strip("_").removeprefix("special_")
    reflected = special and bare.startswith("r")
    in_place = bare.startswith("i") and bare != "invert" if special else name.endswith("_")
    bare = bare[1:] if special and (reflected or in_place) else bare
    return SYNONYMS.get(bare, bare), reflected, in_place


class Tracer(TorchFunctionMode):
    """Traces the functions of one solve, and collects the values that they capture."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device = dtype, device
        self.shared: list[float] = []
        self.weights = 0  # of the layers met so far
        self.trainable: dict[int, tuple[Tensor, int]] = {}  # by id: a tensor, and where it starts
        self.captured: list[Tensor] = []
        self.written: dict[int, tuple[Tensor, Proxy]] = {}  # by memory: tensors written into

    def trace(self, function: Callable[..., Any], size: int, args: Sequence[Any]) -> Node:
        """What ``function(t, state, *args)`` returns. Each tensor in args takes an input row."""
        inputs = iter(range(layout.INPUTS, layout.INPUTS + len(args)))
        stand_ins = [
            Proxy(self, _leaf("work", next(inputs))) if isinstance(arg, Tensor) else arg
            for arg in args
        ]
        time, state = _leaf("work", layout.CLOCK), _leaf("a", 0, (size,))
        with self:
            result = function(Proxy(self, time), Proxy(self, state), *stand_ins)
        key = self.key(result, numbers=True)
        if not isinstance(key, Node | tuple):
            raise Untraceable(f"it returns {type(result).__name__}")
        return key if isinstance(key, Node) else _operation("tensor", (key,))

    def key(self, value: Any, numbers: bool) -> Any:
        """A hashable form of an operand. With ``numbers``, a number is data and not a setting."""
        if type(value) is Proxy:
            return value.node
        if isinstance(value, float | int | np.number):
            if not numbers:
                return value
            self.shared.append(float(value))
            return _leaf("shared", len(self.shared) - 1)
        if isinstance(value, Tensor):
            return self._stand_in(value).node if self._is_traced(value) else self._capture(value)
        if isinstance(value, np.ndarray):
            plain = value.dtype != object
            return self._capture(torch.tensor(value)) if plain else self.key(value.tolist(), True)
        if isinstance(value, list | tuple):
            kind = list if isinstance(value, list) else tuple
            return (kind, *[self.key(item, numbers) for item in value])
        return value

    def _capture(self, tensor: Tensor) -> Node:
        first, shape = len(self.shared), tuple(tensor.shape)
        if id(tensor) in self.trainable:
            return _leaf("shared", self.trainable[id(tensor)][1], shape)
        if tensor.is_complex() or tensor.numel() > _MOST_CAPTURED:
            raise Untraceable(f"it captures a {tensor.dtype} tensor of shape {shape}")
        values = tensor.detach().reshape(-1).tolist()
        self.shared += values
        self.captured.append(tensor)
        if tensor.dtype == torch.bool:
            flags = _leaf("shared", first, shape, bytes(values) if len(shape) > 1 else None)
            return _operation("ne", (flags, _constant(0)))
        if tensor.requires_grad and torch.is_grad_enabled():
            self.trainable[id(tensor)] = (tensor, first)
        elif len(shape) > 1:  # a banded or diagonal operator costs only its non-zero entries
            return _leaf("shared", first, shape, bytes(map(bool, values)))
        return _leaf("shared", first, shape)

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        """Trace one operation."""
        if name in ("max", "min") and len(args) == 2 and not isinstance(args[1], int):
            name += "imum"
        if name == "linear":
            self.weights += args[1].numel()
            if self.weights > _MOST_WEIGHTS:
                raise Untraceable(f"its layers have more than {_MOST_WEIGHTS} weights")
        numbers = name in ELEMENTWISE or name == "tensor"
        if name == "getitem":
            keys = (self.key(args[0], True), _index_key(args[1]))
        elif name == "pow" and isinstance(args[1], int | float) and 2 * args[1] % 1 == 0:
            keys = (self.key(args[0], True), _constant(args[1]))
        else:
            keys = tuple([self.key(arg, numbers) for arg in args])  # type: ignore[assignment]
        named = tuple((k, self.key(v, numbers)) for k, v in kwargs.items()) if kwargs else ()
        result = _operation(name, keys, named)
        view = name in _VIEWS or (name == "getitem" and _gives_view(keys[1]))
        shares = view or (name in _MAYBE_VIEWS and isinstance(args[0], Proxy | Tensor))
        proxies = []
        for part, node in [(None, result)] if type(result) is Node else enumerate(result):
            proxies.append(Proxy(self, node))
            if shares:
                whole = self._stand_in(args[part or 0 if name == "broadcast_tensors" else 0])
                proxies[-1].share(whole, _View(name, keys[1:], named, part) if view else None)
        return proxies[0] if type(result) is Node else tuple(proxies)

    def _stand_in(self, tensor: "Proxy | Tensor") -> "Proxy":
        """From here on, every real tensor in this memory is read and written as a stand-in."""
        if isinstance(tensor, Proxy):
            return tensor
        with torch._C.DisableTorchFunction():  # noqa: SLF001 (or this look would be traced too)
            return self._of_memory(tensor)

    def _of_memory(self, tensor: Tensor) -> "Proxy":
        if (memory := _memory(tensor)) not in self.written:
            whole = tensor if tensor._base is None else tensor._base  # noqa: SLF001 (no public name)
            self.written[memory] = whole, Proxy(self, self._capture(whole))
        whole, proxy = self.written[memory]
        if tensor is whole:
            return proxy
        offset = int(tensor.storage_offset()) - int(whole.storage_offset())
        if not whole.is_contiguous() or offset < 0 or whole.requires_grad > tensor.requires_grad:
            raise Untraceable("it writes into a tensor that shares its memory with another")
        places = torch.arange(whole.numel()).as_strided(tensor.shape, tensor.stride(), offset)
        for view in (_View("flatten", ()), _View("getitem", (_index_key(places),))):
            proxy = Proxy(self, view.of(proxy.node)).share(proxy, view)
        return proxy

    def assign(self, target: "Proxy | Tensor", index: Any, value: Any) -> None:
        if isinstance(target, Tensor) and not target.is_floating_point():
            raise Untraceable(f"it writes into a tensor of {target.dtype}")
        proxy = self._stand_in(target)
        proxy.write(_operation("setitem", (proxy.node, _index_key(index), self.key(value, True))))

    def method(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace a torch function or tensor method, given its name."""
        operation, reflected, in_place = canonical(name)
        if operation == "setitem":
            return self.assign(*args)
        if operation == "new_tensor":
            return self.call("tensor", args[1:2]).clone()
        if operation in ("to", "type_as", "double", "float", "contiguous", "clone"):
            if not self._is_traced(args[0]):
                return args[0]
            return getattr(self._stand_in(args[0]), operation)(*args[1:], **kwargs)
        if in_place and operation in ("copy", "fill", "zero"):
            result = args[1] if len(args) > 1 else 0.0
        else:
            result = self.call(operation, args[::-1] if reflected else args, kwargs)
        if not (in_place or kwargs.get("inplace")):
            return result
        if operation in REARRANGING:
            raise Untraceable(f"it changes a tensor's shape in place, with {name}")
        self.assign(args[0], ..., result)
        return args[0]

    def _is_traced(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self._is_traced, value))
        if self.written and isinstance(value, Tensor):
            return _memory(value) in self.written
        return isinstance(value, Proxy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if func in BUILDERS and args and (self._is_traced(args[0]) or holds_tensor(args[0])):
            return self.call("tensor", args[:1])
        if Proxy in types or (
            (self.written or name == "new_tensor")
            and name not in _DESCRIBING
            and self._is_traced([args, *kwargs.values()])
        ):
            return self.method(name, args, kwargs)
        if name.startswith(RANDOM):
            raise RandomFunction(name)
        if drops_gradient(name, args):
            raise Untraceable("it turns a captured tensor into a plain number")
        return func(*args, **kwargs)


def _memory(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():  # noqa: SLF001
        return tensor.untyped_storage().data_ptr() or id(tensor)


def drops_gradient(name: str, args: Sequence[Any]) -> bool:
    return name in _LEAKS and args[0].requires_grad and torch.is_grad_enabled()


class RandomFunction(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The function draws random numbers (it calls {name}), so it has no solution. Draw "
            "parameters outside it and pass them in args, or give solve_sde a diffusion."
        )


def holds_tensor(items: Any) -> bool:
    nested = isinstance(items, list | tuple)
    return nested and any(isinstance(item, Tensor) or holds_tensor(item) for item in items)


class Proxy:
    """Stands in for a tensor of one subject.

    It may share the memory of a ``whole``: as its ``view``, or with no view only perhaps.
    """

    __slots__ = ("held", "seen", "tracer", "view", "whole")
    requires_grad = False

    def __init__(self, tracer: Tracer, node: Node) -> None:
        self.tracer = tracer
        self.held: Node | None = node
        self.whole: Proxy | None = None

    def share(self, whole: "Proxy", view: _View | None) -> "Proxy":
        self.whole, self.view, self.seen = whole, view, whole.node
        return self

    @property
    def node(self) -> Node:
        """What it holds now, after all writes into its memory."""
        if self.whole is not None and (now := self.whole.node) is not self.seen:
            self.held, self.seen = self.view.of(now) if self.view else None, now
        if self.held is None:
            raise Untraceable("it writes into a tensor that may share its memory with another")
        return self.held

    def write(self, node: Node | None) -> None:
        """None leaves its content unknown, so that it must not be read again."""
        if self.whole is not None and self.view is not None:
            self.whole.write(node and _written_through(self.whole.node, self.view, node))
            return
        if self.whole is not None:
            self.whole.write(None)
        self.held, self.whole = node, None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Its presence makes torch accept a proxy; the tracer gets the call first while it runs.
        raise Untraceable("it keeps a value from an earlier call")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise Untraceable(f"it calls numpy.{ufunc.__name__}.{method}")
        return self.tracer.method(ufunc.__name__, args, {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.tracer.method(name, (self, *args), kwargs)

    shape = property(lambda self: torch.Size(self.node.array.shape))
    ndim = property(lambda self: self.node.array.ndim)
    dtype = property(lambda self: self.tracer.dtype)
    device = property(lambda self: self.tracer.device)
    T = property(lambda self: self.permute(*reversed(range(self.ndim))) if self.ndim else self)
    mT = property(lambda self: self.transpose(-1, -2))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.node.array.ndim

    def numel(self) -> int:
        return self.node.array.size

    def to(self, *args: Any, **kwargs: Any) -> "Proxy":
        for target in (*args, *kwargs.values()):
            dtype = getattr(target, "dtype", target)
            if isinstance(dtype, torch.dtype) and not dtype.is_floating_point:
                raise Untraceable(f"it converts a value to {dtype}")
        if self.node.boolean:
            return Proxy(self.tracer, _operation("mul", (self.node, _constant(1))))
        return self.contiguous()

    def clone(self, **_: Any) -> "Proxy":
        return Proxy(self.tracer, self.node)

    def contiguous(self, **_: Any) -> "Proxy":
        return self.clone().share(self, None)

    double = float = type_as = to

    def where(self, condition: Any, other: Any) -> Any:
        return self.tracer.call("where", (condition, self, other))

    def new_zeros(self, *shape: Any, **_: Any) -> "Proxy":
        return self.tracer.call("zeros_like", (torch.zeros(*shape),))

    new_empty = new_zeros

    def new_ones(self, *shape: Any, **_: Any) -> "Proxy":
        return self.tracer.call("ones_like", (torch.zeros(*shape),))

    def __len__(self) -> int:
        return len(self.node.array)

    def __iter__(self) -> Iterator["Proxy"]:
        return iter(self.tracer.call("unbind", (self,)))

    def __getitem__(self, index: Any) -> "Proxy":
        return self.tracer.call("getitem", (self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.assign(self, index, value)

    def __pos__(self) -> "Proxy":
        return self

    def __bool__(self) -> NoReturn:
        raise Untraceable("it branches in Python on the state, time or args (use torch.where)")

    def item(self) -> NoReturn:
        raise Untraceable("it turns a tensor into a Python number (use torch functions, not math)")

    __float__ = __int__ = __index__ = tolist = item


def _operator(method: str) -> Callable[..., Any]:
    name, reflected, in_place = canonical(method)
    if in_place:
        return lambda *args: args[0].tracer.method(method, args, {})
    if reflected:
        return lambda self, other: self.tracer.call(name, (other, self))
    return lambda *args: args[0].tracer.call(name, args)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    for _kind in ("", "r") if _name == "matmul" else ("", "r", "i"):
        setattr(Proxy, f"__{_kind}{_name}__", _operator(f"__{_kind}{_name}__"))
for _name in ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Proxy, f"__{_name}__", _operator(f"__{_name}__"))
