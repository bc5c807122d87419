"""What a model can reach, so that a change to any of it between two steps is seen."""

import operator
from collections import deque
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_MOST_SEEN, _MOST_ITEMS, _MOST_ELEMENTS = 500, 128, 2**17
_LIBRARIES = {"builtins", "torch", "pyro", "numpy", __name__.partition(".")[0]}
_PLAIN = {type(None), float, int, bool, str}


class Surroundings:
    """The roots, and then their items, attributes, closures and globals, nearest first.

    Attributes:
        objects, numbers: Those that count by their identity, and by their value.
        contents: The bytes of tensors and arrays, but of no weight, which a replay reads afresh.
    """

    def __init__(self, *roots: Any) -> None:
        self.objects, self.numbers, self.contents = list[Any](), list[Any](), list[Any]()
        self._names, self._spaces = {"forward": None, "__call__": None}, dict[Any, int]()
        waiting, seen, done = [*roots], set[int](), 0
        while done < len(waiting):
            x, done = waiting[done], done + 1
            if type(x) in _PLAIN or isinstance(x, np.generic):
                self.numbers.append(x)
            else:
                if not isinstance(x, tuple | list | dict | MethodType):
                    self.objects.append(x)
                if id(x) not in seen:
                    seen.add(id(x))
                    reached = self._reached(x)
                    room = _MOST_ITEMS if len(waiting) < _MOST_SEEN else 0
                    waiting += reached[:room]
                    self.numbers += [y for y in reached[room:_MOST_ELEMENTS] if type(y) in _PLAIN]
            if done == len(waiting) < _MOST_SEEN:
                waiting += self._named()

    def _reached(self, x: Any) -> list[Any]:
        if isinstance(x, Tensor | np.ndarray):
            self.contents.append(_contents(x))
            return []
        if isinstance(x, tuple | list | set | deque):
            return [*x]
        if isinstance(x, dict):
            return [y for item in x.items() for y in item]
        if isinstance(x, FunctionType):
            names = _names_in(x.__code__) if _is_users(x.__module__) else {}
            self._names |= names
            captured = [x.__globals__[name] for name in names if name in x.__globals__]
            for cell in x.__closure__ or ():
                with suppress(ValueError):  # it is not filled yet
                    captured.append(cell.cell_contents)
            return [*captured, x.__defaults__, x.__kwdefaults__, vars(x)]
        if isinstance(x, MethodType):
            return [x.__self__, x.__func__]
        if isinstance(x, partial):
            return [x.func, *x.args, *x.keywords.values()]
        if isinstance(x, ModuleType):
            self._spaces |= {x: 0} if _is_users(x.__name__) else {}
            return []
        bases = (x if isinstance(x, type) else type(x)).__mro__
        kinds = [kind for kind in bases if _is_users(kind.__module__)]
        for kind in kinds:
            self._spaces.setdefault(kind, 0)
        if isinstance(x, type):
            return []
        slots = [getattr(x, name, None) for kind in kinds for name in _slots_of(kind)]
        return slots + [y for name, y in getattr(x, "__dict__", {}).items() if name != "_derived"]

    def _named(self) -> list[Any]:
        """Of modules and classes, only what some function names. Each is given once."""
        names, members = [*self._names], []
        for space, known in self._spaces.items():
            members += [vars(space)[x] for x in names[known:] if x in vars(space)]
            self._spaces[space] = len(names)
        return members

    def has_objects_of(self, other: "Surroundings") -> bool:
        same = len(self.objects) == len(other.objects)
        return same and all(map(operator.is_, self.objects, other.objects))

    def __eq__(self, other: Any) -> bool:
        same = other is not None and self.has_objects_of(other)
        return same and (self.numbers, self.contents) == (other.numbers, other.contents)


def _contents(x: Tensor | np.ndarray) -> Any:
    """Torch counts its own writes, but none through NumPy or ``.data``."""
    if isinstance(x, np.ndarray):
        return (x if x.size <= _MOST_ELEMENTS else x.flat[:: x.size // 1024]).tobytes()
    if x.requires_grad:
        return None
    with suppress(TypeError, RuntimeError):  # NumPy has no such dtype or layout
        if x.is_cpu and x.numel() <= _MOST_ELEMENTS:
            return x.numpy().tobytes()
    return x.is_inference() or x._version  # noqa: SLF001


@cache
def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


@lru_cache(maxsize=256)
def _slots_of(kind: type) -> list[str]:
    members = vars(kind).items() if "__slots__" in vars(kind) else ()
    return [name for name, x in members if isinstance(x, MemberDescriptorType)]


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> dict[str, None]:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return dict.fromkeys([*code.co_names, *(name for x in inner for name in _names_in(x))])
