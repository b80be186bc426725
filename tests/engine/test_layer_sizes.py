"""Layers that update their edges, pieces of a size that accum chooses, and atoms that keep their graph."""

import gc
import weakref

import numpy as np
import pytest

import accum
from accum.passes.cut_layers import Layer, cutting
from accum.passes.graph_layer import Fields, GraphLayer
from accum.passes.subgraphs import EdgeList
from accum.plan import memory

from .test_in_pieces import WIDTH, assert_close, grad, integers, module, plain, rows_of, summed


def with_edges(layer, nodes, edges, edge_index, size):
    return accum.in_pieces(layer, nodes, edges, edge_index, size, updates_edges=True)


class Network:
    """Two layers in which an edge depends on all the edges into its receiver. Some nodes have no edges."""

    def __init__(self, kit, seed=0, count=7, edges=12):
        def forward(layer, x, e, index):
            self.seen.append(e.shape[0])
            message = (rows_of(kit, x, index[0]) @ layer.w * e).tanh()
            total = summed(kit, message, index[1], x.shape[0])
            return (x + total).tanh(), (e + rows_of(kit, total, index[1]).tanh(), message)

        rng, self.kit, self.seen = np.random.default_rng(seed), kit, []
        self.layers = [module(kit, forward, w=rng.normal(size=(WIDTH, WIDTH)) / 2) for _ in range(2)]
        self.x, self.e = (kit.param(rng.normal(size=(rows, WIDTH))) for rows in (count, edges))
        self.index = integers(kit, rng.choice(rng.integers(0, count, count), (2, edges)))

    def results(self, call, size):
        x, e = self.x * 1, self.e.tanh()
        for layer in self.layers:
            x, (e, message) = call(layer, x, e, self.index, size)
        energy = (x * x).sum() + (e * message).sum()
        loss = energy + sum((slope * slope).sum() for slope in grad(self.kit, energy, [self.x, self.e], True))
        loss.backward()
        return [x, e, loss, self.x.grad, self.e.grad, *(layer.w.grad for layer in self.layers)]


@pytest.mark.parametrize("seed", range(8))
def test_layers_that_update_edges_on_random_graphs(kit, seed):
    rng = np.random.default_rng(seed)
    count, edges, size = rng.integers(5, 12), rng.integers(1, 25), rng.integers(1, 5)
    assert_close(kit, *(Network(kit, seed, count, edges).results(call, size) for call in (with_edges, plain)))


def test_gradcheck_with_edges(torch_kit):
    net, torch = Network(torch_kit, count=4, edges=6), torch_kit.lib

    def forward(self, x, e):
        nodes, edges = with_edges(self.layer, x, e, net.index, 1)
        return nodes, *edges

    outer = module(torch_kit, forward, layer=net.layers[0])
    inputs = [t.detach().clone().requires_grad_() for t in (net.x, net.e, outer.layer.w)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(
            lambda x, e, w: torch.func.functional_call(outer, {"layer.w": w}, (x, e)), inputs, fast_mode=True
        )


def test_new_edges_that_are_not_local_are_refused(kit):
    net, layer = Network(kit, count=20, edges=50), module(kit, lambda self, x, e, i: (x, e - e.mean(0)))
    with pytest.raises(accum.ConfigError, match="distant nodes or edges"):
        with_edges(layer, net.x, net.e, net.index, 5)


def test_auto_is_one_plain_call_for_a_graph_that_fits(kit):
    small, larger = Network(kit), Network(kit, count=60, edges=400)
    for net, edges in ((small, 12), (larger, 400)):
        reference = Network(kit, count=net.x.shape[0], edges=edges).results(plain, None)
        assert_close(kit, net.results(with_edges, "auto"), reference)
        assert net.seen.count(edges) == 2
    assert small.seen == [12, 12]


def test_auto_cuts_a_graph_that_does_not_fit(kit, monkeypatch):
    monkeypatch.setattr(memory, "host_room", lambda *_: memory.Room(1, "the test"))
    net, reference = (Network(kit, count=12, edges=300) for _ in range(2))
    assert_close(kit, net.results(with_edges, "auto"), reference.results(plain, None))
    assert max(net.seen) < 300


def short_of_memory(kit, most, before=lambda layer, x: None):
    def forward(self, x, e, index):
        before(self, x)
        self.calls += 1
        if e.shape[0] > most:
            raise MemoryError
        return summed(kit, rows_of(kit, x, index[0]) * e, index[1], x.shape[0]) * self.calls

    return module(kit, forward, calls=0)


@pytest.mark.parametrize("edges", [200, 600])
def test_auto_tries_again_when_memory_runs_out(kit, edges):
    net, layer = Network(kit, count=50, edges=edges), short_of_memory(kit, 150)
    ours = accum.in_pieces(layer, net.x, net.e, net.index)
    theirs = short_of_memory(kit, edges)(net.x, net.e, net.index)
    assert_close(kit, *([y, *grad(kit, (y * y).sum(), [net.x])] for y in (ours, theirs)))
    assert layer.calls == 1
    gone = weakref.ref(layer)
    del layer, ours
    gc.collect()
    assert gone() is None


def test_auto_says_what_it_cannot_try_again(kit):
    x, e, star = kit.tensor(np.ones((3, 1))), kit.tensor(np.ones((9, 1))), integers(kit, [[0] * 9, [1] * 9])
    with pytest.raises(accum.AccumError, match="Node 1, with the 9 edges into it, does not fit"):
        accum.in_pieces(short_of_memory(kit, 5), x, e, star)
    with pytest.raises(accum.AccumError, match="changed its arguments in place"):
        accum.in_pieces(short_of_memory(kit, 5, lambda layer, x: x.add_(x)), x, e, star)


def described(layer):
    takes, gives = Fields(nodes=["x"], edges=["e"]), Fields(nodes=["x"], edges=["e", "message"])

    def in_pieces(cutter, method, x, e, index):
        def call(piece, own, needed):
            x, (e, message) = method(own["x"], own["e"], piece.edge_index)
            return {"x": x, "e": e, "message": message}

        graph = EdgeList(index.numpy(), x.shape[0])
        found = cutter.run(GraphLayer(call, takes, gives), [layer], graph, {"x": x, "e": e})
        return found["x"], (found["e"], found["message"])

    return Layer(layer, "forward", in_pieces)


@pytest.mark.parametrize("keep", [0, 0.2, 0.5, 0.95, 1])
def test_a_trainers_layers_with_a_share_kept(kit, keep):
    net, reference = (Network(kit, count=10, edges=30) for _ in range(2))
    with cutting(list(map(described, net.layers)), 2, keep):
        assert_close(kit, net.results(plain, None), reference.results(plain, None))
    receivers = net.index.numpy()[1]
    kept = max(atoms for atoms in range(int(10 * keep) + 1) if (receivers < atoms).mean() <= keep)
    recomputed = -(-(10 - kept) // 2)  # each runs for the energy, the forces, and both gradients
    assert len(net.seen) == 2 * (4 * recomputed + (keep > 0))


def test_a_kept_share_holds_no_more_than_its_share_of_the_edges(kit):
    net = Network(kit, count=10, edges=30)
    net.index = integers(kit, [np.arange(30) % 10, np.repeat(np.arange(10), [7, 7, 7, 3] + [1] * 6)])
    with cutting(list(map(described, net.layers)), 1, 0.5) as cutter:
        net.layers[0](net.x, net.e, net.index)
    assert max(net.seen) == 14 and cutter.least_kept == 0.2


@pytest.mark.parametrize("scaled", [False, True])
def test_training_leaves_out_the_gradient_of_the_geometry_unless_a_weight_has_gone_into_it(torch_kit, scaled):
    def run(cut):
        net, scale = Network(torch_kit, count=10, edges=30), torch_kit.lib.tensor(1.5, requires_grad=True)
        positions, weights = net.e.detach().requires_grad_(), [net.x, scale, net.layers[0].w]
        with cutting([described(net.layers[0])] * cut, 2, trained=weights):
            energy = net.layers[0](net.x * 1, positions * (scale if scaled else 1.5), net.index)[0].sum()
        (forces,) = grad(torch_kit, energy, [positions], True)
        (energy + (forces * forces).sum()).backward()
        return [forces, *(each.grad for each in weights if each.grad is not None)], positions.grad

    (ours, of_positions), (theirs, _) = run(True), run(False)
    assert len(ours) == len(theirs) == 3 + scaled and (of_positions is None) != scaled
    assert_close(torch_kit, ours, theirs)
