"""The engine's part of `make gpu-check`. Each check takes a device, and returns its figures or raises."""

import contextlib
import copy
import importlib.util
import io
import re
import resource
import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import accum

K, ROWS = 4, 8


class Skipped(Exception):
    pass


def network(device, dtype=torch.float64, width=16, depth=2):
    torch.manual_seed(0)
    layers = [part for _ in range(depth) for part in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers).to(device, dtype)


def sgd(params):
    return torch.optim.SGD(params, 0.1, momentum=0.5)


def verdict(start, trained, reference, limit):
    """The largest difference from the reference's weights, over the largest distance that those moved."""
    start, trained, reference = (
        torch.nn.utils.parameters_to_vector(model.parameters()).double()
        for model in (start, trained, reference)
    )
    error = ((trained - reference).abs().max() / (start - reference).abs().max()).item()
    assert error <= limit, f"error {error:.1e}, above {limit:.0e}"
    return f"error {error:.1e} (limit {limit:.0e})"


def large_batches(start, losses, optimizer=sgd):
    """A plain loop. Each of `losses` is a function of the model."""
    model = copy.deepcopy(start)
    stepper = optimizer(model.parameters())
    for loss in losses:
        loss(model).backward()
        stepper.step(), stepper.zero_grad()
    return model


def square(x, model):
    return model(x).square().mean()


def against_the_large_batch(
    device, dtype=torch.float64, limit=1e-9, optimizer=sgd, wrap=None, autocast=None, resume=False, **options
):
    start = network(device, dtype)
    windows = torch.randn(4, K * ROWS, 16, device=device).to(dtype)
    reference = large_batches(start, [partial(square, x) for x in windows], optimizer)
    bare = copy.deepcopy(start)
    model, stepper = wrap(bare, windows[0, :ROWS].clone()) if wrap else bare, optimizer(bare.parameters())
    acc = accum.Accumulator(model, stepper, K, **options)
    for i, x in enumerate(windows.reshape(-1, ROWS, 16)):
        with acc.micro_step() as step:
            with torch.autocast(device, autocast) if autocast else contextlib.nullcontext():
                out = model(x)
            step.backward(
                out.to(dtype).square().mean(), torch.full((), ROWS, device=device) if i % 2 else ROWS
            )
        if resume and i == K + 1:
            torch.save(acc.state_dict(), file := io.BytesIO())
            acc.discard()
            acc = accum.Accumulator(model, stepper, K, **options)
            acc.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    assert acc.counters.updates == 4, acc.counters
    return verdict(start, bare, reference, limit)


def float16_with_a_scaler(device):
    scaler = torch.amp.GradScaler(device, 1024.0)
    detail = against_the_large_batch(device, torch.float32, 1e-2, autocast=torch.float16, scaler=scaler)
    model = network(device, torch.float32)
    with accum.Accumulator(model, sgd(model.parameters()), scaler=scaler).micro_step() as step:
        step.backward(model(torch.ones(1, 16, device=device)).sum() * torch.inf)
    assert not step.update.applied and scaler.get_scale() == 512, "an overflow was not skipped"
    return detail


def bfloat16_parameters(device):
    model, seen = torch.nn.Linear(1, 1, bias=False).to(device, torch.bfloat16), []
    acc = accum.Accumulator(
        model, sgd(model.parameters()), 1024, on_update=lambda _: seen.append(model.weight.grad.item())
    )
    for _ in range(1024):
        with acc.micro_step() as step:
            step.backward(model.weight.sum() * 1.25)
    assert seen == [1.25], seen
    return "1,024 gradients, summed exactly"


def adam(device, **options):
    if device == "cpu" and options.pop("capturable", False):
        options["foreach"] = True  # the nearest that the CPU has
    optimizer = partial(
        torch.optim.Adam, lr=0.01, eps=0.1, **options
    )  # a small epsilon would hide a wrong scale
    return against_the_large_batch(device, torch.float32, 1e-4, optimizer)


def graphed_callables(device):
    def capture(model, x):
        return (
            torch.cuda.make_graphed_callables(model, (x,)) if device == "cuda" else torch.jit.trace(model, x)
        )

    return against_the_large_batch(device, wrap=capture)


def reduce_overhead(device):
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    return against_the_large_batch(device, wrap=lambda model, _: torch.compile(model, **options))


def a_group_of_one(device):
    """With an `allreduce`, the whole path for several ranks runs on one."""
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    try:
        options = {
            "group": dist.group.WORLD,
            "allreduce": lambda tensors: [dist.all_reduce(t) for t in tensors],
        }
        against_the_large_batch("cpu", group=dist.group.WORLD)
        return against_the_large_batch(
            device, wrap=lambda m, _: torch.nn.parallel.DistributedDataParallel(m), **options
        )
    finally:
        dist.destroy_process_group()


def energy_and_force(model, frames):
    x = torch.cat(frames).requires_grad_()
    energy = torch.stack([part.sum() for part in model(x).split([len(frame) for frame in frames])])
    return energy, torch.autograd.grad(energy.sum(), x, create_graph=True)[0]


def two_terms(outputs):
    return {"energy": outputs[0].square().mean(), "force": outputs[1].square().mean()}


def a_potential(device, how):
    def whole(outputs):
        return sum(two_terms(outputs).values()) ** (0.5 if how == "root" else 1)

    start = network(device)
    frames = [0.1 * torch.randn(atoms, 16, device=device).double() for atoms in (2, 9, 4, 1, 7, 3)]
    slow = partial(torch.optim.SGD, lr=1e-3)
    reference = large_batches(start, [lambda model: whole(energy_and_force(model, frames))] * 3, slow)
    model, pieces = copy.deepcopy(start), [frames[:2], frames[2:3], frames[3:]]
    acc = accum.Accumulator(model, slow(model.parameters()), 3 if how == "terms" else 1)
    for piece in pieces * (3 if how == "terms" else 1):
        with acc.micro_step() as step:
            if how == "terms":
                counts = {"energy": len(piece), "force": sum(map(len, piece))}
                step.backward(two_terms(energy_and_force(model, piece)), counts)
            else:
                step.backward_pieces(partial(energy_and_force, model), pieces, whole)
    return verdict(start, model, reference, 1e-9)


def dropout_in_pieces(device):
    start, pieces = (
        network(device).append(torch.nn.Dropout()),
        torch.randn(3, ROWS, 16, device=device).double(),
    )
    torch.manual_seed(1)
    reference = large_batches(start, [lambda model: torch.cat([model(x) for x in pieces]).norm()])
    model = copy.deepcopy(start)
    torch.manual_seed(1)
    with accum.Accumulator(model, sgd(model.parameters())).micro_step() as step:
        step.backward_pieces(model, pieces, torch.norm)
    return verdict(start, model, reference, 1e-9)


@contextlib.contextmanager
def only_this_much_more(device, size):
    if device == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
        restore = partial(torch.cuda.set_per_process_memory_fraction, 1.0)
    else:
        held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        restore = partial(
            resource.setrlimit, resource.RLIMIT_DATA, before := resource.getrlimit(resource.RLIMIT_DATA)
        )
        resource.setrlimit(resource.RLIMIT_DATA, (held + size, before[1]))
    try:
        yield
    finally:
        restore()


def split(device, max_size):
    """With a number, an allocation has to fail. With "auto", none may."""

    def forward(at):  # 32 MB a row
        sizes.append(at.stop - at.start)
        return model(x[at]).unsqueeze(-1).expand(-1, -1, 2**18).exp().mean(-1)

    start, x, sizes = network(device), torch.randn(16, 16, device=device).double(), []
    reference = large_batches(start, [lambda model: model(x).exp().mean()])
    model = copy.deepcopy(start)
    acc = accum.Accumulator(model, sgd(model.parameters()), max_size=max_size)
    with only_this_much_more(device, 400 * 2**20), acc.micro_step() as step:
        step.backward_split(forward, [1] * len(x), torch.mean)
    assert sizes[-1] < len(x) and (len(x) in sizes) == (max_size != "auto"), sizes
    return f"pieces of {sizes[-2]}; {verdict(start, model, reference, 1e-9)}"


def layer_in_pieces(device):
    class Layer(torch.nn.Sequential):
        def forward(self, nodes, lengths, index):
            return nodes.index_add(0, index[1], super().forward(nodes[index[0]] * lengths))

    def loss(run, model):
        x = places.clone().requires_grad_()
        energy = run(model, x, (x[index[0]] - x[index[1]]).square().mean(1, keepdim=True), index).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0].square().mean()

    start, places = Layer(*network(device)), torch.randn(40, 16, device=device).double()
    index = torch.randint(40, (2, 300), device=device)
    ways = Layer.__call__, partial(accum.in_pieces, size=7)
    reference, model = (large_batches(start, [partial(loss, run)]) for run in ways)
    return verdict(start, model, reference, 1e-9)


def synchronisations(device):
    model, x, counts = network(device), torch.randn(ROWS, 16, device=device).double(), []
    acc = accum.Accumulator(model, sgd(model.parameters()), K, max_grad_norm=1e-3, noise_scale=True)
    watch = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda _: None
    for i in range(2 * K):
        weight = torch.full((), ROWS, device=device) if i % 2 else ROWS
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            watch("warn")
            with acc.micro_step() as step:
                step.backward(square(x, model), weight)
            watch("default")
        counts.append(sum("called a synchronizing" in str(w.message) for w in caught))
    assert counts[K:] == [0] * (K - 1) + [device == "cuda"], counts
    return f"{sum(counts[K:-1])} inside a window, {counts[-1]} at its boundary"


def lightning_callback(device):
    if not importlib.util.find_spec("lightning"):
        raise Skipped("Lightning is not installed")
    import lightning

    from accum.lightning import Accumulate

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return {"loss": square(x, self.model), "weight": len(x)}

        def configure_optimizers(self):
            return sgd(self.parameters())

    start, module = network("cpu"), Module()
    data = [torch.randn(rows, 16).double() for rows in (8, 3, 5, 1, 6)]
    reference = large_batches(start, [partial(square, torch.cat(window)) for window in (data[:3], data[3:])])
    module.model = copy.deepcopy(start)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        accumulate_grad_batches=3,
        callbacks=[Accumulate()],
        **quiet,
    )
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None))
    return verdict(start, module.model.cpu(), reference, 1e-9)


def speed(device, depth, width):
    """A window under accum, over one by hand: the median of paired ratios."""
    models = [network(device, torch.float32, width, depth) for _ in range(2)]
    steppers = [torch.optim.Adam(model.parameters(), 1e-6, fused=True) for model in models]
    acc, data = (
        accum.Accumulator(models[0], steppers[0], K, max_grad_norm=1e-6),
        torch.randn(K, ROWS, width, device=device),
    )

    def with_accum():
        for x in data:
            with acc.micro_step() as step:
                step.backward(square(x, models[0]))

    def by_hand():
        for x in data:
            (square(x, models[1]) / K).backward()
        torch.nn.utils.clip_grad_norm_(models[1].parameters(), 1e-6, error_if_nonfinite=True)
        steppers[1].step(), steppers[1].zero_grad()

    def seconds(window):
        start = time.perf_counter()
        window()
        getattr(torch, device).synchronize()
        return time.perf_counter() - start

    pairs = [(seconds(with_accum), seconds(by_hand)) for _ in range(100 if device == "cuda" else 5)][2:]
    ratio, plain = statistics.median(a / b for a, b in pairs), statistics.median(b for _, b in pairs)
    return f"{ratio:.2f} x the {plain * 1e3:.1f} ms by hand"


ALL = {
    "float64": partial(against_the_large_batch, noise_scale=True),
    "float16 with a scaler": float16_with_a_scaler,
    "bfloat16 autocast": partial(
        against_the_large_batch, dtype=torch.float32, limit=5e-2, autocast=torch.bfloat16
    ),
    "bfloat16 parameters": bfloat16_parameters,
    "fused Adam": partial(adam, fused=True),
    "capturable Adam": partial(adam, capturable=True),
    "resume inside a window": partial(against_the_large_batch, resume=True),
    "terms": partial(a_potential, how="terms"),
    "pieces of a sum": partial(a_potential, how="sum"),
    "pieces of a root": partial(a_potential, how="root"),
    "dropout in pieces": dropout_in_pieces,
    "out of memory": partial(split, max_size=16),
    "a measured limit": partial(split, max_size="auto"),
    "a layer in pieces": layer_in_pieces,
    "host synchronisations": synchronisations,
    "a group of one (NCCL on a GPU)": a_group_of_one,
    "Lightning callback": lightning_callback,
    "speed, 100 layers of 64": partial(speed, depth=100, width=64),
    "speed, 8 layers of 1024": partial(speed, depth=8, width=1024),
    # Last, since a capture that fails can spoil the process.
    "graphed callables": graphed_callables,
    "reduce-overhead": reduce_overhead,
}
