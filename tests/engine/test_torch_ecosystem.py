"""Optimizers and captured models that only PyTorch has. tests/gpu has the rest of the CUDA tests."""

import contextlib
import copy
import functools

import pytest

import accum

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compare(make_optimizer, capture=lambda model, x: model, device="cpu", dtype=torch.float64, **options):
    """The largest difference from the large batch's weights, over the largest distance that they moved."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8, bias=False), torch.nn.Tanh(), torch.nn.Linear(8, 4, bias=False)]
    start = torch.nn.Sequential(*layers).to(device, dtype)
    windows = torch.randn(3, 16, 8, device=device, dtype=dtype)

    plain = copy.deepcopy(start)
    torch.manual_seed(1)
    optimizer = make_optimizer(plain.parameters())
    for x in windows:
        plain(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = capture(copy.deepcopy(start), windows[0, :4])
    torch.manual_seed(1)
    optimizer, steps = make_optimizer(model.parameters()), []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    acc = accum.Accumulator(model, optimizer, acc_freq=4, **options)
    for x in windows.reshape(-1, 4, 8):
        with acc.micro_step() as step:
            step.backward(model(x).square().mean())
    assert len(steps) == 3

    def flat(m):
        return torch.nn.utils.parameters_to_vector(m.parameters())

    return ((flat(model) - flat(plain)).abs().max() / (flat(start) - flat(plain)).abs().max()).item()


def adam(params):
    return torch.optim.Adam(params, lr=0.01)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")
def test_muon():
    assert compare(lambda params: torch.optim.Muon(params, lr=0.01)) < 1e-9


def test_heavyball_psgd(monkeypatch):
    heavyball = pytest.importorskip("heavyball", reason="HeavyBall cannot share an environment with Paddle")
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)
    psgd = functools.partial(heavyball.PSGDKron, lr=0.01, precond_init_scale=1.0)
    assert compare(psgd, dtype=torch.float32) < 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_adam_and_its_hooks_get_the_clipped_gradient(kind, device):
    torch.manual_seed(0)
    model, norms = torch.nn.Linear(8, 4).to(device), []
    # A large epsilon, or Adam would hide a wrong scale.
    optimizer = kind(model.parameters(), lr=0.1, eps=0.1, weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def note(*_):
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())

    optimizer.register_step_pre_hook(note)
    acc = accum.Accumulator(model, optimizer, 3, scheduler=scheduler, max_grad_norm=0.1, on_update=note)
    for x in torch.randn(9, 4, 8).to(device):
        with acc.micro_step() as step:
            step.backward(model(x).square().mean(), 5)
    assert norms == pytest.approx([0.1] * 6, rel=1e-6)

    torch.manual_seed(0)
    plain = torch.nn.Linear(8, 4).to(device)
    optimizer = kind(plain.parameters(), lr=0.1, eps=0.1, weight_decay=0.1)
    for x in torch.randn(9, 4, 8).to(device).reshape(3, 12, 8):
        plain(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.5
    torch.testing.assert_close(model.weight, plain.weight, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "size", "clip", "tolerance"),
    [(torch.float64, 3.0, 0.7, 1e-15), (torch.float32, 1e18, 1e-25, 1e-6)],
)
def test_a_factor_that_float32_cannot_hold_is_applied_in_parts(dtype, size, clip, tolerance):
    model, seen = torch.nn.Linear(1, 1, bias=False, dtype=dtype), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    acc = accum.Accumulator(
        model, optimizer, max_grad_norm=clip, on_update=lambda _: seen.append(model.weight.grad.item())
    )
    with acc.micro_step() as step:
        step.backward(model.weight.sum() * size)
    assert seen == pytest.approx([clip], rel=tolerance, abs=0)


@pytest.mark.slow
def test_inductor():
    assert compare(adam, lambda model, _: torch.compile(model)) < 1e-9


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_with_buffers_and_in_pieces():
    assert compare(adam, lambda model, _: torch.jit.script(model)) < 1e-9
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(1)))
    acc = accum.Accumulator(model, adam(model.parameters()), acc_freq=2)
    with pytest.warns(UserWarning, match="BatchNorm"), acc.micro_step() as step:
        step.backward_pieces(model, torch.randn(3, 4, 2), lambda out: out.norm())
    assert model.state_dict()["1.num_batches_tracked"] == 3


def test_one_autocast_around_the_whole_loop_keeps_no_stale_casts():
    def trained(around):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        acc = accum.Accumulator(model, torch.optim.SGD(model.parameters(), 0.1), acc_freq=2)
        with torch.autocast("cpu") if around else contextlib.nullcontext():
            for x in torch.randn(12, 8, 4):
                with acc.micro_step() as step:
                    with torch.autocast("cpu"):
                        out = model(x)
                    step.backward(out.float().square().mean())
        return model.weight.detach()

    assert torch.equal(trained(around=True), trained(around=False))


@pytest.mark.parametrize(("dynamic", "donates"), [(False, True), (True, False), (True, True)])
def test_terms_through_a_compiled_model(dynamic, donates):
    from torch._functorch import config

    torch.compiler.reset()
    torch.manual_seed(0)
    model, x, seen = (
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)),
        torch.randn(5, 4),
        [],
    )
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    compiled = torch.compile(model, backend="aot_eager", dynamic=dynamic)
    acc = accum.Accumulator(
        compiled, adam(model.parameters()), on_update=lambda _: seen.append(model[0].weight.grad)
    )

    def window():
        with config.patch(donated_buffer=donates), acc.micro_step() as step:
            step.backward(dict(zip("ab", compiled(x).sum(0), strict=True)))

    if dynamic and donates:
        with pytest.raises(accum.AccumError, match="donated_buffer = False before the first forward"):
            window()
        assert not seen
    else:
        window()
        torch.testing.assert_close(seen[0], expected)
