"""Every name of Lightning's that accum replaces or relies on, with the reason."""

from __future__ import annotations

from ..patches import Patches

LIGHTNING = Patches("Lightning", "lightning", ["2.6.6"])
_declare = LIGHTNING.declare
_STRATEGY, _FIT, _EPOCH = "<trainer>.strategy", "<trainer>.fit_loop", "<trainer>.fit_loop.epoch_loop"
_OPTIMIZATION = f"{_EPOCH}.automatic_optimization"
_ASIDE = "It may clear or compute gradients, so the open window is set aside meanwhile."

# The update.
TRAINING_STEP = _declare(f"{_STRATEGY}.training_step", "...", reason="Its loss and weight are taken.")
BACKWARD = _declare(f"{_STRATEGY}.backward", "closure_loss optimizer ...", reason="The accumulator runs it.")
OPTIMIZER_STEP = _declare(
    f"{_STRATEGY}.optimizer_step", "optimizer closure ...", reason="The accumulator steps."
)
RUN_BATCH = _declare(
    f"{_OPTIMIZATION}.run", "optimizer batch_idx kwargs", reason="A hook may have replaced the optimizer."
)
ZERO_GRAD = _declare(f"{_OPTIMIZATION}._optimizer_zero_grad", "batch_idx optimizer", reason=_ASIDE)
VALIDATE = _declare(f"{_EPOCH}.val_loop.run", "...", reason=_ASIDE)
TO_DEVICE = _declare(
    f"{_STRATEGY}.batch_to_device",
    "batch ...",
    reason="NequIP's edges are counted while they are on the host.",
)

# Counters, schedulers and stops.
SCHEDULE = _declare(
    f"{_EPOCH}.update_lr_schedulers",
    "interval update_plateau_schedulers",
    reason="Schedulers follow the updates that were applied.",
)
END_BATCH = _declare(
    f"{_EPOCH}.on_advance_end", "data_fetcher", reason="A stop or a requeue waits for its time."
)
END_EPOCH = _declare(f"{_FIT}.on_advance_end", "", reason="A window that is still open is applied first.")
IS_LAST_BATCH = _declare(
    f"{_EPOCH}.batch_progress.is_last_batch", reason="A loader may end before its length."
)

# Going on in a loader's order.
LOADER_STATES = _declare(
    f"{_FIT}._load_combined_loader_states",
    "",
    reason="It comes between making a loader and its first iterator.",
)
ITERATOR = _declare(
    "torch.utils.data:DataLoader._get_iterator", "", reason="Batches that are done are passed over."
)
RESET = _declare(
    f"{_EPOCH}.reset", "", reason="It warns that a loader cannot be resumed, which is then untrue."
)
START_EPOCH = _declare(f"{_EPOCH}.on_run_start", "data_fetcher", reason="The order is drawn again before it.")

for _name in (
    "<trainer>.precision_plugin._after_closure",
    "<trainer>._accelerator_connector.cluster_environment",
    f"{_FIT}._restarting",
    f"{_EPOCH}._batches_that_stepped",
    f"{_FIT}._data_fetcher",
    f"{_EPOCH}._should_accumulate",
    f"{_EPOCH}._should_check_val_fx",
    f"{_EPOCH}._skip_next_val",
    f"{_EPOCH}._num_ready_batches_reached",
    f"{_OPTIMIZATION}._optimizer_step",
):
    _declare(_name, reason="It is called, read or set, and has no public equivalent.")
