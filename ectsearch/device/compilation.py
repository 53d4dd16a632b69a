"""`torch.compile` for a function that many trials call with different models."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ectsearch.device import compat
from ectsearch.errors import describe_error

logger = logging.getLogger(__name__)


@cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled as one graph. Trials with the same architecture and batch shape reuse its kernels."""
    # Without `deterministic`, autotuning selects kernels by timing, so rounding would depend on the GPU's load.
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options={"deterministic": True})
    # Each architecture in a search counts as a recompilation.
    return compat.disable_recompile_limits(compiled)


class OptionalCompiler:
    """Compiles functions while `is_enabled`. A compilation error, such as a missing C compiler, disables it."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled

    def call_with_fallback(self, function: Callable[..., Any], callback: Callable[[Callable[..., Any]], None]) -> None:
        """Call `callback` with the compiled `function`, or with `function` itself if compilation is disabled or fails.

        `callback` must include the backward pass, which compiles lazily and can also fail.
        """
        if self.is_enabled:
            compile_error_class = compat.get_compile_error_class()
            try:
                return callback(compile_function(function))
            except compile_error_class as error:
                logger.warning("torch.compile failed (%s), so the model runs uncompiled.", describe_error(error))
                self.is_enabled = False
        return callback(function)
