import torch
from toy.model import write_frames

from ..trainer import Trainer


class Toy(Trainer):
    name = "The toy trainer"
    imports = ("toy.train", "toy.alone", "torch._dynamo")
    relies_on = "toy.model:Interaction.forward"
    cannot = {  # noqa: RUF012
        "test_a_best_loss_is_forgotten_with_the_set_that_gave_it": "it does not validate",
        "test_the_command_that_tests_a_model": "it only trains",
        "test_the_ase_calculator_on_a_sparse_frame_and_then_a_dense_one": "it only trains",
    }

    def write_data(self, folder, training, validation):
        write_frames(folder / "train.npz", training)

    def command(self, folder, recipe):
        flags = {"data": recipe.data / "train.npz", "batch_size": recipe.batch, "updates": recipe.updates}
        flags |= {
            "dtype": recipe.dtype,
            "device": recipe.device,
            **({"width": 48, "cutoff": 5} if recipe.large else {}),
        }
        flags |= {} if recipe.alone else {"acc_freq": recipe.batches, "max_atoms": recipe.max_atoms}
        switches = ["--resume"] * recipe.resume + ["--verify"] * recipe.verify
        script = f"toy.{'alone' if recipe.alone else 'train'}:main"
        return [script, *(f"--{name}={value}" for name, value in flags.items()), *switches]

    def weights(self, folder):
        newest = max(folder.glob("state-*.pt"), key=lambda path: int(path.stem.partition("-")[2]))
        return torch.load(newest, "cpu")["model"]


TRAINERS = {"toy": Toy()}
