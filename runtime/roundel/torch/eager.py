"""Keeps torch.compile out of Roundel's own code, which hands tensors' addresses to other threads and to kernels."""

import functools
from collections.abc import Callable

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling


def eager[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Like `torch.compiler.disable`, which would import the compiler in every script and slow every call."""
    disabled: Callable[P, T] = torch._disable_dynamo(function)

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # The compiler may pass this frame over, and still be waiting for the next.
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    # The compiler keeps what it has seen by code object, and gives up on one that it has seen in many forms.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)
