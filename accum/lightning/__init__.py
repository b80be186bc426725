"""A callback that makes Lightning's accumulation exact. docs/lightning.md has the details."""

from importlib.util import find_spec as _find_spec

if _find_spec("lightning") is None:
    raise ModuleNotFoundError(
        'Lightning is not installed. Install it with: pip install "accum[lightning]"', name="lightning"
    )

from .callback import Accumulate

__all__ = ["Accumulate"]
