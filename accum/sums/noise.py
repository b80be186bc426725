"""The gradient noise scale, B_simple of McCandlish et al. (2018). Pure Python, no tensors.

The mean gradient g of a batch of weight b has E|g|^2 = |G|^2 + S / b, and the noise scale is S / |G|^2.
A window offers two sizes of batch: each rank's first micro-step, and the whole of weight W. So

    E[b * (|g_b|^2 - |g_W|^2)] = S * (1 - b / W)
    E[W * |g_W|^2]             = W * |G|^2 + S

Each side is smoothed before anything is divided. A window whose two sizes are close then says little
about S, and a short remainder little about |G|^2, as they should.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

# The memory, in windows, is the run so far within these bounds: the scale moves fast early in
# training and slowly later, when a longer memory makes the estimate steadier.
_MEMORY = 100, 2000
_SIZE_DECAY = 0.9
_SPIKE = 10.0


@dataclass
class NoiseScale:
    """The terms of the two equations, as sums over windows that decay exponentially."""

    excess: float = 0.0
    leverage: float = 0.0
    large: float = 0.0
    weight: float = 0.0
    windows: float = 0.0
    seen: float = 0.0
    size: float = 0.0  # W * |g_W|^2 of recent windows

    def observe(self, small: Sequence[tuple[float, float]], norm: float, weight: float) -> None:
        """Add a window: `small` has (b, |g_b|^2) for each small batch, `norm` is |g_W| and `weight` is W."""
        squares = norm * norm
        small = [(b, s) for b, s in small if b < weight * (1 - 1e-9)]
        excess = sum(b * (s - squares) for b, s in small)
        if not small or not math.isfinite(excess):
            return
        size = weight * squares
        if not size:
            return
        # Gradients shrink by orders of magnitude in training, so each window counts relative to those just
        # before it. Its own size would bias the estimate, and is used only to tame a spike.
        say = 1 / max(self.size or size, size / _SPIKE)
        self.size = _SIZE_DECAY * (self.size or size) + (1 - _SIZE_DECAY) * size
        self.seen += 1
        decay = 1 - 1 / min(max(self.seen, _MEMORY[0]), _MEMORY[1])
        self.excess = decay * self.excess + say * excess
        self.leverage = decay * self.leverage + say * sum(1 - b / weight for b, _ in small)
        self.large = decay * self.large + say * size
        self.weight = decay * self.weight + say * weight
        self.windows = decay * self.windows + say

    def estimate(self) -> float | None:
        """The noise scale, or None while the signal cannot be told from the noise."""
        if not self.windows:
            return None
        noise = max(self.excess / self.leverage, 0.0)
        signal = (self.large - noise * self.windows) / self.weight
        return noise / signal if signal > 0 else None
