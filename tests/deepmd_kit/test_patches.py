"""A name that accum replaces is checked at start-up, and is as it was after a run."""

import inspect
import os

import pytest

from accum import ConfigError
from accum.deepmd import patches

from .jobs import by_updates, call, training


def in_modules(backend):
    used = (patch for patch, on in patches._USED_ON.items() if backend.replace("-", "_") in on)
    return [patch for patch in used if not patch.target.startswith("<") and patch is not patches.PD_ITER]


def test_each_name_that_has_moved_or_changed_fails_the_check(backend, monkeypatch):
    name = backend.replace("-", "_")
    patches.check(name)
    for patch in in_modules(backend):
        owner = patch._owner(None)
        with monkeypatch.context() as change:
            if patch.parameters is not None:
                change.setattr(owner, patch.name, lambda other: None)
            else:
                change.delattr(owner, patch.name)
            with pytest.raises(ConfigError, match=f"has moved or changed .*{patch.name}`"):
                patches.check(name)


@pytest.mark.parametrize("changed", [False, True])
def test_the_command_says_so_before_it_writes(bench, changed, monkeypatch, capsys):
    target = "deepmd.dpmodel.utils.nlist.to_face_distance"
    if changed:
        monkeypatch.setattr(target, lambda cell, periodic: None)
    else:
        monkeypatch.delattr(target)
    job = bench.job().run("accum", status=2)
    assert f"`{target}`" in capsys.readouterr().err and os.listdir(job.folder) == ["input.json"]


def test_all_is_undone_after_a_run_a_failure_and_verify(bench, monkeypatch):
    def stored():
        found = [(patch._owner(None), patch.name) for patch in (*in_modules(bench.backend), patches.PD_ITER)]
        return [inspect.getattr_static(owner, name, None) for owner, name in found]

    before = stored()
    job = bench.job(by_updates(max_atoms=4), training(change_bias_after_training=True)).run("accum")
    assert stored() == before
    assert not call("accum", bench.backend, ["verify", "input.json"], job.folder)
    assert stored() == before
    monkeypatch.setattr("accum.deepmd.run.checkpoints.write", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        bench.job(by_updates()).run("accum")
    assert stored() == before
