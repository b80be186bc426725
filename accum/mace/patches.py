"""Every name of MACE's that accum replaces or calls, with the reason."""

from __future__ import annotations

from ..patches import Patches

MACE = Patches("MACE", "mace-torch", ["0.3.17"])
_declare = MACE.declare
_SCRIPT, _LOOP = "mace.cli.run_train", "mace.tools.train"
_EVALUATE = "model loss_fn data_loader output_args device"

# The command.
MAIN = _declare(f"{_SCRIPT}:main", "", reason="It is called, to parse the flags as MACE does.")
RUN = _declare(
    f"{_SCRIPT}:run", "args", reason="accum runs it inside its own set-up.", caller=f"{_SCRIPT}:main"
)
PARSER = _declare("mace.tools:build_default_arg_parser", "", reason="It gets accum's flags.", caller=_SCRIPT)
CHECK_ARGS = _declare("mace.tools:check_args", "args", reason="It is called, to fill in the run's folders.")
TAG = _declare("mace.tools:get_tag", "name seed", reason="It is called, for the names of the run's files.")
SETUP_LOGGER = _declare(
    "mace.tools:setup_logger",
    "level tag directory rank",
    reason="The log's files are opened only once the flags and the data are known to be good.",
    caller=_SCRIPT,
)
OPEN = _declare(
    "mace.data.utils:open",
    reason="The list of validation frames is written only once the run holds its folder.",
    caller="mace.data.utils",
)
TORCH = _declare(f"{_SCRIPT}:torch", reason="Its `save` writes the models in one move, and names a failure.")

# Ranks.
START_RANKS = _declare(
    "mace.tools.distributed_tools:init_distributed", "args", reason="It is called, before MACE would call it."
)
SCRIPT_RANKS = _declare(
    f"{_SCRIPT}:init_distributed",
    "args",
    reason="With --global_batch_size, each rank is one process to MACE.",
)
IS_DDP = _declare("mace.modules.loss:is_ddp_enabled", "", reason="With --global_batch_size, no loss pools.")
METRICS_RANKS = _declare(
    "torchmetrics.metric:jit_distributed_available", "", reason="With --global_batch_size, no metric pools."
)
REDUCE_LOSS = _declare(
    "mace.modules.loss:reduce_loss",
    "raw_loss ddp",
    reason="It has a collective for each term, and a loss is called more often on a rank with more pieces.",
)

# Training.
TRAIN = _declare(
    "mace.tools:train", reason="accum takes its arguments, and runs it so that it can stop.", caller=_SCRIPT
)
EPOCH = _declare(
    f"{_LOOP}:train_one_epoch",
    "data_loader epoch ...",
    reason="It is given accum's batches, and is left out for epochs that are replayed.",
    caller=f"{_LOOP}:train",
)
STEP = _declare(
    f"{_LOOP}:take_step",
    "model loss_fn batch optimizer ema output_args max_grad_norm device",
    reason="The update is made from passes that fit.",
    caller=f"{_LOOP}:train_one_epoch",
)
LBFGS_STEP = _declare(
    f"{_LOOP}:take_step_lbfgs",
    "model output_args ...",
    reason="The model's forward pass runs in pieces meanwhile.",
    caller=f"{_LOOP}:train_one_epoch",
)
LOG_ERRORS = _declare(f"{_LOOP}:valid_err_log", "...", reason="A replayed validation logs nothing.")
LOG_WANDB = _declare("wandb:log", reason="A replayed validation logs nothing.")
SAVE = _declare(
    "mace.tools.checkpoint:CheckpointIO.save",
    "checkpoint epochs keep_last",
    reason="It deletes the last checkpoint before it writes the next.",
)
CHECKPOINT_NAME = _declare(
    "mace.tools.checkpoint:CheckpointIO._get_checkpoint_filename", "epochs swa_start", reason="It is called."
)

# Whatever runs a model and does not train it. Each is given a model that runs in pieces.
_IN_PIECES = "Its model runs in passes that fit."
VALIDATE = _declare(f"{_LOOP}:evaluate", _EVALUATE, reason=_IN_PIECES, caller=f"{_LOOP}:train")
EVALUATORS = (
    VALIDATE,
    _declare("mace.tools.tables_utils:evaluate", _EVALUATE, reason=_IN_PIECES),
    _declare(
        "mace.cli.visualise_train:model_inference",
        "all_data_loaders model output_args device distributed",
        reason=_IN_PIECES,
    ),
)
"""Every rank calls these together, on the same batches."""
LABELLERS = (
    _declare("mace.tools.multihead_tools:generate_pseudolabels_for_configs", "model ...", reason=_IN_PIECES),
    _declare("mace.data:estimate_e0s_from_foundation", "foundation_model ...", reason=_IN_PIECES),
)
TO_DICT = _declare(
    "mace.tools.torch_geometric:Batch.to_dict", "", reason="The dict no longer says where its frames begin."
)

# `accum mace-eval`.
_EVAL = "mace.cli.eval_configs"
EVAL_PARSE = _declare(f"{_EVAL}:parse_args", "", reason="It is called, to parse the flags as MACE does.")
EVAL_ARGPARSE = _declare(f"{_EVAL}:argparse", reason="The parser that it makes gets --max_atoms.")
EVAL_RUN = _declare(f"{_EVAL}:run", "args", reason="It is called.")
EVAL_OUTPUT = _declare(
    f"{_EVAL}:get_model_output", "model batch ...", reason=_IN_PIECES, caller=f"{_EVAL}:run"
)
EVAL_BATCHES = _declare(
    "mace.tools.torch_geometric.dataloader:DataLoader", reason="It shows the progress.", caller=f"{_EVAL}:run"
)

# The ASE calculator.
MODEL_FORWARD = _declare("<model>.forward", "data ...", reason="Its layers run in pieces if they must.")


def check() -> None:
    """Raise `ConfigError` if MACE is missing or has changed, and warn if its version is untested."""
    MACE.require('pip install "accum[mace]"', "mace")
    MACE.check("mace", "torchmetrics")
    MACE.warn_if_untested("Check your flags with --verify before you rely on it.")
