"""Machine code on disk, under the hash of all that it follows from. A fault only costs a compile.

A kernel is sought in the user's cache, and then among those that were built with the package.
Those also come as LLVM's bitcode, from which another processor gets its own code within a second.
"""

import gc
import hashlib
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core import event
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from ._files import atomically

BUILT = Path(__file__).with_name("_built")
_RELATIVE_IMPORT = re.compile(rb"^from (\.+)([\w.]*) import ([\w, ]*)", re.MULTILINE)
# What a cache without a usable folder raises: the second, where there is no home folder.
_NO_CACHE = (OSError, RuntimeError)


def _file(key: str, suffix: str, folder: Path | None) -> Path:
    if not (place := folder or os.environ.get("PYRO_LOCALW2_CACHE")):
        from platformdirs import user_cache_path

        place = user_cache_path("pyro_localw2")
    return Path(place).expanduser() / (hashlib.sha256(key.encode()).hexdigest() + suffix)


def read(key: str, suffix: str, folder: Path | None = None) -> bytes | None:
    """The stored code, unless it is missing or damaged: running that would crash the process."""
    try:
        stored = _file(key, suffix, folder).read_bytes()
    except _NO_CACHE:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def write(key: str, suffix: str, code: bytes, folder: Path | None = None) -> None:
    with suppress(*_NO_CACHE):  # the next process then compiles again
        path = _file(key, suffix, folder)
        path.parent.mkdir(mode=0o755 if folder else 0o700, parents=True, exist_ok=True)
        atomically(path, lambda file: file.write(hashlib.sha256(code).digest() + code))


@cache
def _source_digest(first: Path) -> str:
    """Of a file and of all that it imports from the package, which its kernels may call."""
    files, digest = [first], hashlib.sha256()
    for file in files:
        digest.update(text := file.read_bytes())
        for dots, module, names in _RELATIVE_IMPORT.findall(text):
            base = file.parents[len(dots) - 1].joinpath(*module.decode().split("."))
            named = [base, *(base / name for name in re.findall(r"\w+", names.decode()))]
            imported = [x.with_suffix(".py") for x in named if x.with_suffix(".py").is_file()]
            files += [x for x in imported if x not in files]
    return digest.hexdigest()


class KernelCache(NullCache):
    """In place of numba's own, which knows only the kernel's file and the time it was written."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def _keys(self, signature: Any, codegen: Any) -> tuple[str, str]:
        """For any processor of this kind, and for this one."""
        code, (triple, *processor) = self.function.__code__, codegen.magic_tuple()
        versions = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag
        place = code.co_name, code.co_firstlineno, _source_digest(Path(code.co_filename))
        arguments = [*map(str, getattr(signature, "args", signature))]
        kind = repr((versions, place, arguments, triple.partition("-")[0], sys.platform))
        return kind, repr((kind, triple, processor))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):  # there is no source file
            codegen = target_context.codegen()
            kind, own = self._keys(sig, codegen)
            stored = read(own, ".kernel") or read(own, ".kernel", BUILT)
            if stored is None and (portable := read(kind, ".bitcode", BUILT)):
                (name, _, bitcode), *rest = pickle.loads(portable)
                code = codegen._tm.emit_object(llvm.parse_bitcode(bitcode))  # noqa: SLF001
                write(own, ".kernel", stored := dumps(((name, "object", (code, bitcode)), *rest)))
            if stored is not None:
                if b"NRT_" in stored:  # numba's runtime, which takes a third of a second to start
                    target_context.refresh()
                return CompileResult._rebuild(target_context, *pickle.loads(stored))  # noqa: SLF001
        return None

    def save_overload(self, sig: Any, cres: Any, folder: Path | None = None) -> None:
        with suppress(OSError):
            kind, own = self._keys(sig, cres.codegen)
            library, *rest = cres._reduce()  # noqa: SLF001
            write(own, ".kernel", dumps((library, *rest)), folder)
            if folder is not None:
                write(
                    kind, ".bitcode", dumps((cres.library.serialize_using_bitcode(), *rest)), folder
                )


class _Compiling(event.Listener):
    """Says when one of our kernels compiles, and holds the garbage collector meanwhile.

    With torch's objects to go through, the collector would take a tenth of the time.
    """

    def __init__(self, announce: Callable[[], None]) -> None:
        self.announce, self.resume = announce, list[bool]()

    def on_start(self, started: Any) -> None:
        ours = (
            started.data["dispatcher"]
            .py_func.__globals__.get("__name__", "")
            .startswith(__package__)
        )
        self.resume.append(ours and gc.isenabled())
        if ours:
            gc.disable()
            self.announce()

    def on_end(self, ended: Any) -> None:
        if self.resume.pop():
            gc.enable()


def watch_compiles(announce: Callable[[], None]) -> None:
    event.register("numba:compile", _Compiling(announce))
