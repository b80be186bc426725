"""The toy trainer's model, as accum's passes see it."""

import functools

import numpy as np

from accum.passes.cut_layers import Layer
from accum.passes.graph_layer import Fields, GraphLayer
from accum.passes.potential import BatchGraph, Loss, Potential, counts_of_graph
from accum.passes.subgraphs import EdgeList
from accum.patches import Patches

from . import model as toy

TOY = Patches("The toy trainer", "accum", ["0.1.0"])
TOY.declare("toy.model:Interaction.forward", "features lengths edge_index", reason="It runs in pieces.")


class Batch:
    """Some frames. They are counted on the host, and collated only if a pass or the loss needs them."""

    def __init__(self, frames, like):
        self.frames, self.like = frames, like
        atoms = np.array([len(frame["positions"]) for frame in frames])
        starts = zip(frames, np.cumsum(atoms) - atoms, strict=True)
        self.counts = counts_of_graph(
            atoms, np.concatenate([f["edge_index"][1] + start for f, start in starts])
        )

    @functools.cached_property
    def collated(self):
        return toy.collate(self.frames, self.like)


def _interaction_in_pieces(module, cutter, forward, features, lengths, edge_index):
    """It says which of the layer's arguments and results have a row for each node, and for each edge."""

    def call(piece, own, needed):
        return {"features": forward(own["features"], own["lengths"], piece.edge_index)}

    layer = GraphLayer(call, Fields(nodes=["features"], edges=["lengths"]), Fields(nodes=["features"]))
    graph = EdgeList(edge_index.cpu().numpy(), len(features))
    arguments = {"features": cutter.with_halo(features), "lengths": lengths}
    return cutter.run(layer, [module], graph, arguments)["features"]


class ToyPotential(Potential):
    def counts(self, batch):
        return batch.counts

    def take(self, batch, frames):
        return Batch(batch.frames[frames], batch.like)

    def packs_with(self, batch):
        return None  # any two batches can be joined

    def join(self, batches):
        return Batch([frame for batch in batches for frame in batch.frames], batches[0].like)

    def sample(self, batch, frame, atoms):
        """The frame's first atoms with the edges into them, which are made to come from those atoms too."""
        own = batch.frames[frame]
        kept = own["edge_index"][1] < atoms
        senders, receivers = own["edge_index"][:, kept]
        edges = {"edge_index": np.stack([(receivers + 1 + senders % (atoms - 1)) % atoms, receivers])}
        rows = {name: own[name][:atoms] for name in ("positions", "forces")}
        return Batch([{**own, **rows, **edges, "shifts": own["shifts"][kept]}], batch.like)

    def predict(self, batch):
        outputs = self.model(batch.collated)
        return {name: outputs[name] for name in ("energy", "forces")}

    def layers(self, batch):
        interactions = self.model.interactions
        return [
            Layer(each, "forward", functools.partial(_interaction_in_pieces, each)) for each in interactions
        ]

    def graph(self, batch):
        """Only with this can ranks share a frame."""
        whole, framework = batch.collated, self.framework

        def predict(region):
            nodes, edges, edge_index = (
                framework.beside(a, batch.like) for a in (region.nodes, region.edges, region.edge_index)
            )
            own = {name: whole[name][nodes] for name in ("positions", "frame")}
            found = self.model({**whole, **own, "shifts": whole["shifts"][edges], "edge_index": edge_index})
            energies = found["atom_energies"] * framework.like(region.is_own, batch.like)
            return {
                "energy": framework.sum_rows(energies, own["frame"], len(batch.frames)),
                "forces": framework.sum_rows(
                    found["forces"] * (not region.borrows), nodes, len(whole["frame"])
                ),
            }

        return BatchGraph(framework.numpy(whole["positions"]), framework.numpy(whole["edge_index"]), predict)

    def loss(self, outputs, batch, pool):
        return Loss(toy.loss(outputs, batch.collated))

    def stock_gradient(self, batches):
        for batch, factor in batches:
            (toy.loss(self.model(batch.collated), batch.collated) * factor).backward()
