"""How kernels are compiled, and the two things that they need from LLVM."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

AHEAD = 16
"""How many steps early a kernel asks for memory: about as many misses as a core can have in flight."""


def kernel(function: Function) -> Function:
    """Cached on disk, and free of the GIL, so that plain threads run it side by side."""
    return cast(Function, njit(cache=True, nogil=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """A part of a kernel's inner loop."""
    options: dict[str, Any] = {"forceinline": True, "_nrt": False}  # it allocates nothing, so it counts no references
    return cast(Function, njit(error_model="numpy", **options)(function))


def _prefetch(_: Any, array: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        view, word = context.make_array(array)(context, builder, arguments[0]), ir.IntType(32)
        offset = builder.mul(arguments[1], builder.extract_value(view.strides, 0))
        address = builder.gep(builder.bitcast(view.data, cgutils.voidptr_t), [offset])
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        call = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")  # type: ignore[no-untyped-call]
        builder.call(call, [address, word(0), word(3), word(1)])  # to read, into every cache, as data

    return types.void(array, types.intp), generate


def _copy(_: Any, target: Any, to: Any, source: Any, start: Any, length: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, out_of = (
            builder.gep(context.make_array(kind)(context, builder, arguments[at]).data, [arguments[at + 1]])
            for kind, at in ((target, 0), (source, 2))
        )
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], 1)  # type: ignore[no-untyped-call]

    return types.void(target, types.intp, source, types.intp, types.intp), generate


prefetch = cast(Callable[[Any, int], None], intrinsic(_prefetch))
"""`prefetch(array, row)` starts loading a row. It never faults, so the row may lie outside the array."""

copy_bytes = cast(Callable[[Any, int, Any, int, int], None], intrinsic(_copy))
"""`copy_bytes(target, to, source, start, length)`, between arrays of bytes."""
