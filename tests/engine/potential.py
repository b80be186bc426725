"""A small interatomic potential with an energy, force and virial loss. Nothing here uses accum."""

from typing import NamedTuple

import numpy as np
from problems import module, weights


def potential(kit, dtypes="float64"):
    """Energies of frames, forces on atoms, and a virial from a head of its own."""

    def forward(model, frames):
        x = kit.tensor(np.concatenate([frame.x for frame in frames]))
        kit.freeze(x, False)
        owner = kit.tensor(np.repeat(np.eye(len(frames)), [len(frame.x) for frame in frames], axis=1))
        hidden = (x @ model.w + model.bias).tanh()
        energy = owner @ (hidden @ model.out)
        return {
            "energy": energy,
            "force": kit.derivative(energy.sum(), x),
            "virial": owner @ (hidden @ model.v),
        }

    rng = np.random.default_rng(0)
    shapes = {"w": (3, 4), "bias": (4,), "out": (4, 1), "v": (4, 2)}
    return module(kit, forward, dtypes, **{name: rng.normal(size=shape) for name, shape in shapes.items()})


class Frame(NamedTuple):
    x: np.ndarray
    energy: np.ndarray
    force: np.ndarray
    virial: np.ndarray | None


def frames(sizes, seed=0, virials=()):
    """Those whose number is in `virials` have that label."""
    normal = np.random.default_rng(seed).normal
    return [
        Frame(
            normal(size=(n, 3)),
            normal(size=(1, 1)),
            normal(size=(n, 3)),
            normal(size=(1, 2)) if i in virials else None,
        )
        for i, n in enumerate(sizes)
    ]


def counts(batch):
    found = {"energy": len(batch), "force": sum(len(frame.x) for frame in batch)}
    labelled = sum(frame.virial is not None for frame in batch)
    return {**found, "virial": labelled} if labelled else found


def terms(kit, outputs, batch, reduction="mean"):
    found = {}
    for name, count in counts(batch).items():
        labels = [getattr(frame, name) for frame in batch]
        mask = np.concatenate([[[0.0]] if label is None else np.ones((len(label), 1)) for label in labels])
        target = np.concatenate([np.zeros((1, 2)) if label is None else label for label in labels])
        error = (outputs[name] - kit.tensor(target)) * kit.tensor(mask)
        found[name] = (error * error).sum() / float(count if reduction == "mean" else 1)
    return found


def one_batch_each(kit, windows, clip=None):
    """The weights after a plain loop over `windows` of frames, and each window's terms."""
    model, means = potential(kit), []
    optimizer, scheduler = kit.adamw(model.parameters())
    for batch in windows:
        first, *rest = (found := terms(kit, model(batch), batch)).values()
        sum(rest, first).backward()
        used = [p for p in model.parameters() if p.grad is not None]
        norm = float(np.sqrt(sum((kit.numpy(p.grad) ** 2).sum() for p in used)))
        for param in used if clip and norm > clip else ():
            kit.scale_grad(param, clip / norm)
        means.append({name: value.item() for name, value in found.items()})
        optimizer.step(), scheduler.step(), kit.clear(optimizer)
    return weights(kit, model), means
