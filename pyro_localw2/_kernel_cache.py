"""numba's disk cache, in a form whose faults only cost a compile."""

import hashlib
import pickle
from contextlib import suppress
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code would crash the process, or compute something else."""

    def reduce(self, cres: Any) -> tuple[bytes, bytes]:
        stored = dumps(super().reduce(cres))
        return hashlib.sha256(stored).digest(), stored

    def rebuild(self, target_context: Any, payload: tuple[bytes, bytes]) -> Any:
        digest, stored = payload
        if hashlib.sha256(stored).digest() != digest:
            return None
        return super().rebuild(target_context, pickle.loads(stored))


class KernelCache(FunctionCache):
    _impl_class = _Checksummed

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # a damaged pickle can raise nearly anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that cannot be replaced
            super().save_overload(sig, data)
