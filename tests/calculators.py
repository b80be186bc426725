"""What holds of `accum.ase.InPieces` for every trainer's calculator."""

import copy

import ase
import numpy as np
import pytest
from ase.md.verlet import VelocityVerlet

from accum.ase import InPieces
from accum.passes.executor import Executor


def crystal(symbols, side=3, spacing=1.7, periodic=True):
    rng = np.random.default_rng(side)
    sites = np.indices([side] * 3).reshape(3, -1).T
    positions = spacing * (sites + rng.uniform(-0.1, 0.1, sites.shape))
    return ase.Atoms(rng.choice(symbols, len(sites)), positions, cell=[spacing * side] * 3, pbc=periodic)


def results(calculator, atoms):
    calculator.get_forces(atoms)
    return copy.deepcopy(calculator.results)


def assert_same(found, expected, tolerance=1e-9):
    assert found.keys() == expected.keys() and abs(expected["forces"]).max() > 1e-5
    for name, value in expected.items():
        assert np.shape(found[name]) == np.shape(value), name
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance, err_msg=name)


def check_results(calculator, symbols, widths, tolerance=1e-9):
    """`widths` is a list that gains the atoms of each piece that the model works on."""
    ours = InPieces(calculator, max_atoms=5)
    for atoms in (crystal(symbols), crystal(symbols, 2, periodic=False)):
        expected = results(calculator, atoms)
        widths.clear()
        assert_same(results(ours, atoms), expected, tolerance)
        assert 0 < max(widths) <= 5
    atoms.rattle(0.01)
    assert_same(results(ours, atoms), results(calculator, atoms), tolerance)


def check_dynamics(calculator, symbols, monkeypatch):
    """A system that fits is measured once, and moves exactly as under the calculator alone."""
    trials, real = [], Executor._try
    monkeypatch.setattr(Executor, "_try", lambda *given: trials.append(1) or real(*given))
    ours, paths = InPieces(calculator), []
    for each in (calculator, ours):
        atoms = crystal(symbols)
        atoms.calc = each
        atoms.get_forces()
        measured = len(trials)
        VelocityVerlet(atoms, 0.02).run(4)
        paths.append(atoms.positions)
    assert len(trials) == measured > 0
    assert abs(paths[0] - crystal(symbols).positions).max() > 0
    np.testing.assert_allclose(*paths, rtol=0, atol=1e-14)
    return ours


def check_growth(calculator, symbols, widths, monkeypatch):
    """Under "auto", a system that outgrows the room is cut."""
    from accum.passes import executor
    from accum.plan.memory import Room

    real = executor.cost_of

    def a_megabyte_an_atom(*given):
        cost = real(*given)
        return cost._replace(peak=cost.size * 1e6, saved=0)

    monkeypatch.setattr(executor, "cost_of", a_megabyte_an_atom)
    monkeypatch.setattr(executor, "room_of", lambda *_: Room(80e6, "a test"))
    ours = InPieces(calculator)
    for side in (2, 4):
        expected = results(calculator, crystal(symbols, side))
        widths.clear()
        assert_same(results(ours, crystal(symbols, side)), expected)
    assert 0 < max(widths) <= 48


def check_refusals(calculator, monkeypatch):
    from ase.calculators.lj import LennardJones

    for bad in (0, 2.5, True, "all"):
        with pytest.raises(ValueError, match="max_atoms is"):
            InPieces(calculator, bad)
    with pytest.raises(ValueError, match="calculator is a LennardJones"):
        InPieces(LennardJones())
    monkeypatch.setenv("ACCUM_MAX_MEMORY", "plenty")
    with pytest.raises(ValueError, match="ACCUM_MAX_MEMORY is 'plenty'"):
        InPieces(calculator)
