"""Decorators for the functions that only compiled code calls."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit, types
from numba.extending import intrinsic


def _remove_literals(argument_type: Any) -> types.Type:
    if issubclass(type(argument_type), types.BaseTuple):
        members = [_remove_literals(member) for member in argument_type.types]
        return types.BaseTuple.from_types(members, getattr(argument_type, "instance_class", None))
    return types.unliteral(argument_type)


def jit_internal(function: Callable[..., Any], **options: Any) -> Any:
    """Like `njit`, without entry points for Python and C, and without a separate version for each constant argument."""
    options |= {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher: Any = njit(**options)(function)
    resolve_call = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: resolve_call(
        tuple(map(_remove_literals, arguments)), keywords
    )
    return dispatcher


jit_inlined = partial(jit_internal, forceinline=True)
jit_pasted = partial(jit_internal, inline="always")  # is never compiled by itself, nor with its callees


def define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)`, which writes LLVM IR, into a function that compiled code can call."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def build_signature(*_: Any) -> Any:
            return signature, lambda context, builder, _, arguments: emit(builder, *arguments)

        build_signature.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(build_signature)

    return decorate
