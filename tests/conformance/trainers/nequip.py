import torch
import yaml

from ..frames import SYMBOLS, write_xyz
from ..trainer import Trainer

SMALL = {"r_max": 3.0, "l_max": 1, "num_features": 4, "radial_mlp_width": 8}
LARGE = {"r_max": 5.0, "l_max": 2, "num_features": 12, "radial_mlp_width": 32}


class Nequip(Trainer):
    name = "NequIP"
    imports = ("nequip.scripts.train", "nequip.model", "torch._dynamo")
    shares_batches = False
    relies_on = "nequip.train.callbacks:SoftAdapt.on_train_batch_start"
    cannot = {  # noqa: RUF012
        "test_a_signal_saves_the_run_at_once": "Lightning saves at a signal only under Slurm",
        "test_the_command_that_tests_a_model": "it tests inside nequip-train, as its own tests cover",
    }

    def write_data(self, folder, training, validation):
        write_xyz(folder / "train.xyz", training)
        write_xyz(folder / "valid.xyz", validation)

    def _data(self, recipe, cutoff):
        transforms, loader = "nequip.data.transforms", {"_target_": "torch.utils.data.DataLoader"}
        return {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 1,
            "train_file_path": str(recipe.data / "train.xyz"),
            "val_file_path": str(recipe.data / "valid.xyz"),
            "transforms": [
                {"_target_": f"{transforms}.ChemicalSpeciesToAtomTypeMapper", "model_type_names": SYMBOLS},
                {"_target_": f"{transforms}.NeighborListTransform", "r_max": cutoff},
            ],
            "train_dataloader": {**loader, "batch_size": recipe.batch, "shuffle": True},
            "val_dataloader": {**loader, "batch_size": 2},
        }

    def command(self, folder, recipe):
        model = {"_target_": "nequip.model.NequIPGNNModel", "seed": 1, "type_names": SYMBOLS, "num_layers": 2}
        model |= {
            "model_dtype": recipe.dtype,
            "avg_num_neighbors": 10.0,
            **(LARGE if recipe.large else SMALL),
        }
        saver = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": "saved"}
        callbacks = [{**saver, "filename": "last", "enable_version_counter": False}]
        if recipe.validates:
            callbacks.append({**saver, "monitor": "val0_epoch/weighted_sum", "filename": "best-{step}"})
        if not recipe.alone:
            ours = {
                "_target_": "accum.lightning.Accumulate",
                "max_atoms": recipe.max_atoms,
                "verify": recipe.verify,
            }
            callbacks.append(ours)
        trainer = {"_target_": "lightning.Trainer", "accelerator": recipe.device, "devices": recipe.ranks}
        trainer |= {"max_epochs": recipe.epochs, "accumulate_grad_batches": recipe.batches // recipe.ranks}
        trainer |= {"callbacks": callbacks, "logger": False, "enable_progress_bar": False}
        trainer |= {"limit_val_batches": 0} if recipe.quiet else {}
        if recipe.ranks > 1:
            trainer["strategy"] = {"_target_": "nequip.train.SimpleDDPStrategy"}
        module = {
            "_target_": "nequip.train.EMALightningModule",
            "model": model,
            "loss": {"_target_": "nequip.train.EnergyForceLoss"},
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.01},
        }
        config = {"run": ["train"], "data": self._data(recipe, model["r_max"]), "trainer": trainer}
        if recipe.resume and (folder / "saved" / "last.ckpt").exists():
            config["ckpt_path"] = "saved/last.ckpt"
        (folder / "config.yaml").write_text(yaml.safe_dump({**config, "training_module": module}))
        return ["nequip.scripts.train:main", "-cp", folder, "-cn", "config"]

    def weights(self, folder):
        return torch.load(folder / "saved" / "last.ckpt", "cpu", weights_only=False)["state_dict"]

    def best_update(self, folder):
        (best,) = folder.glob("saved/best-*.ckpt")
        return int(best.stem.rpartition("=")[2])

    def model(self, folder):
        return folder / "saved" / "last.ckpt"

    def journal(self, folder):
        return folder / "saved" / "accum.jsonl"

    def plotted(self, folder):
        return folder / "saved"


def calculator(path):
    from nequip.integrations.ase import NequIPCalculator

    return NequIPCalculator._from_saved_model(path, chemical_species_to_atom_type_map=True)


TRAINERS = {"nequip": Nequip()}
