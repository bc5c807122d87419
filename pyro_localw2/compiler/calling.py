"""Call generated programs from numba kernels, and kernels from each other."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.types.function_type import CompileResultWAP
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from .._kernels import kernel

entry = kernel()
# What only kernels call is cached as part of them.
_INNER: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner: Any = numba.njit(error_model="numpy", **_INNER)
inlined: Any = numba.njit(error_model="numpy", forceinline=True, **_INNER)
# For what few models need. It is compiled by `address_of`, and reached through `call`.
optional = kernel(no_cpython_wrapper=True, no_cfunc_wrapper=False)


class _Reference(types.Type):
    """A pointer to a named tuple, with its fields. The tuple itself is passed field by field."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"&{target.instance_class.__name__}")

    @property
    def key(self) -> Any:
        return self.target


register_model(_Reference)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, kind: Any, name: str) -> Any:  # type: ignore[override]
        return dict(zip(kind.target.fields, kind.target, strict=True)).get(name)


@lower_getattr_generic(_Reference)
def _field(context: Any, builder: Any, kind: _Reference, pointer: Any, name: str) -> Any:
    whole = builder.bitcast(pointer, context.get_value_type(kind.target).as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, whole, 0, kind.target.fields.index(name)))


@intrinsic
def _refer_to(_: Any, record: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, values[0]), cgutils.voidptr_t)

    return _Reference(record)(record), generate


@intrinsic
def _run(_: Any, address: Any, work: Any, shared: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = zip(signature.args[1:], values[1:], strict=True)
        pointers = [context.make_array(kind)(context, builder, x).data for kind, x in arrays]
        program = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(values[0], program.as_pointer()), pointers)
        return context.get_dummy_value()

    return types.void(address, work, shared), generate


@intrinsic
def _call(_: Any, address: Any, first: Any, second: Any, lane: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = ir.FunctionType(ir.IntType(64), [value.type for value in values[1:]])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), values[1:])

    return types.int64(address, first, second, types.int64), generate


# For use inside a kernel: refer_to(record), which lasts until that kernel returns;
# run(address, work, shared); and call(address, reference, reference, lane).
refer_to: Any = _refer_to
run: Any = _run
call: Any = _call


def address_of(functions: list[Any], *records: Any) -> list[int]:
    """Of `optional` kernels that take references to such records and a lane, and give a status."""
    signature = types.int64(*(_Reference(numba.typeof(x)) for x in records), types.int64)
    wrapped: list[Any] = [CompileResultWAP(x.get_compile_result(signature)) for x in functions]
    return [x.address for x in wrapped]
