"""Optimizers and captured models that only PyTorch has. The CUDA tests skip without a GPU."""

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


def test_muon():
    assert compare(lambda params: torch.optim.Muon(params, lr=0.01)) < 1e-9


def test_heavyball_psgd(monkeypatch):
    heavyball = pytest.importorskip("heavyball", reason="HeavyBall cannot share an environment with Paddle")
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)
    psgd = functools.partial(heavyball.PSGDKron, lr=0.01, precond_init_scale=1.0)
    assert compare(psgd, dtype=torch.float32) < 1e-3


def test_inductor():
    assert compare(adam, lambda model, _: torch.compile(model)) < 1e-9


@needs_cuda
def test_cuda_graphs():
    assert compare(adam, lambda model, x: torch.cuda.make_graphed_callables(model, (x,)), "cuda") < 1e-9


@needs_cuda
def test_cuda_scaler():
    scaler = torch.amp.GradScaler("cuda")
    assert compare(adam, device="cuda", dtype=torch.float32, scaler=scaler, noise_scale=True) < 1e-3


@needs_cuda
def test_no_host_synchronisation_inside_a_cuda_window():
    model = torch.nn.Linear(8, 1).cuda()
    acc = accum.Accumulator(model, adam(model.parameters()), acc_freq=4, noise_scale=True)
    x, weight = torch.randn(4, 8, device="cuda"), torch.tensor(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for w in (4, weight, 4):
            with acc.micro_step() as step:
                step.backward(model(x).square().mean(), w)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert acc.flush().weight == 12
