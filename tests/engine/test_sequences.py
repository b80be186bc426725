"""Random sequences of every public call, against a plain model of the large batch."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import module

import accum

from .test_scaler import make_scaler

ACC_FREQ, CLIP, START = 3, 2.0, np.array([0.5, -1.0])
MICRO_STEPS = ["plain", "terms", "pieces", "root", "empty", "early", "late", "inside"]
CALLS = [*MICRO_STEPS, "flush", "discard", "paused", "save", "load", "rebuild", "meddle"]


class Reference:
    """SGD at rate 1/8, on gradients that on_gradients doubles and that are then clipped."""

    def __init__(self):
        self.p, self.window, self.due = START.copy(), [], False
        self.updates = self.skipped = self.micro_steps = self.weight = self.local = 0

    def add(self, parts, last):
        """`parts` has (weight, gradient) by term."""
        self.window.append(parts)
        self.local += 1
        self.due = len(self.window) >= ACC_FREQ if last is None else last

    def close(self):
        window, self.window, self.due = self.window, [], False
        totals = {name: sum(p[name][0] for p in window if name in p) for p in window for name in p}
        gradient = sum(w * g / totals[name] for p in window for name, (w, g) in p.items() if w)
        self.micro_steps += len(window)
        self.weight += sum(next(iter(p.values()))[0] for p in window if p)
        if any(totals.values()):
            self.p = self.p - 0.125 * 2 * gradient * min(1, CLIP / np.linalg.norm(2 * gradient))
        self.updates += any(totals.values())
        self.skipped += bool(window) and not any(totals.values())

    def counters(self):
        return accum.Counters(self.updates, self.skipped, self.micro_steps, self.weight, self.local)


@settings(max_examples=120)
@given(
    calls=st.lists(
        st.tuples(
            st.sampled_from(CALLS),
            st.integers(0, 4),
            st.sampled_from([None, None, None, True, False]),
            st.booleans(),
        ),
        min_size=8,
        max_size=30,
    ),
    scaled=st.booleans(),
)
def test_any_sequence_of_calls(kit, calls, scaled):
    model, rng, ref = module(kit, lambda m, x: m.p - x, p=START), np.random.default_rng(0), Reference()
    optimizer, scaler = (
        kit.sgd(model.parameters(), 0.125)[0],
        make_scaler(kit, grow_after=2) if scaled else None,
    )

    def build():
        objects = {"scaler": scaler, "on_gradients": lambda: kit.scale_grad(model.p, 2.0)}
        return accum.Accumulator.from_config(
            model, optimizer, {"acc_freq": ACC_FREQ, "max_grad_norm": CLIP}, **objects
        )

    def half_square(out):
        return (out * out).sum(1).mean() / 2.0

    def micro_step(call, count, last, as_tensor):
        x = rng.normal(size=(max(count, 1), 2))
        rows, mean, weight = kit.tensor(x), ref.p - x.mean(0), kit.tensor(count) if as_tensor else count
        # A window keeps to terms, or to plain losses.
        named = next(("" not in parts for parts in ref.window if parts), call == "terms")
        name = "main" if named else ""
        parts, loss = {name: (count, mean)}, half_square
        if call == "root":
            parts = {name: (count, mean / np.sqrt(2 * ((ref.p - x) ** 2).sum(1).mean()))}
            loss = lambda out: half_square(out).sqrt()  # noqa: E731
        with acc.micro_step(last) as step:
            if call == "early":
                raise KeyError
            if call == "empty":
                parts = {}
            elif call == "inside":
                step.backward(*[{name: v} if named else v for v in (kit.failing(loss(model(rows))), 1)])
            elif call in ("pieces", "root"):
                by_name = (lambda out: {name: loss(out)}) if named else loss
                pieces = [rows[i : i + 2] for i in range(0, len(x), 2)]
                step.backward_pieces(model, pieces, by_name, {name: weight} if named else weight)
            elif call == "terms" and named:
                parts["decay"] = 3, ref.p
                losses = {name: loss(model(rows)), "decay": (model.p * model.p).sum() / 2.0}
                step.backward(losses, {name: weight, "decay": 3})
            else:
                step.backward(*[{name: v} if named else v for v in (loss(model(rows)), weight)])
            ref.add(parts, last)
            if call == "late":
                raise KeyError
        assert (step.update is not None) == ref.due

    acc, saved = build(), None
    for call, count, last, as_tensor in calls:
        if call in MICRO_STEPS:
            if ref.due:
                ref.close()
            try:
                micro_step(call, count, last, as_tensor)
                if ref.due:
                    ref.close()
            except KeyError:
                assert call in ("early", "late")
            except Exception as error:
                assert call == "inside" and "division by zero" in str(error), error
                call = "discard"
        if call == "flush":
            assert (acc.flush() is None) == (not ref.window)
            ref.close()
        elif call == "discard":
            acc.discard()
            ref.local, ref.window, ref.due = ref.local - len(ref.window), [], False
        elif call in ("paused", "save"):
            with acc.paused() if call == "paused" or as_tensor else contextlib.nullcontext():
                if call == "save":
                    saved = acc.state_dict(), {**vars(ref), "window": list(ref.window)}
                else:
                    model(kit.tensor([1, 2])).sum().backward()
                    kit.clear(optimizer, as_tensor)
        elif call == "load" and saved:
            acc.load_state_dict(saved[0])
            vars(ref).update(saved[1], window=list(saved[1]["window"]), p=ref.p)
        elif call == "rebuild":
            state = acc.state_dict()
            acc.discard(), acc.close()
            acc = build()
            acc.load_state_dict(state)
        elif call == "meddle":
            with pytest.raises(accum.UsageError):
                optimizer.step()
        assert acc.counters == ref.counters()
        np.testing.assert_allclose(kit.numpy(model.p), ref.p, rtol=0, atol=1e-12)
