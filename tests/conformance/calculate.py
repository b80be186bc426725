"""A user's script: energies, forces and stresses from a trainer's ASE calculator, alone or in pieces."""

import importlib
import logging
import sys

import ase.io
import numpy as np


def main():
    trainer, model, data, alone = sys.argv[1:]
    logging.basicConfig(level=logging.INFO)
    calculator, results = importlib.import_module(trainer).calculator(model), []
    if alone == "False":
        from accum.ase import InPieces

        calculator = InPieces(calculator)
    for atoms in ase.io.read(f"{data}/frames.xyz", ":"):
        atoms.calc = calculator
        results += [[atoms.get_potential_energy()], atoms.get_forces().ravel(), atoms.get_stress()]
    np.save("results.npy", np.concatenate(results))
