"""`in_pieces` against the plain call of the same layer."""

import collections
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import accum
from accum.passes.subgraphs import EdgeList

WIDTH = 3


def rows_of(kit, tensor, index):
    """As a product with a matrix, which has derivatives of every order on both frameworks."""
    return kit.tensor(np.eye(tensor.shape[0])[index.numpy()]) @ tensor


def summed(kit, tensor, index, count):
    return kit.tensor(np.eye(count)[index.numpy()].T) @ tensor


def module(kit, forward, **members):
    layer = type("Layer", (kit.base,), {"forward": forward})()
    for name, member in members.items():
        setattr(layer, name, kit.param(member) if isinstance(member, np.ndarray) else member)
    return layer


def talker(kit, rng, drop=None):
    """It has a tied, a frozen and an unused parameter, an input of integers, and two results."""

    def forward(self, nodes, edges, edge_index):
        (features, kinds), (senders, receivers) = nodes, (edge_index[0], edge_index[1])
        heard = rows_of(kit, features, senders) @ self.send + rows_of(kit, features, receivers) @ self.tied
        message = (heard * (edges @ self.frozen)).tanh()
        total = summed(kit, self.drop(message) if drop else message, receivers, features.shape[0])
        return (total @ self.mix + features).tanh() * kit.cast(kinds, "float64"), total * total

    weights = {name: rng.normal(size=(WIDTH, WIDTH)) / 2 for name in ("send", "mix", "frozen", "unused")}
    layer = module(kit, forward, drop=drop, **weights)
    layer.tied = layer.send
    kit.freeze(layer.frozen)
    return layer


def integers(kit, values, dtype=np.int64):
    return getattr(kit.lib, "to_tensor", kit.lib.tensor)(np.asarray(values, dtype))


def grad(kit, output, inputs, create_graph=False):
    function = kit.lib.autograd.grad if kit.name == "torch" else kit.lib.grad
    return function([output], inputs, create_graph=create_graph, retain_graph=True)


def plain(layer, nodes, edges, edge_index, size):
    return layer(nodes, edges, edge_index)


class Network:
    """Two layers on a random graph, which has nodes without edges, repeated edges and loops."""

    def __init__(self, kit, seed=0, count=7, edges=12, drop=None):
        rng = np.random.default_rng(seed)
        self.kit, self.layers = kit, [talker(kit, rng, drop) for _ in range(2)]
        self.model = kit.nn.Sequential(*self.layers)
        self.x, self.e = (kit.param(rng.normal(size=(rows, WIDTH))) for rows in (count, edges))
        self.kinds = integers(kit, rng.integers(1, 3, (count, 1)))
        self.index = integers(kit, rng.choice(rng.integers(0, count, count), (2, edges)))
        self.trained = [p for layer in self.layers for p in (layer.send, layer.mix)]

    def energy(self, call, size):
        features, edges = self.x * 1, self.e.tanh()
        for layer in self.layers:
            features, squares = call(layer, (features, self.kinds), edges, self.index, size)
        return (features * features).sum() + squares.sum()

    def loss(self, call, size):
        energy = self.energy(call, size)
        return energy + sum((slope * slope).sum() for slope in grad(self.kit, energy, [self.x, self.e], True))


def assert_close(kit, ours, theirs, tolerance=1e-12):
    for mine, reference in zip(ours, theirs, strict=True):
        scale = max(1, np.abs(kit.numpy(reference)).max())
        np.testing.assert_allclose(kit.numpy(mine), kit.numpy(reference), rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("seed", range(12))
def test_a_force_loss_on_random_graphs(kit, seed):
    rng, results = np.random.default_rng(seed), []
    count, edges, size = rng.integers(2, 12), rng.integers(1, 25), rng.integers(1, 5)
    for call in (accum.in_pieces, plain):
        net = Network(kit, seed, count, edges)
        loss = net.loss(call, size)
        assert all(p.grad is None for p in net.trained), "the forces' pass must leave no gradient"
        loss.backward()
        assert all(p.grad is None for layer in net.layers for p in (layer.frozen, layer.unused))
        results.append([loss, *(p.grad for p in (net.x, net.e, *net.trained))])
    assert_close(kit, *results)


def test_three_orders_under_grad_with_respect_to_inputs_and_parameters(kit):
    results = []
    for call in (accum.in_pieces, plain):
        net = Network(kit)
        value, leaves, found = net.energy(call, 2), [net.x, net.e, *net.trained], []
        for more in (True, True, False):
            slopes = grad(kit, value, leaves, more)
            value = sum((slope * slope).sum() for slope in slopes) / 100
            found += slopes
        assert all(p.grad is None for p in leaves)
        results.append(found)
    assert_close(kit, *results)


def test_gradcheck(torch_kit):
    net, torch = Network(torch_kit, count=4, edges=6), torch_kit.lib
    layer = net.layers[0]
    outer = module(
        torch_kit, lambda _, x, e: accum.in_pieces(layer, (x, net.kinds), e, net.index, 2), a=layer
    )

    def function(x, e, send, mix):
        return torch.func.functional_call(outer, {"a.send": send, "a.mix": mix}, (x, e))

    inputs = [t.detach().clone().requires_grad_() for t in (net.x, net.e, layer.send, layer.mix)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_dropout_has_one_mask_for_every_derivative(kit):
    def noisy():
        def forward(self, message):  # Paddle's own dropout has no second derivative in every version
            return (
                message * kit.cast(kit.lib.rand(message.shape) > 0.5, "float64") if self.training else message
            )

        kit.seed(3)
        return Network(kit, drop=module(kit, forward))

    def loss_at(step):
        net = noisy()
        net.layers[0].send = net.layers[0].tied = kit.param(kit.numpy(net.layers[0].send) + step)
        return float(kit.numpy(net.loss(accum.in_pieces, 2)))

    net = noisy()
    loss = net.loss(accum.in_pieces, 2)
    net.model.eval()
    loss.backward()
    after = kit.numpy(kit.lib.rand([4]))
    assert not net.layers[0].drop.training
    assert float(kit.numpy(loss)) != float(kit.numpy(net.loss(accum.in_pieces, 2)))
    slope = (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6
    assert kit.numpy(net.layers[0].send.grad).sum() == pytest.approx(slope, rel=1e-6)
    noisy().energy(accum.in_pieces, 2)
    assert (kit.numpy(kit.lib.rand([4])) == after).all(), "the backward passes must not move the generator"


def test_a_parameters_hook_sees_the_whole_gradient_once(kit):
    seen = []
    for call in (accum.in_pieces, plain):
        net = Network(kit)
        loss = net.loss(call, 2)
        net.layers[0].mix.register_hook(lambda gradient: seen.append(gradient.clone()))
        loss.backward()
    assert len(seen) == 2
    assert_close(kit, seen[:1], seen[1:])


def test_inside_a_window(kit):
    ours, reference = Network(kit), Network(kit)
    graphs = [Network(kit, seed).index for seed in (1, 2)]
    acc = accum.Accumulator(ours.model, kit.sgd(ours.trained, 0.125)[0], acc_freq=2)
    total = 0
    for weight, ours.index in zip((1, 3), graphs, strict=True):
        with acc.micro_step() as step:
            step.backward(ours.loss(accum.in_pieces, 3), weight=weight)
        reference.index = ours.index
        total = total + reference.loss(plain, 3) * (weight / 4)
    total.backward()
    kit.sgd(reference.trained, 0.125)[0].step()
    assert_close(kit, ours.trained, reference.trained)


def test_autocast_and_a_scaler(torch_kit):
    torch, dtypes, results = torch_kit.lib, set(), []

    def forward(self, nodes, edges, edge_index):
        message = self.linear(nodes[edge_index[0]] * edges)
        dtypes.add(message.dtype)
        return torch.zeros_like(nodes).index_add(0, edge_index[1], message.tanh().float())

    for call in (accum.in_pieces, plain):
        torch.manual_seed(0)
        layer, net = module(torch_kit, forward, linear=torch.nn.Linear(WIDTH, WIDTH)), Network(torch_kit)
        optimizer, scaler = torch.optim.SGD(layer.parameters(), 1.0), torch.amp.GradScaler("cpu")
        acc = accum.Accumulator(layer, optimizer, scaler=scaler)
        with acc.micro_step() as step:
            with torch.autocast("cpu", torch.bfloat16):
                energy = call(layer, net.x.float(), net.e.float(), net.index, 2).square().sum()
            step.backward(grad(torch_kit, energy, [net.x], True)[0].square().sum())
        results.append(list(layer.parameters()))
    assert dtypes == {torch.bfloat16}
    assert_close(torch_kit, *results, tolerance=0.03)


def test_inside_a_compiled_model(torch_kit):
    net = Network(torch_kit)
    compiled = torch_kit.lib.compile(net.energy, backend="eager")
    energies = compiled(accum.in_pieces, 2), net.energy(plain, 2)
    assert_close(torch_kit, *(grad(torch_kit, energy, [net.x, *net.trained]) for energy in energies))


def test_a_finished_pass_holds_nothing(kit):
    """The collector cannot see a cycle that goes through a framework's graph."""
    net = Network(kit)
    net.loss(accum.in_pieces, 2).backward()
    net.loss(accum.in_pieces, 2)  # as in validation
    layers = [weakref.ref(layer) for layer in net.layers]
    del net
    gc.collect()
    assert [layer() for layer in layers] == [None, None]


def test_only_one_pieces_inner_tensors_are_alive(torch_kit):
    net, alive, most = Network(torch_kit, count=12, edges=40), weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)
            most[-1] = max(most[-1], sum(saved.tensor.numel() for saved in alive))

    for call in (accum.in_pieces, plain):
        most.append(0)
        gc.collect()
        with torch_kit.lib.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            net.loss(call, 1).backward()
        assert not alive
    assert most[0] < most[1] / 3


def test_the_forces_pass_spends_nothing_on_parameters(torch_kit):
    net, tracked = Network(torch_kit), set()
    energy = net.energy(accum.in_pieces, 2)
    net.layers[0].register_forward_pre_hook(lambda layer, _: tracked.add(layer.send.requires_grad))
    grad(torch_kit, energy, [net.x], True)
    assert tracked == {False}


def test_forms_of_arguments_and_results(kit):
    Pair = collections.namedtuple("Pair", "doubled positive")

    def forward(self, nodes, edges, edge_index):
        assert edges == () and edge_index.dtype == index.dtype
        return Pair(nodes.add_(nodes), nodes > 0)

    x, index = kit.param([[1.0], [-2.0], [3.0]]), integers(kit, [[0], [1]], np.int32)
    result = accum.in_pieces(module(kit, forward), x * 1, (), index, 2)
    result.doubled.sum().backward()
    assert result.positive.numpy().tolist() == [[True], [False], [True]]
    assert kit.numpy(result.doubled).tolist() == [[2], [-4], [6]] and (kit.numpy(x.grad) == 2).all()
    with kit.no_grad():
        assert not kit.has_graph(accum.in_pieces(module(kit, forward), x * 1, (), index, 2).doubled)


def test_a_graph_without_edges(kit):
    layer = module(kit, lambda self, nodes, edges, index: nodes * self.w, w=np.array([2.0]))
    x, none = kit.tensor([[1.0], [2.0]]), kit.tensor(np.zeros((0, 1)))
    accum.in_pieces(layer, x, none, integers(kit, np.zeros((2, 0))), 1).sum().backward()
    assert kit.numpy(layer.w.grad) == 3


def test_a_graph_that_fits_is_one_plain_call(kit):
    calls, x = [], kit.param([[1.0], [2.0]])
    layer = module(kit, lambda self, nodes, edges, index: calls.append(nodes) or nodes * nodes)
    accum.in_pieces(layer, x, (), integers(kit, [[0], [1]]), 2).sum().backward()
    assert len(calls) == 1 and calls[0] is x


@given(st.data(), st.integers(1, 9), st.integers(1, 4))
def test_subgraphs_hold_each_node_and_the_edges_into_it_once(data, count, size):
    node = st.integers(0, count - 1)
    index = np.array(data.draw(st.lists(st.tuples(node, node), max_size=20)), np.int64).reshape(-1, 2).T
    graphs = list(EdgeList(index, count).cut([*range(0, count, size), count]))
    assert np.concatenate([g.centres for g in graphs]).tolist() == list(range(count))
    for g in graphs:
        assert len(g.centres) <= size and len(set(g.nodes)) == len(g.nodes)
        if g.edges is None:
            assert not index.size and g.nodes.tolist() == g.centres.tolist()
            continue
        assert (g.nodes[: len(g.centres)] == g.centres).all() and (
            g.nodes[g.edge_index] == index[:, g.edges]
        ).all()
        heard = g.edges[g.edge_index[1] < len(g.centres)]
        assert heard.tolist() == np.flatnonzero(np.isin(index[1], g.centres)).tolist()


def test_what_cannot_be_right_is_refused_by_name(kit):
    x, e, index = kit.param(np.ones((3, 2))), kit.tensor(np.ones((2, 2))), integers(kit, [[0, 1], [1, 2]])
    same = module(kit, lambda self, nodes, edges, index: nodes)
    for arguments, message in [
        ((lambda *_: x, x, e, index, 1), "The layer is a function"),
        ((same, x, e, index, 0), "size is 0"),
        ((same, x, e, index, 1.5), "size is 1.5"),
        ((same, x, e, index[0], 1), r"edge_index is a tensor of shape \(2,\)"),
        ((same, x, e, e, 1), "edge_index holds float64"),
        ((same, x, e, index + 1, 1), "edge_index goes from 1 to 3, but the nodes are 0 to 2"),
        ((same, x, e, index - 1, 1), "edge_index goes from -1"),
        ((same, (x, e), e, index, 1), r"nodes holds a tensor of shape \(2, 2\).* each node \(3\)"),
        ((same, (), e, index, 1), "nodes is empty"),
        ((same, x, x, index, 1), r"edges holds .* each edge \(2\)"),
        ((same, x, {"a": e}, index, 1), "edges holds a dict"),
        ((module(kit, lambda self, nodes, edges, _: edges), x, e, index, 1), "The layer's result holds"),
        ((module(kit, lambda self, nodes, *_: nodes * x[0]), x, e, index, 1), "neither an argument nor"),
        ((module(kit, same.forward, norm=kit.batch_norm(2)), x, e, index, 1), "holds a BatchNorm1"),
        ((same, x, e, index, "all"), "size is 'all'"),
        ((same, x, e, index, 1, "yes"), "updates_edges is 'yes'"),
        ((same, x, e, index, 1, True), "it must be a pair"),
        ((module(kit, lambda self, nodes, *_: (nodes, nodes)), x, e, index, 1, True), "second result holds"),
        ((module(kit, lambda self, *given: given[:2]), x, e, index, 1), "pass updates_edges=True"),
    ]:
        with pytest.raises(accum.ConfigError, match=message):
            accum.in_pieces(*arguments)


def test_a_layer_that_fails_keeps_its_parameters(kit):
    net = Network(kit)
    layer, loss = net.layers[1], net.energy(accum.in_pieces, 2)
    before = list(layer.parameters())
    layer.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        loss.backward()
    assert all(a is b for a, b in zip(before, layer.parameters(), strict=True))


def test_a_layer_that_assigns_a_weight_back_keeps_its_parameter(torch_kit):
    """As MACE's LoRA does."""

    def forward(self, nodes, edges, edge_index):
        weight = self._parameters.pop("w")
        self.w = weight * 2
        result = nodes * self.w
        self.w = self._parameters["w"] = weight
        return result

    layer, index = module(torch_kit, forward, w=np.array([1.0])), integers(torch_kit, [[0], [1]])
    weight = layer.w
    accum.in_pieces(layer, torch_kit.tensor([[1.0], [2.0]]), (), index, 1).sum().backward()
    assert layer.w is weight and weight.grad == 6
