"""Has DeePMD-kit's ASE calculator evaluate in pieces, if a system needs that."""

from __future__ import annotations

from typing import Any

from ... import ConfigError
from .. import patches
from .evaluator import Evaluator
from .models import CannotCut


class Cutter(Evaluator):
    def __init__(self, calculator: Any, max_atoms: int | str | None) -> None:
        patches.TABLE.warn_if_untested("Compare one result with the calculator's own before you rely on it.")
        try:
            super().__init__(calculator.dp.deep_eval, max_atoms, "max_atoms", shows_progress=False)
        except CannotCut as why:
            raise ConfigError(
                f"The calculator's model cannot be cut, because {why}. If it is frozen or compressed, load the "
                'checkpoint that it came from: DP("model.ckpt.pt"). Otherwise use the calculator by itself.'
            ) from None
