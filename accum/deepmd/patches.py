"""Every name of DeePMD-kit's, PyTorch's or Paddle's that accum replaces in DeePMD-kit's trainers, and why.

A target with `{}` stands for one name in each backend, and its constant is a dict by backend. `check`
compares the table with what is installed, for the backend in use. A replacement is undone when its context
ends. The exceptions are the import hooks, and the two names that are set on a trainer's own data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import ConfigError
from ..patches import Patch, Patches
from .internals import installed_release

TABLE = Patches("DeePMD-kit", "deepmd-kit", ("3.1.3", "3.2.0"))
IS_OLDER = installed_release()[:2] == (3, 1)
"""Whether the installed DeePMD-kit is 3.1, which has no LMDB, EMA, full validation or usable `pt_expt`."""

_ALL, _TORCH = ("pt", "pd", "pt_expt"), ("pt", "pt_expt")
_USED_ON: dict[Patch, set[str]] = {}


def _since_3_2(*backends: str) -> Sequence[str]:
    return () if IS_OLDER else backends


def _one(
    target: str, parameters: str | None, reason: str, on: Sequence[str] = _ALL, caller: str | None = None
) -> Patch:
    """Declare a name that the backends in `on` need."""
    patch = TABLE.declare(target, parameters, reason=reason, caller=caller)
    _USED_ON.setdefault(patch, set()).update(on)
    return patch


def _each(
    target: str, parameters: str | None, reason: str, on: Sequence[str] = _ALL, caller: str | None = None
) -> dict[str, Patch]:
    """Declare a name that each backend in `on` has in its own package."""
    return {b: _one(target.format(b), parameters, reason, [b], caller and caller.format(b)) for b in on}


_TRAINING, _MAIN = "deepmd.{}.train.training", "deepmd.{}.entrypoints.main"
_PT_TRAINING, _PD_TRAINING = _TRAINING.format("pt"), _TRAINING.format("pd")

# Import hooks, which stay for the life of the process. They pass on what does not ask for accum.

TRAINING_ARGS = _one(
    "deepmd.utils.argcheck:training_args", "multi_task", "The schema needs the keys of training.accum."
)
TRAINER_INIT = _each(
    f"{_TRAINING}:Trainer.__init__",
    "config training_data init_model restart_model ...",
    "The trainer does not keep what it is built from, and computes its statistics while it is built.",
)
TRAINER_RUN = _each(f"{_TRAINING}:Trainer.run", "", "accum runs its own training loop.")
TRAIN = _each(
    f"{_MAIN}:train",
    "input_file init_model restart output ...",
    "The input is checked, and the checkpoint to resume from is chosen, before anything is written.",
)
MAIN = _each(f"{_MAIN}:main", "args", "It opens the log, so the run's folder must be locked before it.")

# Commands.

MAIN_PARSER = _one("deepmd.main:main_parser", "", "accum adds the flags --resume and --max_atoms.")
LOGGING = _one("deepmd.loggers.loggers:logging", None, "It would empty the file of --log-path at each start.")
_INPUT_READERS = {
    "pt": _MAIN.format("pt"),
    "pd": _MAIN.format("pd"),
    "pt_expt": "deepmd.dpmodel.train.entrypoint",
}
LOAD_INPUT = {
    backend: _one(
        f"{module}:j_loader", "filename", "accum has read and checked the input already.", [backend]
    )
    for backend, module in _INPUT_READERS.items()
}
CONVERT_INPUT = {
    backend: _one(
        f"{module}:update_deepmd_input",
        "jdata warning dump",
        "A resumed run takes its model from the checkpoint, and `verify` must write no converted input.",
        [backend],
    )
    for backend, module in _INPUT_READERS.items()
}
GET_TRAINER = _each(f"{_MAIN}:get_trainer", "config ...", "`verify` checks the trainer and does not run it.")

# Building a trainer.

INIT_PROCESS_GROUP = _one(
    "torch.distributed:init_process_group", None, "It is asked for NCCL, even on the CPU.", _TORCH
)
SET_DEVICE = _one("torch.cuda:set_device", "device", "It is called on the CPU too.", ["pt"])
DDP = _one(f"{_PT_TRAINING}:DDP", "device_ids output_device ...", "It is given a GPU on the CPU too.", ["pt"])
RESTORE_OPTIMIZER = _each(
    f"{_TRAINING}:set_optimizer_state_dict",
    "options ...",
    "A parameter that never had a gradient has no saved state, which would stop a sharded restart.",
    _TORCH,
)
APPLY_LORA = _one(
    f"{_PT_TRAINING}:apply_lora_to_sezm",
    "model rank alpha",
    "A restart would reset the checkpoint's adapters.",
    _since_3_2("pt"),
)
_VALIDATOR = "deepmd.pt_expt.train.validation:FullValidator"
REMOVE_BEST = _one(
    f"{_VALIDATOR}._remove_checkpoint_path",
    "path",
    "It would delete an earlier run's best checkpoints.",
    _since_3_2(*_TORCH),
)
PD_POOL = _one("deepmd.pd.utils.dataloader:Pool", "processes ...", "It may be asked for 0 threads.", ["pd"])
PD_ITER = _one(
    f"{_PD_TRAINING}:iter", None, "It starts threads that read frames in another order.", ["pd"], _PD_TRAINING
)
PD_WORKERS = _one(f"{_PD_TRAINING}:NUM_WORKERS", None, "The Paddle loader hangs with workers.", ["pd"])

# Reading data.

_RACE = "Two threads that parse a .npy header at once can raise SystemError."
READER_THREADS = _one("deepmd.utils.data:ThreadPoolExecutor", None, _RACE)
COUNT_FRAMES = _one("deepmd.utils.data:DeepmdData._get_nframes", "set_name", _RACE)
OPEN_ARRAY = _one("deepmd.utils.data:DeepmdData._get_memmap", "path", _RACE)
LOAD_HDF5 = _one("deepmd.utils.path:DPH5Path.load_numpy", "", "It loads a whole array for each frame.")
_LOADER = "`get_data` prepares only what this loader yields, so it is given the batch that accum has read."
LOADERS = {
    training: _one(f"<trainer>.{name}", None, _LOADER)
    for training, name in ((True, "training_data"), (False, "validation_data"))
}
LOADERS_BY_TASK = {
    training: _one(f"<trainer>.{name}_by_task", None, _LOADER, ["pt_expt"])
    for training, name in ((True, "training_data"), (False, "validation_data"))
}
MIN_PAIR_FILTER = _one(
    "<trainer>.has_min_pair_filter",
    None,
    "Ranks that read unequal numbers of batches cannot vote on each one.",
    _since_3_2("pt"),
)

# Neighbours and statistics.

_LEFT_HANDED = "Its result is negative for a left-handed cell, which then loses periodic images."
SHARED_FACE_DISTANCE = _one("deepmd.dpmodel.utils.nlist:to_face_distance", "cell", _LEFT_HANDED)
FACE_DISTANCE = _each("deepmd.{}.utils.nlist:to_face_distance", "cell", _LEFT_HANDED, ["pt", "pd"])
_QUADRATIC = "Its search for neighbours is quadratic in a frame's atoms."
SHARED_COUNT_NEIGHBOURS = _one(
    "deepmd.dpmodel.utils.neighbor_stat:NeighborStatOP.call", "coord atype cell", _QUADRATIC
)
COUNT_NEIGHBOURS = _each(
    "deepmd.{}.utils.neighbor_stat:NeighborStat._execute", "coord atype cell", _QUADRATIC
)
COUNT_IN_SETS = _each(
    "deepmd.{}.utils.neighbor_stat:NeighborStat.iterator", "data", "Every rank counts in all the frames."
)
_ENVIRONMENTS = {b: f"deepmd.{'pd' if b == 'pd' else 'dpmodel'}.utils.env_mat_stat" for b in _ALL}
ENVIRONMENT_STATISTICS = {
    backend: _one(f"{module}:EnvMatStatSe.iter", "data", "It takes whole batches at once.", [backend])
    for backend, module in _ENVIRONMENTS.items()
}
ENVIRONMENT_SEARCH = {
    backend: _one(
        f"{module}:extend_input_and_build_neighbor_list", "coord atype rcut sel ...", _QUADRATIC, [backend]
    )
    for backend, module in _ENVIRONMENTS.items()
}
_BIAS = "The bias is fitted from passes over whole batches."
CHANGE_BIAS = _each(f"{_TRAINING}:model_change_out_bias", "_model _sample_func _bias_adjust_mode", _BIAS)
SHARED_CHANGE_BIAS = _one(
    "deepmd.dpmodel.train.trainer:change_model_out_bias", "model sample_func ...", _BIAS, _since_3_2(*_ALL)
)
BIAS_FORWARD = _one("<model>.atomic_model._get_forward_wrapper_func", "", _BIAS)
_SAME_FRAMES = "The statistics must take the same frames on any ranks."
STATISTICS_LOADERS = _each("<data>.dataloaders", None, _SAME_FRAMES, ["pt", "pd"], _TRAINING)
STATISTICS_BATCH = _one(  # DeePMD-kit calls it on any data that has it
    "deepmd.pt_expt.utils.lmdb_dataset:LmdbDataSystem.get_stat_batch",
    "sys_idx",
    _SAME_FRAMES,
    ["pt_expt"],
    "deepmd.utils.model_stat",
)

# Passes through a model.

FORMAT_NLIST = _one("<model>.format_nlist", None, "accum's table of neighbours is in its final form.")
SORT_BY_TYPE = {
    backend: _one(
        f"deepmd.{package}.utils.nlist:nlist_distinguish_types",
        "nlist atype sel",
        "It takes memory for every centre times every node. It is replaced where a model has imported it.",
        [backend],
    )
    for backend, package in (("pt", "pt"), ("pd", "pd"), ("pt_expt", "dpmodel"))
}
FITTING_FORWARD = _one("<fitting>.forward", None, "Joined frames need one `fparam` for each atom.")
COMMON_FORWARD = {
    name: _one(f"<model>.{name}", None, "The loss must get the outputs that accum's passes computed.", on)
    for name, on in (
        ("forward_common", ["pt", "pd"]),
        ("call_common", ["pt_expt"]),
        ("call_common_ragged", ()),  # only models that take ragged batches have it
    )
}
SHOULD_COMPILE = _one(
    "deepmd.pt.model.model.sezm_model:SeZMModel.should_use_compile",
    "",
    "DPA-4 cannot be traced while its layers run in pieces.",
    _since_3_2("pt"),
)
MASKED_FILL = _one("paddle:Tensor.masked_fill", None, "Its gradient for `value` is unset memory.", ["pd"])
OPTIMIZER_STEP = _one("<trainer>.optimizer.step", None, "It must run with the default device set.", ["pt"])

# Validation and checkpoints.

VALIDATION_DUE = _one(
    f"{_VALIDATOR}.should_run",
    "display_step",
    "It would miss a validation that fell due inside a window.",
    _since_3_2(*_TORCH),
)
for _name in ("_list_best_checkpoints", "_sync_state_store"):
    _one(
        f"{_VALIDATOR}.{_name}", "", "It is called when the validation data has changed.", _since_3_2(*_TORCH)
    )
_WRITE = "accum adds its state to a checkpoint, and writes it atomically."
WRITE_CHECKPOINT = {
    **_each(f"{_TRAINING}:Trainer.save_model", "save_path lr step", _WRITE, _ALL if IS_OLDER else ["pd"]),
    **_each(f"{_TRAINING}:Trainer._write_checkpoint", None, _WRITE, _since_3_2(*_TORCH)),
}
SAVING_LIBRARY = {
    **_each(f"{_TRAINING}:torch", None, _WRITE, _TORCH),
    **_each(f"{_TRAINING}:paddle", None, _WRITE, ["pd"]),
}
CHECKPOINTS_KEPT = _one(
    "<trainer>.max_ckpt_keep", None, "Its pruning would take other runs' files.", _ALL if IS_OLDER else ["pd"]
)
_STORE = "deepmd.dpmodel.train.checkpoint:CheckpointStore"
PRUNE = _one(f"{_STORE}.prune", "current", "It must wait until the link has moved.", _since_3_2("pt"))
PUBLISH = _one(f"{_STORE}.publish", "path", "The link must move atomically.", ["pt_expt"])

# Running a trained model.

_IN_PASSES = "The model runs in passes that fit."
PARSE_ARGS = _one("deepmd.main:parse_args", "args", "accum has parsed the flags already, with its own.")
LOAD_MODEL = {
    command: _one(f"deepmd.{target}", None, "What it loads is given accum's hook.")
    for command, target in (
        ("test", "entrypoints.test:DeepEval"),
        ("eval-desc", "entrypoints.eval_desc:DeepEval"),
        ("model-devi", "infer.model_devi:DeepPot"),
    )
}
EVAL_FUNC = _one("<evaluator>._eval_func", "inner_func numb_test natoms", _IN_PASSES)
EVAL_DESCRIPTOR = _one("<evaluator>.eval_descriptor", "coords cells atom_types ...", _IN_PASSES)
EVALUATED = _one("<evaluator>.dp", None, "A rebuilt model stands in for one in TorchScript.", ["pt", "pd"])
for _backends, _name, _parameters in (
    (_ALL, "_eval_model", "coords cells atom_types fparam aparam request_defs ..."),
    (_ALL, "_get_output_shape", "odef nframes natoms"),
    (["pt"], "model_def_script", None),
    (["pd"], "static_model", None),
    (["pt_expt"], "_dpmodel", None),
    (["pt_expt"], "metadata", None),
):
    _one(f"<evaluator>.{_name}", _parameters, "accum's hook uses it.", _backends)
COMMON_LOWER = _one("<model>.forward_common_lower", None, "A compressed model runs its own.", ["pt"])
DESCRIPTOR_FORWARD = _one("<descriptor>.forward", None, "Its result is what `eval-desc` writes.")
VALIDATOR_PREDICT = _one(
    f"{_VALIDATOR}._predict_outputs",
    "coord atom_types box fparam aparam spin include_virial natoms nframes",
    _IN_PASSES,
    _since_3_2(*_TORCH),
)

# The trainer's attributes that accum only reads or calls.

for _backends, _names in (
    (
        _ALL,
        "wrapper optimizer lr_schedule num_steps start_step restart_training rank world_size"
        " gradient_max_norm multi_task model_keys model_prob model loss get_data disp_file disp_freq"
        " save_ckpt save_freq display_in_training timing_in_training change_bias_after_training",
    ),
    (
        ["pt", "pd"],
        "training_dataloader validation_dataloader valid_numb_batch get_sample_func print_header"
        " print_on_training lcurve_should_print_header enable_tensorboard tensorboard_freq"
        " tensorboard_log_dir enable_profiler profiling",
    ),
    (["pd"], "scheduler"),
    (["pt"], "opt_type disp_avg profiling_file" + " zero_stage" * IS_OLDER),
    (_since_3_2(*_TORCH), "sharding model_ema full_validator ema_full_validator ckpt_store ema_ckpt_store"),
    (
        _since_3_2("pt"),
        "_next_training_batch save_model save_ema_model save_model_merged save_ema_model_merged _lora_enabled"
        " _close_lmdb_loaders",
    ),
    (
        ["pt_expt"],
        "valid_numb_batch_by_task lcurve_writer run_full_validation save_checkpoint"
        " _change_bias_after_training _close_data_systems",
    ),
):
    for _name in _names.split():
        _one(f"<trainer>.{_name}", None, "accum's training loop uses it.", _backends)


def check_release() -> None:
    """Refuse a DeePMD-kit that is older than any tested. A build from a shallow clone calls itself 0.1."""
    if (1,) <= (release := installed_release()) < (3, 1, 3):
        raise ConfigError(
            f"DeePMD-kit {'.'.join(map(str, release))} is too old: accum needs {TABLE.tested[0]} or "
            f"later. Install the tested version: pip install deepmd-kit=={TABLE.tested[-1]}"
        )


def check(backend: str, **objects: Any) -> None:
    """Raise `ConfigError` unless the names that `backend` needs are as declared.

    It checks the attributes of the `objects` that are given, and without any, the names in modules.
    """
    roots = tuple(f"<{name}>" for name in objects) or ("deepmd", "torch", "paddle")
    for patch, backends in _USED_ON.items():
        if backend in backends and patch.target.startswith(roots) and not patch.holds(objects):
            raise TABLE.changed(patch.target)
