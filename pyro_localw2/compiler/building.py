"""Compile the kernels of a usual fit, for the types that their annotations give, into ``_built``.

Building the package runs this file, and so can whoever has changed a kernel or numba's version.
It needs numba alone.
"""

import shutil
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, get_args, get_origin

PACKAGE = Path(__file__).resolve().parents[1]
_TRANSPORT = "compression", "pairs", "solver", "splitting", "viewing"
_MODULES = ["compiler.mapping", "dynamics.ode.kernels.lanes", "dynamics.ode.kernels.adjoint"]
_MODULES += [f"transport.kernels.{name}" for name in _TRANSPORT]


def _type_of(hint: Any, precision: str) -> Any:
    from numba import types

    if get_origin(hint) is Annotated:
        _, element, axes = get_args(hint)
        return types.Array(getattr(types, precision if element == "float" else element), axes, "C")
    if get_origin(hint) is tuple or hasattr(hint, "_fields"):
        fields = get_args(hint) or hint.__annotations__.values()
        kinds = [_type_of(x, precision) for x in fields]
        return types.BaseTuple.from_types(kinds, None if get_args(hint) else hint)
    return {int: types.int64, float: types.float64, bool: types.boolean}[hint]


def declared() -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each kernel that Python calls, with each signature that its annotations allow."""
    for name in _MODULES:
        module = import_module(f"{PACKAGE.name}.{name}")
        for kernel in vars(module).values():
            options = getattr(kernel, "targetoptions", {})
            if not options or options.get("no_cpython_wrapper"):
                continue
            hints = [x for name, x in kernel.py_func.__annotations__.items() if name != "return"]
            for signature in {tuple(_type_of(x, y) for x in hints) for y in ("float32", "float64")}:
                yield kernel, signature


def build() -> None:
    for file in PACKAGE.rglob("__init__.py"):  # these would import torch
        name = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(file.parent)]
    stored = import_module(f"{PACKAGE.name}._kernel_cache")
    shutil.rmtree(stored.BUILT, ignore_errors=True)
    for kernel, signature in declared():
        kernel._cache = stored.NullCache()  # noqa: SLF001 (what it holds has no portable form)
        kernel.compile(signature)
        result = kernel.overloads[signature]
        stored.KernelCache(kernel.py_func).save_overload(signature, result, stored.BUILT)


if __name__ == "__main__":
    build()
