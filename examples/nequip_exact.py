"""Trains NequIP with exact accumulation, on frames of any sizes.

    python examples/nequip_exact.py TRAIN.extxyz VALID.extxyz     # C, H and O, with energies and forces

`Exact` and the callback are all that a NequIP user adds. The rest is NequIP's usual set-up.
"""

import argparse

import lightning
import torch
from nequip.data.datamodule import ASEDataModule
from nequip.train import EMALightningModule
from nequip.utils.global_state import set_global_state

from accum.lightning import Accumulate


class Exact(EMALightningModule):
    def training_step(self, batch, batch_idx):
        target = self.process_target(batch, batch_idx)
        self.log_dict(values := self.loss(self(batch), target, prefix="train_loss_step/"))
        scale = self.trainer.world_size  # NequIP's terms are means over all ranks, so count over them too
        terms = {k: scale * e.coeff * values[f"train_loss_step/{k}"] for k, e in self.loss.entries.items()}
        counts = torch.tensor([len(target["total_energy"]), len(target["forces"])], device=self.device)
        frames, atoms = self.trainer.strategy.reduce(counts, reduce_op="sum")
        return {"terms": terms, "weight": {"per_atom_energy_mse": frames, "forces_mse": atoms}}


ELEMENTS, CUTOFF = ["C", "H", "O"], 3.0


def make_module(kind=Exact):
    set_global_state()
    return kind(
        model={
            "_target_": "nequip.model.NequIPGNNModel",
            "seed": 1,
            "model_dtype": "float64",
            "type_names": ELEMENTS,
            "r_max": CUTOFF,
            "num_layers": 2,
            "l_max": 1,
            "num_features": 8,
            "radial_mlp_width": 16,
            "avg_num_neighbors": 10.0,
        },
        loss={"_target_": "nequip.train.EnergyForceLoss"},
        val_metrics={"_target_": "nequip.train.EnergyForceMetrics"},
        optimizer={"_target_": "torch.optim.Adam", "lr": 0.01},
        num_datasets={"train": 1, "val": 1, "test": 0},
    )


def make_data(train, valid, batch_size):
    transforms = "nequip.data.transforms"
    return ASEDataModule(
        seed=1,
        train_file_path=str(train),
        val_file_path=str(valid),
        transforms=[
            {"_target_": f"{transforms}.ChemicalSpeciesToAtomTypeMapper", "model_type_names": ELEMENTS},
            {"_target_": f"{transforms}.NeighborListTransform", "r_max": CUTOFF},
        ],
        train_dataloader={"_target_": "torch.utils.data.DataLoader", "batch_size": batch_size},
        val_dataloader={"_target_": "torch.utils.data.DataLoader", "batch_size": 3},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train NequIP with exact accumulation.")
    parser.add_argument("train")
    parser.add_argument("valid")
    args = parser.parse_args()
    report = Accumulate(on_update=lambda update: print(f"update {update.index}: loss {update.loss:.4f}"))
    trainer = lightning.Trainer(max_epochs=3, accumulate_grad_batches=4, callbacks=[report])
    trainer.fit(make_module(), datamodule=make_data(args.train, args.valid, batch_size=3))
