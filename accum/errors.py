"""The errors that accum raises. Each message says what was wrong and what to do."""


class AccumError(Exception):
    """The base of every error that accum raises."""


class ConfigError(AccumError, ValueError):
    """A setting, an object or a saved state that accum cannot work with."""


class UsageError(AccumError, RuntimeError):
    """A call that is wrong at this point of training."""


class NonFiniteError(AccumError, FloatingPointError):
    """A gradient that holds NaN or infinity."""
