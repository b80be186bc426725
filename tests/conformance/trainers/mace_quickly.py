"""Spares each run of MACE the export to TorchScript at its end, which takes longer than the training."""

import mace.cli.run_train

mace.cli.run_train.jit = None
