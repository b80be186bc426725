"""MACE's batches, model and loss, as accum's passes see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ..passes.cut_layers import Layer
from ..passes.potential import BatchGraph, Counts, Loss, Outputs, Pool, Potential, alone, counts_of_graph
from ..plan.regions import Region
from . import patches
from .layers import is_plain, layers_of

# What MACE's losses and metrics read from the model.
PREDICTIONS = ("energy", "forces", "virials", "stress", "dipole", "polarizability", "magforces")
# What a model with latent Ewald sums reports for each atom.
LATENT = tuple(f"latent_{name}" for name in ("charges", "dipoles", "kappas", "alphas", "quads"))
_OF_EDGES = ("shifts", "unit_shifts")


class MaceBatch(NamedTuple):
    """Some consecutive frames of one of MACE's batches."""

    collated: Any
    """MACE's own batch, which has the labels."""
    frames: slice
    counts: Counts
    periodic: bool
    """Whether any frame is periodic, of all that make up the update."""
    sample: dict[str, Any] | None = None
    """The model's input, if this only stands for the cost of some atoms."""

    @classmethod
    def of(cls, collated: Any) -> MaceBatch:
        """It waits for the device unless the batch is still on the host."""
        counts = counts_of_graph(np.diff(collated.ptr.cpu().numpy()), collated.edge_index[1].cpu().numpy())
        periodic = collated["pbc"] is not None and bool(collated.pbc.any())
        return cls(collated, slice(0, collated.num_graphs), counts, periodic)

    def inputs(self) -> dict[str, Any]:
        """For the model. They are views, since it marks some of them as needing a gradient."""
        batch, (start, stop) = self.collated, (self.frames.start, self.frames.stop)
        inputs = {
            key: v.detach() if torch.is_tensor(v) else v
            for key, v in (self.sample or dict(iter(batch))).items()
        }
        if self.sample or stop - start == batch.num_graphs:
            return inputs
        for key, ends in batch.__slices__.items():
            rows, offset = slice(ends[start], ends[stop]), batch.__cumsum__[key][start]
            value = inputs[key][..., rows] if batch.__cat_dims__[key] == -1 else inputs[key][rows]
            inputs[key] = value - offset if offset else value
        atoms = batch.__slices__["positions"]
        inputs["batch"] = inputs["batch"][atoms[start] : atoms[stop]] - start
        inputs["ptr"] = inputs["ptr"][start : stop + 1] - atoms[start]
        return inputs


class MacePotential(Potential[MaceBatch]):
    """The model is called with `keywords`, and `wanted` names the outputs that are kept.

    `forward` is called in its place, if that is given.
    """

    per_atom = frozenset({"forces", "magforces", "charges", "node_energy", "node_feats", "BEC", *LATENT})

    def __init__(
        self,
        model: Any,
        keywords: Mapping[str, Any],
        wanted: Sequence[str] = PREDICTIONS,
        forward: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model)
        self.keywords, self._wanted, self._forward = keywords, wanted, forward or model
        self._layers = layers_of(model)

    def counts(self, batch: MaceBatch) -> Counts:
        return batch.counts

    def take(self, batch: MaceBatch, frames: slice) -> MaceBatch:
        own = slice(batch.frames.start + frames.start, batch.frames.start + frames.stop)
        return batch._replace(frames=own, counts=batch.counts.of(frames))

    def sample(self, batch: MaceBatch, frame: int, atoms: int) -> MaceBatch:
        """The frame's first atoms with the edges into them, which are made to come from those atoms too."""
        one = self.take(batch, slice(frame, frame + 1))
        inputs, all_atoms = one.inputs(), int(one.counts.atoms[0])
        kept = inputs["edge_index"][1] < atoms
        senders, receivers = inputs["edge_index"][:, kept]
        for key, value in inputs.items():
            if key in _OF_EDGES:
                inputs[key] = value[kept]
            elif key not in ("cell", "edge_index") and torch.is_tensor(value) and len(value) == all_atoms:
                inputs[key] = value[:atoms]
        inputs["edge_index"] = torch.stack([(receivers + 1 + senders % (atoms - 1)) % atoms, receivers])
        inputs["ptr"] = inputs["ptr"].clamp(max=atoms)
        return one._replace(counts=Counts(np.array([atoms]), np.array([len(receivers)])), sample=inputs)

    def predict(self, batch: MaceBatch) -> Outputs:
        with self._electrostatics(batch.periodic):
            outputs = self._forward(batch.inputs(), **self.keywords)
        return {name: outputs[name] for name in self._wanted if outputs.get(name) is not None}

    def layers(self, batch: MaceBatch) -> Sequence[Layer]:
        return self._layers

    @property
    def has_regions(self) -> bool:
        """Whether ranks can share a frame."""
        return bool(self._layers) and is_plain(self.model)

    def graph(self, batch: MaceBatch) -> BatchGraph | None:
        if not self.has_regions:
            return None
        positions, edges = (self.framework.numpy(batch.collated[key]) for key in ("positions", "edge_index"))
        return BatchGraph(positions, edges, partial(self._predict_region, batch))

    def _predict_region(self, batch: MaceBatch, region: Region) -> Outputs:
        framework, inputs = self.framework, batch.inputs()
        like, atoms = inputs["positions"], len(inputs["positions"])
        nodes, edges = (framework.beside(rows, like) for rows in (region.nodes, region.edges))
        inputs |= {key: inputs[key][nodes] for key in ("positions", "node_attrs", "batch")}
        inputs |= {key: inputs[key][edges] for key in _OF_EDGES}
        inputs["edge_index"] = framework.beside(region.edge_index, like)
        found = self._forward(inputs, **self.keywords)
        energies = found["node_energy"] * framework.like(region.is_own, found["node_energy"])
        outputs = {
            "energy": framework.sum_rows(energies, inputs["batch"], len(found["energy"])).to(like.dtype)
        }
        for name in (name for name in ("forces", "virials", "stress") if found.get(name) is not None):
            value = found[name] * (not region.borrows)
            outputs[name] = framework.sum_rows(value, nodes, atoms) if name == "forces" else value
        return outputs

    @property
    def follows_periodicity(self) -> bool:
        """PolarMACE sums a molecule's electrostatics in real space, unless a frame beside it is periodic."""
        return getattr(self.model, "pbc_handling", None) == "auto"

    @contextmanager
    def _electrostatics(self, periodic: bool) -> Iterator[None]:
        """Have the model treat each piece as it would the whole batch."""
        if not (periodic and self.follows_periodicity):
            yield
            return
        self.model.set_electrostatic_pbcs("mixed_periodic")
        try:
            yield
        finally:
            self.model.set_electrostatic_pbcs("auto")


class MaceTraining(MacePotential):
    """`arguments` are those of `mace.tools.train`. `as_one_process` is set with `--global_batch_size`."""

    pooled = "counts"

    def __init__(self, arguments: Mapping[str, Any], as_one_process: bool) -> None:
        super().__init__(arguments["model"], training_keywords(arguments["output_args"]))
        self._arguments, self._as_one_process = arguments, as_one_process
        self.loss_fn = arguments["loss_fn"]
        """Stage two has another."""

    def loss(self, outputs: Outputs, batch: MaceBatch, pool: Pool) -> Loss:
        """On several ranks, MACE's losses take each mean over all ranks' frames through `reduce_loss`."""
        predictions = {**dict.fromkeys(PREDICTIONS), **outputs}
        if pool is alone:
            return Loss(self.loss_fn(pred=predictions, ref=batch.collated))

        def reduce(raw_loss: Any, ddp: bool | None = None) -> Any:
            counts = [raw_loss.numel()] if ddp is False else pool(raw_loss.numel())
            return raw_loss.sum() * len(counts) / sum(counts)

        # Some terms are pooled only if the loss is told of the ranks, which MACE's own step does not do.
        told = {"ddp": True} if self._as_one_process else {}
        with patches.REDUCE_LOSS.replace(reduce):
            return Loss(self.loss_fn(pred=predictions, ref=batch.collated, **told))

    def stock_gradient(self, batches: Sequence[tuple[MaceBatch, float]]) -> None:
        """That of MACE's own step, at a rate of 0. There is one batch."""
        ((batch, _),), arguments = batches, self._arguments
        patches.STEP.original()(
            model=arguments["distributed_model"] or self.model,
            batch=batch.collated.clone(),
            optimizer=torch.optim.SGD(self.model.parameters(), lr=0.0),
            ema=None,
            max_grad_norm=None,
            **{name: arguments[name] for name in ("loss_fn", "output_args", "device")},
        )


def training_keywords(output_args: Mapping[str, bool]) -> dict[str, bool]:
    """What MACE's own step calls the model with."""
    keywords = {"training": True, "compute_force": output_args["forces"]}
    keywords |= {"compute_virials": output_args["virials"], "compute_stress": output_args["stress"]}
    if output_args.get("magforces"):  # only the magnetic models know the keyword
        keywords["compute_magforces"] = True
    return keywords
