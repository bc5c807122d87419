"""Call generated programs from numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .._kernels import kernel

# These kernels never allocate. Without reference counts, passing arrays about costs nothing, and
# they compile in half the time.
entry = kernel(_nrt=False, no_cfunc_wrapper=True)
inner = kernel(_nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True)
# For what runs on every step: a call would copy some hundred fields of its arguments.
inlined = kernel(_nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)


@intrinsic
def _run(_: Any, address: Any, work: Any, shared: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = zip(signature.args[1:], values[1:], strict=True)
        pointers = [context.make_array(kind)(context, builder, x).data for kind, x in arrays]
        program = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        builder.call(builder.inttoptr(values[0], program.as_pointer()), pointers)
        return context.get_dummy_value()

    return types.void(address, work, shared), generate


# run(address, work, shared), for use inside a kernel.
run: Any = _run
