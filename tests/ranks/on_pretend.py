"""Scenarios for the engine on the pretend device, on two ranks."""

import functools
from unittest import mock

import pytest

import accum
from accum import buckets

K = 5


def train(kit, device, ranks, dtype="float64", weight=int, how="plain", scaled=False, fused=None, **options):
    """The weights after three windows, and the waits inside the last and at its boundary."""
    from gpu import pretend

    torch, generator = kit.lib, kit.lib.Generator().manual_seed(0)

    def random(*shape):
        return (0.3 * torch.randn(shape, generator=generator)).to(getattr(torch, dtype)).to(device)

    model = torch.nn.ParameterList([random(4, 4), random(4, 4), random(4), random(9)])
    model.register_buffer("offset", random(4))
    x = random(2, 6, 4)[kit.rank]
    scaler = torch.amp.GradScaler(device.type) if scaled else None
    group = kit.dist.group.WORLD if ranks > 1 else None
    optimizer = (
        torch.optim.SGD(model.parameters(), 0.1)
        if not fused
        else torch.optim.Adam(model.parameters(), fused=True)
    )
    acc = accum.Accumulator(model, optimizer, K, max_grad_norm=0.1, scaler=scaler, group=group, **options)

    def forward(x):
        return (x @ model[0]).tanh() @ model[1] + model[2] + model.offset

    for i in range(3 * K):
        if i == 2 * K:
            pretend.waits.clear()
        with acc.micro_step() as step:
            count = (
                6 if weight is int else torch.full((), 6 + i, device=device if weight == "device" else "cpu")
            )
            if how == "terms":
                step.backward({"a": forward(x).square().mean(), "b": forward(x).mean()}, {"a": count, "b": 2})
            elif how == "plain":
                step.backward(forward(x).square().mean(), count)
            else:
                step.backward_pieces(forward, x.split(1), torch.mean if how == "sum" else torch.norm, count)
            inside = list(pretend.waits)
        if i == 1:
            with acc.paused():
                state = acc.state_dict()
            acc.load_state_dict(state)
    return torch.cat([p.detach().cpu().flatten() for p in model]), inside, pretend.waits[len(inside) :]


def holds(kit, ranks, inside=0, extra=0, **options):
    from gpu import pretend

    expected, *_ = train(kit, kit.lib.device("cpu"), ranks, **options)
    with pretend.active():
        weights, *waits = train(kit, pretend.DEVICE, ranks, **options)
    kit.lib.testing.assert_close(weights, expected)
    assert len(waits[0]) <= inside and len(waits[1]) == ranks + extra, f"waits: {waits}"


CASES = {
    "plain": {},
    "a_fused_adam": {"dtype": "float32", "fused": True},
    "bfloat16": {"dtype": "bfloat16"},
    "a_scaler": {"dtype": "float32", "scaled": True, "weight": "device"},
    "the_noise_scale": {"noise_scale": True},
    "weights_on_the_device": {"weight": "device"},
    "weights_on_the_cpu": {"weight": "cpu"},
    "drop": {"nonfinite": "drop", "inside": K},
    "terms": {"how": "terms", "weight": "device", "noise_scale": True},
    "a_sum_in_pieces": {"how": "sum", "nonfinite": "drop", "inside": K},
    "a_norm_in_pieces": {"how": "norm", "inside": K},
}


def _both(kit, **options):
    holds(kit, 1, **options), holds(kit, 2, **options)


globals().update({f"check_{name}": functools.partial(_both, **options) for name, options in CASES.items()})


def check_on_gradients(kit):
    holds(kit, 1, extra=1, on_gradients=int), holds(kit, 2, on_gradients=int)


def check_many_buckets_cost_no_more_reads(kit):
    with mock.patch.multiple(buckets, ALONE=10, BUCKET=4):
        holds(kit, 2), holds(kit, 2, how="terms"), holds(kit, 2, on_gradients=int)


def check_parameters_on_the_cpu_in_a_group_that_cannot_carry_them(kit):
    from gpu import pretend

    expected, *_ = train(kit, kit.lib.device("cpu"), 2)
    with pretend.active():
        assert kit.lib.equal(train(kit, kit.lib.device("cpu"), 2)[0], expected)


def check_each_kind_of_fault_is_noticed(kit):
    from gpu import pretend

    from accum.backends.torch import arithmetic, link, scalars

    def adding_on_the_host(self, total, loss, factor):
        return total + self.read([self.of(loss)])[0] * factor

    def mixing_devices(tensors, factor):
        for tensor in tensors:
            tensor.mul_(kit.lib.full((1,), factor))

    def leaving_it_on_the_cpu(self, tensor):
        return tensor

    with (
        mock.patch.object(scalars.TorchScalars, "add_loss", adding_on_the_host),
        pytest.raises(AssertionError, match="waits"),
    ):
        holds(kit, 1)
    with (
        mock.patch.object(arithmetic, "multiply", mixing_devices),
        pytest.raises(RuntimeError, match="same device"),
    ):
        holds(kit, 1)
    planted = mock.patch.object(link.TorchLink, "_carried", leaving_it_on_the_cpu)
    with planted, pretend.active(), pytest.raises(RuntimeError, match="device type cpu"):
        train(kit, kit.lib.device("cpu"), 2)
