import ase.io
import numpy as np
import torch

from ..frames import write_xyz
from ..trainer import Trainer

SMALL = {"r_max": 3.0, "hidden_irreps": "4x0e", "radial_MLP": "[8]", "max_ell": 1, "correlation": 2}
LARGE = {"r_max": 5.0, "hidden_irreps": "16x0e", "radial_MLP": "[64]", "max_ell": 2}


class Mace(Trainer):
    name = "MACE"
    imports = ("mace.cli.run_train", "torch._dynamo", "conformance.trainers.mace_quickly")
    validates_again_at_a_resume = True
    relies_on = "mace.tools.train:take_step"

    def write_data(self, folder, training, validation):
        write_xyz(folder / "train.xyz", training)
        write_xyz(folder / "valid.xyz", validation)

    def command(self, folder, recipe):
        flags = {"name": "run", "seed": 1, "device": recipe.device, "default_dtype": recipe.dtype}
        flags |= {f"{use}_file": recipe.data / f"{use}.xyz" for use in ("train", "valid")}
        flags |= {
            "energy_key": "energy",
            "forces_key": "forces",
            "E0s": "{1: 0.1, 8: 0.2}",
            "MLP_irreps": "4x0e",
        }
        flags |= {
            **SMALL,
            **(LARGE if recipe.large else {}),
            "max_num_epochs": recipe.epochs,
            "plot": "False",
        }
        flags |= {"batch_size": recipe.batch, "save_all_checkpoints": not recipe.validates}
        flags |= {"eval_interval": recipe.epochs - 1} if recipe.quiet else {}
        if not recipe.alone:
            flags |= {"max_atoms": recipe.max_atoms, "resume": recipe.resume, "verify": recipe.verify}
            flags |= {"acc_freq": recipe.batches} if recipe.ranks == 1 else {}
        if recipe.ranks > 1:
            flags |= {
                "global_batch_size": recipe.batch * recipe.batches,
                "distributed": True,
                "launcher": "torchrun",
            }
        words = [f"--{k}" if v is True else f"--{k}={v}" for k, v in flags.items() if v is not False]
        return ["mace.cli.run_train:main", *words] if recipe.alone else ["accum.cli:main", "mace", *words]

    def _epochs(self, folder):
        return {int(path.stem.rpartition("-")[2]): path for path in folder.glob("checkpoints/*_epoch-*.pt")}

    def weights(self, folder):
        return torch.load(max(self._epochs(folder).items())[1], "cpu", weights_only=False)["model"]

    def best_update(self, folder):
        return max(self._epochs(folder)) + 1

    def model(self, folder):
        return folder / "run.model"

    def test_command(self, trained, data, alone):
        script = ["mace.cli.eval_configs:main"] if alone else ["accum.cli:main", "mace-eval"]
        return [
            *script,
            f"--model={self.model(trained)}",
            f"--configs={data / 'train.xyz'}",
            "--output=out.xyz",
        ]

    def tested(self, folder):
        return np.concatenate([atoms.arrays["MACE_forces"] for atoms in ase.io.read(folder / "out.xyz", ":")])

    def journal(self, folder):
        return folder / "results" / "accum.jsonl"


def calculator(path):
    from mace.calculators import MACECalculator

    return MACECalculator(path)


TRAINERS = {"mace": Mace()}
