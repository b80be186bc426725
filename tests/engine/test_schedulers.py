"""Schedulers have one owner too, and optimizers may wrap others."""

import copy
import pickle

import numpy as np
import pytest
from problems import Line, Run, batches, chunks, mean_loss, net, summed_loss, weights

import accum

from .test_state import through_disk


def test_a_scheduler_that_raises_leaves_the_counters_true(kit):
    line = Line(kit)
    if kit.name == "torch":
        scheduler, error = kit.lib.optim.lr_scheduler.OneCycleLR(line.optimizer, 0.1, 6), "Tried to step"
    else:
        scheduler, error = kit.lib.optimizer.lr.OneCycleLR(0.1, 6), "Tried to step"
        line.optimizer = kit.sgd(line.bare.parameters(), scheduler)[0]
    line.acc = accum.Accumulator(line.model, line.optimizer, scheduler=scheduler)
    line.push_all([1] * 6)
    before = line.position
    with pytest.raises(ValueError, match=error):
        line.push(1)
    assert line.position != before and line.acc.counters == accum.Counters(7, 0, 7, 7, 7)


def test_a_step_left_over_from_the_old_loop_is_refused(kit, tmp_path):
    run = Run(kit).feed(batches([1]))
    with pytest.raises(accum.UsageError, match=r"scheduler\.step\(\).*twice as fast"):
        run.scheduler.step()
    assert kit.rate(run.optimizer) == 0.05 * 0.75
    state = through_disk(kit, run.scheduler.state_dict(), tmp_path)
    for free in (copy.deepcopy(run.scheduler), pickle.loads(pickle.dumps(run.scheduler))):
        free.step()
        assert free.last_epoch == 2
    run.acc.close()
    assert run.scheduler.state_dict() == state
    run.scheduler.step()


def test_a_plateau_scheduler_works_beside_accum(kit):
    line = Line(kit)
    if kit.name == "torch":
        plateau = kit.lib.optim.lr_scheduler.ReduceLROnPlateau(line.optimizer, factor=0.5, patience=0)
    else:
        plateau = kit.lib.optimizer.lr.ReduceOnPlateau(1.0, factor=0.5, patience=0)
        line.optimizer = kit.sgd(line.bare.parameters(), plateau)[0]
    line.acc = accum.Accumulator(line.model, line.optimizer, acc_freq=2)
    for validation_loss in (3.0, 4.0, 1.0):
        line.push_all([1, 1])
        plateau.step(validation_loss)
    assert line.position == 1 + 1 + 0.5


def lookahead(kit, optimizer):
    if kit.name == "paddle":
        return kit.lib.incubate.LookAhead(optimizer, alpha=0.5, k=2)
    return pytest.importorskip("pytorch_optimizer").Lookahead(optimizer, k=2)


def test_lookahead_with_a_scheduler_on_the_inner_optimizer(kit):
    data, plain, model, updates = batches([2, 3] * 5), net(kit), net(kit), []
    inner, scheduler = kit.adamw(plain.parameters(), lr=0.1)
    outer = lookahead(kit, inner)
    for window in chunks(data, 2):
        ((summed_loss(kit, plain, window[0]) + summed_loss(kit, plain, window[1])) / 5.0).backward()
        outer.step(), scheduler.step(), kit.clear(inner)

    inner, scheduler = kit.adamw(model.parameters(), lr=0.05)
    outer = lookahead(kit, inner)
    acc = accum.Accumulator(model, outer, 2, scheduler=scheduler, lr_scale=2, on_update=updates.append)
    for batch in data:
        with acc.micro_step() as step:
            step.backward(mean_loss(kit, model, batch), len(batch.x))
    np.testing.assert_allclose(weights(kit, model), weights(kit, plain), rtol=0, atol=1e-12)
    assert [u.lrs[0] for u in updates] == pytest.approx([0.1 * 0.75**i for i in range(5)])
    for call in (outer.step, inner.step):
        with pytest.raises(accum.UsageError, match="owns the update"):
            call()


def test_a_wrapper_that_is_no_optimizer_and_what_it_hides(kit):
    class Twice:
        def __init__(self, inner):
            self.inner = inner

        def step(self):
            self.inner.step(), self.inner.step()

    line = Line(kit)
    line.acc = accum.Accumulator(line.model, Twice(line.optimizer), lr_scale=4)
    assert line.push(1).lrs == (4,) and (line.position, kit.rate(line.optimizer)) == (8, 1)
    params = list(line.bare.parameters())
    lbfgs = kit.lib.optim.LBFGS(params) if kit.name == "torch" else kit.lib.optimizer.LBFGS(parameters=params)
    with pytest.raises(accum.ConfigError, match="closure"):
        accum.Accumulator(line.model, Twice(lbfgs))
