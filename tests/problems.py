"""Small models and data, the plain large-batch loop that is the reference, and the loop under test."""

from typing import NamedTuple

import numpy as np

import accum

SHAPES = {"w": (3, 5), "bias": (5,), "a": (5, 2), "b": (5, 2), "c": (5, 4), "never": (5, 2), "frozen": (5,)}


def module(kit, forward, dtypes=None, **values):
    """A model with these parameters, whose forward is `forward(model, ...)`."""

    class Model(kit.base):
        def forward(self, *args):
            return forward(self, *args)

    model = Model()
    for name, value in values.items():
        param = kit.param(value, dtypes if isinstance(dtypes, str) else (dtypes or {}).get(name, "float64"))
        if kit.name == "paddle":
            param.name = name  # an optimizer's saved state goes by it
        setattr(model, name, param)
    return model


def net(kit, seed=0):
    """A trunk with heads of equal (a, b) and unequal (c) size, an unused head and a frozen part."""

    def forward(self, x, head):
        if head == "force":  # through double backward, and blind to the output's offset
            kit.freeze(x, False)
            energy = ((x @ self.w + self.bias).tanh() @ self.a).sum() + self.b.sum()
            return kit.derivative(energy, x)
        hidden = (x @ self.w + self.bias + self.frozen).tanh()
        if head == "tied":
            return hidden @ self.twin.T
        return hidden @ getattr(self, head)

    rng = np.random.default_rng(seed)
    model = module(kit, forward, **{name: rng.normal(size=s) for name, s in SHAPES.items()})
    model.twin = model.w
    kit.freeze(model.frozen)
    return model


class Batch(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    head: str


def batches(sizes, seed=0, heads=("a",)):
    rng = np.random.default_rng(seed)
    width = {"a": 2, "b": 2, "c": 4, "force": 3, "tied": 3}
    chosen = [heads[i % len(heads)] for i in range(len(sizes))]
    return [
        Batch(rng.normal(size=(n, 3)), rng.normal(size=(n, width[h])), h)
        for n, h in zip(sizes, chosen, strict=True)
    ]


def summed_loss(kit, model, batch):
    error = model(kit.tensor(batch.x), batch.head) - kit.tensor(batch.y)
    return (error * error).sum()


def mean_loss(kit, model, batch):
    return summed_loss(kit, model, batch) / float(len(batch.x))


def chunks(items, size):
    return [items[i : i + size] for i in range(0, len(items), size)]


def pooled(shards, lengths):
    """The windows over all ranks, where rank r closes one every lengths[r] batches."""
    each = [chunks(shard, k) for shard, k in zip(shards, lengths, strict=True)]
    return [[b for own in each if i < len(own) for b in own[i]] for i in range(max(map(len, each)))]


def weights(kit, model):
    return np.concatenate([kit.numpy(p).ravel() for p in model.parameters()])


class Result(NamedTuple):
    weights: np.ndarray
    losses: list
    norms: list
    rates: list


def large_batch(kit, windows, clip=None, model=None, **adamw):
    """Each window as one batch, in a plain loop without accum."""
    model = model or net(kit)
    optimizer, scheduler = kit.adamw(model.parameters(), **adamw)
    losses, norms, rates = [], [], []
    for window in windows:
        loss = None
        for head in dict.fromkeys(b.head for b in window):
            x, y = (np.concatenate([b[i] for b in window if b.head == head]) for i in (0, 1))
            term = summed_loss(kit, model, Batch(x, y, head)) / float(sum(len(b.x) for b in window))
            loss = term if loss is None else loss + term
        loss.backward()
        used = [p for p in model.parameters() if p.grad is not None]
        norm = float(np.sqrt(sum((kit.numpy(p.grad) ** 2).sum() for p in used)))
        for param in used if clip and norm > clip else ():
            kit.scale_grad(param, clip / norm)
        losses.append(loss.item()), norms.append(norm), rates.append(kit.rate(optimizer))
        optimizer.step()
        if scheduler:
            scheduler.step()
        kit.clear(optimizer)
    return Result(weights(kit, model), losses, norms, rates)


class Run:
    """A model under accum, with AdamW and a schedule."""

    def __init__(self, kit, model=None, wrap=None, schedule="exponential", **options):
        self.kit, self.updates = kit, []
        self.bare = model or net(kit)
        self.model = wrap(self.bare) if wrap else self.bare
        self.optimizer, self.scheduler = kit.adamw(self.bare.parameters(), schedule=schedule)
        options.setdefault("on_update", self.updates.append)
        self.acc = accum.Accumulator(self.model, self.optimizer, scheduler=self.scheduler, **options)

    def feed(self, data, as_tensor=False, reduction="mean"):
        for batch in data:
            with self.acc.micro_step() as step:
                loss = (mean_loss if reduction == "mean" else summed_loss)(self.kit, self.model, batch)
                weight = self.kit.tensor(len(batch.x), "int64") if as_tensor else len(batch.x)
                step.backward(loss, weight=weight, reduction=reduction)
        return self

    def finish(self, data=(), **how):
        self.feed(data, **how).acc.flush()
        return self

    @property
    def weights(self):
        return weights(self.kit, self.bare)

    def assert_equals(self, expected, tolerance=1e-12):
        np.testing.assert_allclose(self.weights, expected.weights, rtol=0, atol=tolerance)
        np.testing.assert_allclose([u.loss for u in self.updates], expected.losses, rtol=tolerance * 10)
        np.testing.assert_allclose([u.grad_norm for u in self.updates], expected.norms, rtol=tolerance * 10)


class Line:
    """Parameters whose gradient is whatever the test says. SGD at rate 1 makes each update readable."""

    def __init__(self, kit, size=1, dtype="float64", wrap=None, **options):
        self.kit, self.seen = kit, []
        self.wide = "float64" if dtype == "float64" else "float32"

        def forward(model, g):
            return (kit.cast(model.p, self.wide) * g).sum()

        self.bare = module(kit, forward, dtype, p=np.zeros(size))
        self.model = wrap(self.bare) if wrap else self.bare
        self.optimizer, _ = kit.sgd(self.bare.parameters())
        if kit.name == "paddle" and dtype.endswith("16"):
            self.optimizer.step = lambda: None  # Paddle has no half-precision optimizer on the CPU
        options.setdefault("on_update", lambda _: self.seen.append(kit.numpy(self.bare.p.grad).tolist()))
        self.acc = accum.Accumulator(self.model, self.optimizer, **options)

    def loss(self, g):
        return self.model(self.kit.tensor(g, self.wide))

    def push(self, g, weight=1, last=None, **how):
        with self.acc.micro_step(last) as step:
            step.backward(self.loss(g), weight, **how)
        return step.update

    def push_all(self, gs):
        return [self.push(g) for g in gs]

    @property
    def applied(self):
        return [values[0] for values in self.seen]

    @property
    def position(self):
        return -self.kit.numpy(self.bare.p)[0]
