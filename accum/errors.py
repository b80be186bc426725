"""The errors that accum raises. Each message says what was wrong and what to do."""

import re

_OUT_OF_MEMORY = re.compile(
    r"(out of|not enough|can't allocate) memory|bad_alloc|ResourceExhausted|ALLOC_FAILED"
    r"|CUSOLVER_STATUS_INTERNAL_ERROR|run_func_\(.*model_container_runner",
    re.I,
)


class AccumError(Exception):
    """The base of every error that accum raises."""


class ConfigError(AccumError, ValueError):
    """A setting, an object or a saved state that accum cannot work with."""


class UsageError(AccumError, RuntimeError):
    """A call that is wrong at this point of training."""


class NonFiniteError(AccumError, FloatingPointError):
    """A gradient that holds NaN or infinity."""


def says_out_of_memory(error: Exception) -> bool:
    """Paddle, TorchScript and the CUDA libraries have no class for it, so only the text tells."""
    if isinstance(error, AccumError):  # which has been dealt with
        return False
    causes = filter(None, (error, error.__cause__))
    return any(isinstance(each, MemoryError) or _OUT_OF_MEMORY.search(str(each)) for each in causes)
