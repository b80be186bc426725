"""The toy trainer's data, model and loss. Nothing here knows of accum."""

import argparse

import numpy as np
import torch


def parser():
    flags = argparse.ArgumentParser()
    flags.add_argument("--data", required=True, help="an .npz file of frames")
    flags.add_argument("--batch_size", type=int, default=1)
    flags.add_argument("--updates", type=int, default=4)
    flags.add_argument("--width", type=int, default=4)
    flags.add_argument("--cutoff", type=float, default=3.0)
    flags.add_argument("--dtype", default="float64")
    flags.add_argument("--device", default="cpu")
    return flags


def write_frames(path, frames):
    """Each frame is a dict of `positions`, `forces`, `energy`, and the `side` of its periodic cube."""
    np.savez(path, **{f"{at}.{name}": frame[name] for at, frame in enumerate(frames) for name in frame})


def read_frames(path, cutoff):
    """Each frame gets its edges, from the nearest image of each other atom."""
    arrays, frames = np.load(path), []
    for at in range(sum(name.endswith(".energy") for name in arrays)):
        positions, side = arrays[f"{at}.positions"], arrays[f"{at}.side"]
        vectors = positions - positions[:, None]
        shifts = -side * np.round(vectors / side)
        is_edge = (np.linalg.norm(vectors + shifts, axis=-1) < cutoff) & ~np.eye(len(positions), dtype=bool)
        receivers, senders = np.nonzero(is_edge)
        labels = {name: arrays[f"{at}.{name}"] for name in ("energy", "forces")}
        edges = {"edge_index": np.stack([senders, receivers]), "shifts": shifts[is_edge]}
        frames.append({"positions": positions, **edges, **labels})
    return frames


def frames_of_batch(frames, number, size):
    """Batch `number` of the run's one order, which goes round the frames."""
    return [frames[at % len(frames)] for at in range(number * size, (number + 1) * size)]


def collate(frames, like):
    """The frames as one graph, in the dtype and on the device of `like`."""
    atoms = np.array([len(frame["positions"]) for frame in frames])
    indices = [
        frame["edge_index"] + start for frame, start in zip(frames, np.cumsum(atoms) - atoms, strict=True)
    ]
    arrays = {
        name: np.concatenate([frame[name] for frame in frames]) for name in ("positions", "shifts", "forces")
    }
    arrays |= {
        "energy": np.array([frame["energy"] for frame in frames]),
        "edge_index": np.concatenate(indices, 1),
    }
    arrays["frame"] = np.repeat(np.arange(len(frames)), atoms)
    return {
        name: torch.from_numpy(array).to(like.device, like.dtype if array.dtype.kind == "f" else None)
        for name, array in arrays.items()
    }


class Interaction(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.filter = torch.nn.Sequential(
            torch.nn.Linear(1, 4 * width), torch.nn.Tanh(), torch.nn.Linear(4 * width, width)
        )
        self.mix = torch.nn.Linear(width, width)

    def forward(self, features, lengths, edge_index):
        messages = self.filter(lengths) * features[edge_index[0]]
        return (
            features + self.mix(torch.zeros_like(features).index_add(0, edge_index[1], messages) / 10).tanh()
        )


class Model(torch.nn.Module):
    def __init__(self, flags):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Parameter(torch.randn(1, flags.width))
        self.interactions = torch.nn.ModuleList(Interaction(flags.width) for _ in range(2))
        self.readout = torch.nn.Linear(flags.width, 1)
        self.to(flags.device, getattr(torch, flags.dtype))

    def forward(self, batch):
        positions, (senders, receivers) = batch["positions"].detach().requires_grad_(), batch["edge_index"]
        lengths = (positions[senders] - positions[receivers] + batch["shifts"]).norm(dim=1, keepdim=True)
        features = self.embedding.expand(len(positions), -1)
        for interaction in self.interactions:
            features = interaction(features, lengths, batch["edge_index"])
        energies = self.readout(features)[:, 0]
        energy = torch.zeros_like(batch["energy"]).index_add(0, batch["frame"], energies)
        (slope,) = torch.autograd.grad(energy.sum(), positions, create_graph=self.training)
        return {"energy": energy, "forces": -slope, "atom_energies": energies}


def loss(outputs, batch):
    """A mean over the frames, of the squared errors of the energy and of all the forces."""
    errors = [(outputs[name] - batch[name]).square().sum() for name in ("energy", "forces")]
    return (0.01 * errors[0] + errors[1]) / len(batch["energy"])


def optimizer_of(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)
