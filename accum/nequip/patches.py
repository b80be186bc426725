"""Every name of NequIP's that accum replaces or calls, with the reason."""

from __future__ import annotations

from ..patches import Patches

NEQUIP = Patches("NequIP", "nequip", ["0.19.1"])
_declare = NEQUIP.declare
_MODULE = "nequip.train:NequIPLightningModule"

FORWARD = _declare(f"{_MODULE}.forward", "inputs", reason="The module's own steps get outputs from pieces.")
_declare(f"{_MODULE}.training_step", "batch batch_idx ...", reason="It is called, for the loss and the logs.")
_declare(f"{_MODULE}.process_target", "batch batch_idx ...", reason="It is called, for the labels.")
_declare("nequip.data.AtomicDataDict:batched_from_list", "data_list", reason="It is called, to join batches.")
COMPILED = _declare(
    "nequip.nn.compile:CompileGraphModel.forward", "data", reason="A sample must not be what is compiled."
)
EMA = _declare(
    "nequip.train.ema:EMAWeights.update_parameters", "model", reason="A skipped window must not move the EMA."
)
SOFT_ADAPT = _declare(
    "nequip.train.callbacks:SoftAdapt.on_train_batch_start",
    "trainer pl_module batch batch_idx",
    reason="It moves the loss's coefficients by the change from one loss to the next, and a window has one.",
)
_SYNC = "A metric has collectives of its own, and a loss is called more often on a rank with more pieces."
SYNCS = _declare("<metric>.dist_sync_on_step", reason=_SYNC)
SYNC = _declare("<metric>.dist_sync_fn", reason=_SYNC)
CALL_MODEL = _declare(
    "<calculator>.call_model", "data", reason="The model's layers run in pieces if they must."
)
EXTRA_OUTPUTS = _declare(
    "<calculator>.save_extra_outputs", "out", reason="A subclass that has its own may read any field."
)


def check() -> None:
    """Raise `ConfigError` if NequIP has changed, and warn if its version is untested."""
    from nequip.train import MeanSquaredError

    NEQUIP.check("nequip", metric=MeanSquaredError())
    NEQUIP.warn_if_untested("Check your model with Accumulate(verify=True) before you rely on it.")
