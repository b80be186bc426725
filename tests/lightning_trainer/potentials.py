"""Small NequIP and Allegro models on generated frames. The reference is NequIP alone, on large batches."""

import ase
import ase.io
import lightning
import numpy as np
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from hydra.utils import instantiate
from lightning.pytorch.callbacks import LambdaCallback
from nequip.utils.global_state import set_global_state

from accum.lightning import Accumulate

from .problem import QUIET

TYPES, CUTOFF = ["C", "H", "O"], 3.0
BATCH, K = 2, 3
ATOMS = (5, 9, 3, 24, 1, 7, 4, 2, 12, 6, 3, 8, 10, 5, 4, 7)  # two windows, and a remainder of two batches
_COMMON = {"seed": 1, "model_dtype": "float64", "type_names": TYPES, "r_max": CUTOFF, "l_max": 1}
_COMMON |= {"avg_num_neighbors": {"C": 5.0, "H": 4.0, "O": 6.0}, "num_layers": 2}
_COMMON |= {"per_type_energy_scales": 5.0, "per_type_energy_shifts": 0.0}
MODELS = {
    "nequip": {
        "_target_": "nequip.model.NequIPGNNModel",
        "num_features": 4,
        "radial_mlp_width": 8,
        **_COMMON,
    },
    "allegro": {
        "_target_": "allegro.model.AllegroModel",
        "radial_chemical_embed": {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"},
        "num_scalar_features": 8,
        "num_tensor_features": 4,
        "pair_potential": {
            "_target_": "nequip.nn.pair_potential.ZBL",
            "units": "metal",
            "chemical_species": TYPES,
        },
        **_COMMON,
    },
}
MODELS["nequip with ZBL"] = MODELS["nequip"] | {"pair_potential": MODELS["allegro"]["pair_potential"]}


def term(field, metric, *, coeff=1.0, given=None, **more):
    return {
        "field": field,
        "metric": {"_target_": f"nequip.train.{metric}", **(given or {})},
        "coeff": coeff,
        **more,
    }


def manager(*terms):
    return {"_target_": "nequip.train.MetricsManager", "metrics": list(terms)}


PER_ATOM = {"_target_": "nequip.data.PerAtomModifier", "field": "total_energy"}
BY_TYPE = {"per_type": True, "per_type_coeffs": {"C": 1.0, "H": 3.0, "O": 0.5}}
# The frames have a label for "forces", and the same with gaps for "dipole", a field that NequIP knows.
GAPPY = {"_target_": "nequip.data.MappedFieldModifier", "pred_field": "forces", "target_field": "dipole"}
LOSSES = {
    "default": {"_target_": "nequip.train.EnergyForceLoss"},
    "means": manager(
        term(PER_ATOM, "MeanAbsoluteError"),
        term("forces", "MeanSquaredError", **BY_TYPE),
        term("stress", "HuberLoss", coeff=30.0, given={"delta": 0.01}, ignore_nan=True),
        term(GAPPY, "MeanAbsoluteError", ignore_nan=True, per_type=True),
        term("total_energy", "HuberLoss", coeff=0.01, given={"reduction": "sum"}),
        term("forces", "StratifiedHuberForceLoss", given={"delta_dict": {0: 0.5, 1: 0.1}}),
    ),
    "no means": manager(
        term(PER_ATOM, "RootMeanSquaredError"),
        term(GAPPY, "RootMeanSquaredError", ignore_nan=True, **BY_TYPE),
        term("forces", "MaximumAbsoluteError"),
        term("forces", "MeanAbsoluteError", coeff=None),
    ),
}


def write_frames(path, sizes=ATOMS):
    """Clusters, of which the smallest lack a type, and periodic frames, which alone have a stress."""
    rng, frames = np.random.default_rng(0), []
    for size in sizes:
        side = int(np.ceil(size ** (1 / 3)))
        sites = np.stack(np.unravel_index(np.arange(size), [side] * 3), 1)
        positions, periodic = 1.7 * sites + rng.uniform(-0.2, 0.2, (size, 3)), size > 9
        symbols = rng.choice(TYPES[: 3 if size > 5 else 2], size)
        atoms = ase.Atoms(symbols, positions, cell=[1.7 * side * periodic] * 3, pbc=periodic)
        forces, stress = rng.normal(size=(size, 3)), rng.normal(size=6) * (0.02 if periodic else np.nan)
        atoms.calc = SinglePointCalculator(atoms, energy=rng.normal() * size, forces=forces, stress=stress)
        atoms.arrays["gappy"] = np.where(rng.random((size, 3)) < 0.3, np.nan, forces)
        frames.append(atoms)
    ase.io.write(path, frames)
    return path


def data_config(path, batch_size, shuffle=False):
    transforms, loader = "nequip.data.transforms", {"_target_": "torch.utils.data.DataLoader"}
    return {
        "_target_": "nequip.data.datamodule.ASEDataModule",
        "seed": 1,
        **dict.fromkeys(("train_file_path", "val_file_path", "test_file_path"), str(path)),
        "key_mapping": {"gappy": "dipole"},
        "include_keys": ["dipole"],
        "transforms": [
            {"_target_": f"{transforms}.ChemicalSpeciesToAtomTypeMapper", "model_type_names": TYPES},
            {"_target_": f"{transforms}.NeighborListTransform", "r_max": CUTOFF},
        ],
        "train_dataloader": {**loader, "batch_size": batch_size, "shuffle": shuffle},
        "val_dataloader": {**loader, "batch_size": 8},
        "test_dataloader": {**loader, "batch_size": 8},
    }


def module_config(model="nequip", loss="default", **more):
    return {
        "_target_": "nequip.train.EMALightningModule",
        "model": MODELS[model],
        "loss": LOSSES.get(loss) if isinstance(loss, str) else loss,
        **{
            f"{use}_metrics": {"_target_": "nequip.train.EnergyForceMetrics"}
            for use in ("train", "val", "test")
        },
        # Unlike Adam, SGD shows a wrong scale.
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.5},
        **more,
    }


class Record(lightning.Callback):
    """What each update logged, and the most edges that a network over edges has had to hold."""

    def __init__(self):
        self.logged, self.passes = {}, {True: [], False: []}

    def setup(self, trainer, module, stage):
        for name, layer in module.named_modules():
            if name.endswith(("layer0_convnet.conv.edge_mlp", "allegro.latents.0")):
                layer.register_forward_pre_hook(lambda m, args: self.passes[m.training].append(len(args[0])))

    def on_train_batch_end(self, trainer, *_):
        if not trainer.fit_loop._should_accumulate():
            self.logged |= {(trainer.global_step, k): float(v) for k, v in trainer.callback_metrics.items()}


def failing_above(edges):
    """A callback, under which a pass of more edges runs out of memory."""

    def check(layer, args):
        if len(args[0]) > edges:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def install(trainer, module, stage):
        module.get_submodule(
            "model.sole_model.model.func.layer1_convnet.conv.edge_mlp"
        ).register_forward_pre_hook(check)

    return LambdaCallback(setup=install)


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def train(data, batch_size, config, callbacks=(), ckpt_path=None, order=None, **flags):
    """`data` is a file of frames, or ready batches. `order` makes a sampler from the frames."""
    set_global_state()
    counts = {"train": 1, "val": 1, "test": 1}
    module = instantiate(config, _recursive_=False, _convert_="all", num_datasets=counts)
    module.start, module.record = flat(module.parameters()), Record()
    flags = {**QUIET, "max_epochs": 2, "num_sanity_val_steps": 0, "inference_mode": False, **flags}
    trainer = lightning.Trainer(callbacks=[*callbacks, module.record], **flags)
    module.world_size = trainer.world_size  # as nequip-train does
    if batch_size:
        data = instantiate(data_config(data, batch_size), _recursive_=False)
    if order:
        data.setup("fit")
        data.train_dataloader_config["sampler"] = {
            "_target_": order,
            "frames": list(range(len(data.train_dataset[0]))),
        }
    trainer.fit(module, data, ckpt_path=ckpt_path, weights_only=False)
    return module


def accumulated(path, config, callbacks=(), batch_size=BATCH, settings=None, **flags):
    callbacks = [Accumulate(**settings or {}), *callbacks]
    return train(path, batch_size, config, callbacks, **{"accumulate_grad_batches": K, **flags})


def outcome(module):
    last = {(0, key): float(value) for key, value in module.trainer.callback_metrics.items()}
    return {
        "moved": flat(module.parameters()) - module.start,
        "ema": flat(module.ema.ema_weights),
        "logged": module.record.logged | last,
    }


def assert_same(ours, reference, logs=lambda step, name: True):
    assert reference["moved"].abs().max() > 1e-3, "the reference did not train"
    for key in ("moved", "ema"):
        torch.testing.assert_close(ours[key], reference[key], rtol=0, atol=1e-11)
    found, expected = ({k: v for k, v in each["logged"].items() if logs(*k)} for each in (ours, reference))
    assert expected
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11, equal_nan=True)
