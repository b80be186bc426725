"""Terms and pieces on a small energy and force model, beside the loops that they replace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import accum
from loops.contenders import ACC_FREQ, Window

WIDTH, DEPTH, FRAMES, ATOMS = 128, 4, 8, 64
PAIRS = {
    "terms": ("two terms", "one weight"),
    "pieces of a sum": ("pieces, sum", "split by hand"),
    "pieces of a root": ("pieces, root", "split by hand"),
}


def windows(suite: Any) -> dict[str, Window]:
    """Each runs ACC_FREQ batches of FRAMES frames, and makes one update."""
    rng, torch = np.random.default_rng(0), suite.name == "torch"
    lib = suite.torch if torch else suite.paddle

    def random(*shape: int) -> Any:
        return suite.tensor(rng.normal(size=shape).astype(np.float32))

    batches = [(random(FRAMES, ATOMS, 3), random(FRAMES), random(FRAMES, ATOMS, 3)) for _ in range(ACC_FREQ)]
    inputs, energies, forces = zip(*batches, strict=True)
    embedding = random(3, WIDTH)
    labels = lib.concat(energies), lib.concat(forces)

    def predict(model: Any, x: Any) -> tuple[Any, Any]:
        x = x.detach()
        x.requires_grad_() if torch else setattr(x, "stop_gradient", False)
        energy = model(x @ embedding).mean(2).sum(1)
        return energy, (lib.autograd.grad if torch else lib.grad)(energy.sum(), x, create_graph=True)[0]

    def terms(outputs: Any, energy: Any, force: Any) -> dict[str, Any]:
        return {"energy": suite.mse(outputs[0], energy), "force": suite.mse(outputs[1], force)}

    def total(outputs: Any, *targets: Any) -> Any:
        energy, force = terms(outputs, *targets).values()
        return energy + force

    def accumulated(loss: Callable[..., Any], weight: Any) -> Window:
        model = suite.model(DEPTH, WIDTH)
        acc = accum.Accumulator(model, suite.optimizer(model), ACC_FREQ)

        def window() -> None:
            for x, *targets in batches:
                with acc.micro_step() as step:
                    step.backward(loss(predict(model, x), *targets), weight)

        return window

    def in_pieces(loss: Callable[[Any], Any]) -> Window:
        model = suite.model(DEPTH, WIDTH)
        acc = accum.Accumulator(model, suite.optimizer(model))

        def window() -> None:
            with acc.micro_step() as step:
                step.backward_pieces(lambda x: predict(model, x), inputs, loss)

        return window

    def by_hand() -> Window:
        model = suite.model(DEPTH, WIDTH)
        optimizer = suite.optimizer(model)

        def window() -> None:
            for x, *targets in batches:
                (total(predict(model, x), *targets) / ACC_FREQ).backward()
            optimizer.step()
            optimizer.zero_grad() if torch else optimizer.clear_grad(set_to_zero=False)

        return window

    return {
        "one weight": accumulated(total, FRAMES),
        "two terms": accumulated(terms, {"energy": FRAMES, "force": FRAMES * ATOMS}),
        "split by hand": by_hand(),
        "pieces, sum": in_pieces(lambda outputs: total(outputs, *labels)),
        "pieces, root": in_pieces(lambda outputs: total(outputs, *labels).sqrt()),
    }
