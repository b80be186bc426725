"""Generated water and small molecules in DeePMD-kit's layout, and small inputs that train on them.

Their labels come from a pair potential, so a model can learn them.
"""

import numpy as np

SIDE = 12.44  # Å: 64 molecules at the density of water
MOLECULES = {"CH4O2": ("HHHHCOO", 1562), "C3H3O4": ("HHHCCCOOOO", 485), "C4H3O": ("HHHCCCCO", 15)}


def labels(places, side=None):
    """The energy and forces of one frame: a Morse well at 1 Å between any two atoms, faded out by 3 Å."""
    vectors = places[:, None] - places
    if side:
        vectors -= side * np.round(vectors / side)
    lengths = np.linalg.norm(vectors, axis=-1) + 9 * np.eye(len(places))
    decay, fade = np.exp(2 * (1 - lengths)), np.clip(1 - (lengths / 3) ** 2, 0, None)
    well = decay**2 - 2 * decay
    slope = 4 * (decay - decay**2) * fade**2 - well * fade * 4 * lengths / 9
    return (well * fade**2).sum() / 2, -((slope / lengths)[..., None] * vectors).sum(axis=1)


def _unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _water(rng):
    oxygen = (np.indices((4, 4, 4)).reshape(3, -1).T + 0.5) * SIDE / 4 + rng.normal(0, 0.12, (64, 3))
    along = _unit(rng.normal(size=(64, 3)))
    across = _unit(np.cross(along, rng.normal(size=(64, 3))))
    arms = np.stack([0.61 * along + 0.79 * across, 0.61 * along - 0.79 * across], axis=1)
    hydrogen = oxygen[:, None] + arms * rng.normal(0.97, 0.04, (64, 2, 1))
    return np.concatenate([oxygen, hydrogen.reshape(-1, 3)])


def _molecule(rng, atoms):
    sites = np.indices((2, 2, 3)).reshape(3, -1).T * 1.35
    return rng.permutation(sites[:atoms]) + rng.normal(0, 0.1, (atoms, 3))


def _write(folder, symbols, elements, frames, side=None):
    (folder / "set.000").mkdir(parents=True)
    (folder / "type_map.raw").write_text("\n".join(elements) + "\n")
    np.savetxt(folder / "type.raw", [elements.index(symbol) for symbol in symbols], fmt="%d")
    energy, force = zip(*(labels(places, side) for places in frames), strict=True)
    arrays = {"coord": frames, "energy": energy, "force": force}
    if side:
        arrays["box"] = [side * np.eye(3)] * len(frames)
    else:
        (folder / "nopbc").touch()
    for name, values in arrays.items():
        np.save(folder / "set.000" / f"{name}.npy", np.reshape(values, (len(frames), -1)).astype("float32"))


def write(folder):
    """water/data_0 to data_3, of 192 atoms, and three systems of 7 to 10 atoms in molecules/."""
    rng = np.random.default_rng(0)
    for number in range(4):
        frames = [_water(rng) for _ in range(20)]
        _write(folder / "water" / f"data_{number}", "O" * 64 + "H" * 128, "OH", frames, SIDE)
    for name, (symbols, count) in MOLECULES.items():
        frames = [_molecule(rng, len(symbols)) for _ in range(count)]
        _write(folder / "molecules" / name, symbols, "CHO", frames)
    return folder


def _input(elements, sel, smooth, cutoff, **training):
    descriptor = {"type": "se_e2_a", "sel": sel, "rcut_smth": smooth, "rcut": cutoff, "type_one_side": True}
    return {
        "model": {
            "type_map": list(elements),
            "descriptor": {**descriptor, "neuron": [8, 16], "axis_neuron": 4, "seed": 1},
            "fitting_net": {"neuron": [32, 32], "seed": 1},
            "data_stat_nbatch": 2,
        },
        "learning_rate": {"type": "exp", "start_lr": 0.003, "stop_lr": 1e-5, "decay_steps": 8},
        "loss": {"start_pref_e": 0.02, "limit_pref_e": 1, "start_pref_f": 1000, "limit_pref_f": 1},
        "training": {"numb_steps": 202, "acc_freq": 4, "seed": 10, "disp_freq": 50, "save_freq": 100}
        | training,
    }


def water_input(folder):
    """`folder` holds data_0 to data_3."""
    *train, valid = (str(folder / f"data_{number}") for number in range(4))
    data = {
        "training_data": {"systems": train, "batch_size": 1},
        "validation_data": {"systems": [valid], "batch_size": 1, "numb_btch": 2},
    }
    return _input("OH", [16, 32], 0.5, 4.0, gradient_max_norm=5.0, **data)


def molecules_input(folder):
    return _input("CHO", [4, 4, 4], 1.0, 6.0, training_data={"systems": str(folder), "batch_size": "auto"})
