"""Hold a model's statistics over its subjects, such as ``weight.median()``, at the study's.

Without that, a subject's prediction would depend on who else is in the minibatch or the design.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._process import ONE_AT_A_TIME, seeded
from ...data import Trajectories
from ...model.params import belongs_to_module, scoped_params
from ...model.run import Model, Recorder
from ...model.subjects import Subjects

Statistics = dict[str, dict[str, Any]]
"""By the name of the call and its place in the run: its ``values``, and their ``form``."""

EXTREMES = ("max", "min", "amax", "amin")
_SUMMARIES = {*EXTREMES, "aminmax", "mean", "nanmean", "median", "nanmedian", "mode", "quantile"}
_SUMMARIES |= {"nanquantile", "std", "var", "std_mean", "var_mean"}
_REDUCTIONS = _SUMMARIES | {"sum", "nansum", "norm", "linalg_norm", "linalg_vector_norm", "one_hot"}
_LIBRARIES = ("pyro_localw2.", "torch.distributions", "pyro.distributions", "pyro.params")
_LARGEST = 4096


class Anchored:
    """A model whose statistics over subjects have the values that they had in its study."""

    def __init__(self, model: Model, statistics: Statistics) -> None:
        self.__wrapped__, self.statistics = model, statistics

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(_Calls(self.statistics), self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def anchored(model: Model, statistics: Statistics) -> Model:
    plain = model.__wrapped__ if isinstance(model, Anchored) else model
    return Anchored(plain, statistics) if statistics else plain


def _run(calls: "_Calls", model: Model, args: Any, kwargs: Any) -> Any:
    with calls:
        return model(*args, **kwargs)


class _Calls(TorchFunctionMode):
    """Names each reduction that the model's own code makes, and answers those that are held."""

    def __init__(self, held: Statistics) -> None:
        super().__init__()
        self.held, self.visits = held, Counter[tuple[Any, ...]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key = self.key(func.__name__)
        if key not in self.held:
            return func(*args, **(kwargs or {}))
        values, form = self.held[key]["values"], self.held[key]["form"]
        if form == "classes":
            return func(args[0], values)
        parts = [_like(x, args[0]) for x in values]
        kind = tuple if form == "tuple" else getattr(torch.return_types, form, None)
        return parts[0] if kind is None else kind(parts)

    def key(self, name: str) -> str | None:
        if name not in _REDUCTIONS:
            return None
        frame, place = sys._getframe(2), None  # noqa: SLF001 (the caller of the torch function)
        while frame.f_back is not None and frame.f_code is not _run.__code__:
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_LIBRARIES):
                return None
            if place is None and not module.startswith("torch."):
                place = name, frame.f_code, frame.f_lasti
            frame = frame.f_back
        if place is None:
            return None
        self.visits[place] += 1
        index = [x for x in self.visits if x[0] == name].index(place)
        return f"{name} {index}.{self.visits[place]}"


def _like(values: Any, given: Tensor) -> Tensor:
    whole = not torch.tensor(values).is_floating_point()
    dtype = None if whole or not given.is_floating_point() else given.dtype
    return torch.tensor(values, dtype=dtype, device=given.device)


class _Reduction(NamedTuple):
    shape: torch.Size
    """Of what was reduced."""
    of_times: bool
    result: dict[str, Any]


class _Watch(_Calls):
    """Follows what is computed from the arguments, to find its reductions."""

    def __init__(self, arguments: list[Any]) -> None:
        super().__init__({})
        self.data = {id(x): x for argument in arguments for x in _tensors_of(argument)}
        grids = (x.times if isinstance(x, Trajectories) else x for x in arguments)
        self.grids = [x for x in grids if isinstance(x, Tensor) and x.dim() == 1]
        self.timed = set(map(id, self.grids))
        self.read: set[int] = set()
        self.weights: dict[str, Tensor] = {}
        self.reductions: dict[str, _Reduction] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        key, result = self.key(name := func.__name__), func(*args, **(kwargs or {}))
        given = {id(x) for x in _flat([args, *(kwargs or {}).values()])} & self.data.keys()
        if not given:
            return result
        self.read |= given
        self.data |= {id(x): x for x in _flat([result])}
        self.timed |= set(map(id, _flat([result] if given & self.timed else [])))
        if key is None or not args or not isinstance(args[0], Tensor) or args[0].requires_grad:
            return result
        parts = list(_flat([result]))
        if name == "one_hot":
            if (args[1:2] or [(kwargs or {}).get("num_classes", -1)])[0] == -1:
                held = {"values": result.shape[-1], "form": "classes"}
                self.reductions[key] = _Reduction(args[0].shape, False, held)
        elif parts and (not parts[0].dim() or parts[0].numel() < min(args[0].numel(), _LARGEST)):
            held = {"values": [x.tolist() for x in parts], "form": type(result).__name__}
            of_times = parts[0].numel() == 1 and any(len(x) == args[0].numel() for x in self.grids)
            of_times = of_times and name in _SUMMARIES and id(args[0]) in self.timed
            self.reductions[key] = _Reduction(args[0].shape, of_times, held)
        return result


def _flat(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _flat(item)
        elif isinstance(item, Tensor):
            yield item


def _tensors_of(argument: Any) -> Iterator[Tensor]:
    if not isinstance(argument, Trajectories):
        return _flat([argument])
    parts = [x for x in (argument, argument.doses, *argument.varying.values()) if x is not None]
    fields = [y for x in parts for y in vars(x).values()]
    return _flat([argument.mask, *argument.covariates.values(), *fields])


def _watched(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any], seed: int) -> _Watch:
    watch = _Watch([*args, *kwargs.values()])
    with ONE_AT_A_TIME, seeded(seed), scoped_params(), poutine.block(), torch.enable_grad():
        nodes = Recorder(None).record(lambda: _run(watch, model, args, kwargs), (), {})
        params = {name: x["value"] for name, x in nodes.items() if x["type"] == "param"}
        watch.weights = {
            k: x.detach().clone() for k, x in params.items() if belongs_to_module(k, x)
        }
    return watch


class Habits(NamedTuple):
    statistics: Statistics
    read: list[str] | None
    """The covariates that the model reads, or None if it does not run."""
    weights: dict[str, Tensor]
    """Of its modules, as they are now."""


def habits_of(
    model: Model, everyone: Subjects, some: tuple[Any, ...], kwargs: dict[str, Any]
) -> Habits:
    """Only a model that reduces any data of ``some`` subjects is run on ``everyone``."""
    plain = anchored(model, {})
    habits = Habits(model.statistics if isinstance(model, Anchored) else {}, None, {})
    with suppress(Exception):  # the fit says what is wrong with a model
        first, named = _watched(plain, some, kwargs, 0), []
        if (table := Subjects.among(some).table) is not None:
            named = [*table.covariates.items(), *((k, x.values) for k, x in table.varying.items())]
        read = [name for name, x in named if id(x) in first.read]
        habits = habits._replace(read=read, weights=first.weights)
        if first.reductions and model is plain:
            habits = habits._replace(statistics=_statistics(model, everyone, kwargs))
    return habits


def _statistics(model: Model, everyone: Subjects, kwargs: dict[str, Any]) -> Statistics:
    """The reductions over subjects: no draw changes them, nor their shape a study twice as big."""
    more = everyone.take(torch.arange(everyone.count).repeat(2))
    runs = (everyone.args, 1), (everyone.args, 2), (more, 3)
    whole, again, larger = (_watched(model, x, kwargs, seed).reductions for x, seed in runs)
    statistics = Statistics()
    for key in (x for x in whole if x in larger and whole[x] == again.get(x)):
        one, other = (torch.tensor(x[key].result["values"]).shape for x in (whole, larger))
        if one == other and (whole[key].of_times or whole[key].shape != larger[key].shape):
            statistics[key] = whole[key].result
    return statistics
