"""Data is known by its contents."""

import shutil

import pytest

from accum.runs import identity
from accum.runs.identity import Change, Identity


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def of(*folders, use="training"):
    return Identity({use: {str(folder): identity.files_in(folder) for folder in folders}})


def test_a_copy_under_another_name_is_the_same_data(tmp_path):
    saved = of(first := write(tmp_path / "first", energy=b"12", coord=b"345")).state()
    write(copy := shutil.copytree(first, tmp_path / "copy"), **{".DS_Store": b"x", "lock.mdb": b"y"})
    assert of(copy).changes(saved) == []


def test_what_has_changed_come_and_gone_is_named(tmp_path):
    a, b, c, d = (write(tmp_path / name, energy=name.encode()) for name in "abcd")
    saved = of(a, b, c).state()
    changes = of(a, write(b, energy=b"B"), d).changes(saved)
    named = {
        Change("training", str(path), how)
        for path, how in [(b, "has changed"), (c, "is gone"), (d, "is new")]
    }
    assert set(changes) == named and not identity.affect_validation(changes)


def test_a_set_that_is_listed_twice_or_put_to_another_use_is_a_change(tmp_path):
    a, b = (write(tmp_path / name, energy=b"1") for name in "ab")
    assert of(a, b).changes(of(a).state()) == [Change("training", str(b), "is new")]
    assert identity.affect_validation(of(a, use="validation").changes(of(a).state()))


@pytest.mark.parametrize("change", ["a label", "the first byte", "the last byte", "the length"])
def test_of_large_data_the_small_files_are_read_whole_and_the_others_sampled(change, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_READ", 1 << 16)
    large, small = bytes(1 << 22), bytes(20_000)
    saved = of(write(tmp_path, coord=large, energy=small)).state()
    assert saved["share"] == (1 << 16) - len(small)
    files = {
        "a label": {"energy": small[:12_345] + b"1" + small[12_346:]},
        "the first byte": {"coord": b"1" + large[1:]},
        "the last byte": {"coord": large[1:] + b"1"},
        "the length": {"coord": large + bytes(1)},
    }
    assert of(write(tmp_path, **files[change])).changes(saved) == [
        Change("training", str(tmp_path), "has changed")
    ]


def test_a_new_set_does_not_make_the_sampled_ones_look_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_READ", 1 << 16)
    a, b = (write(tmp_path / name, coord=name.encode() * (1 << 20)) for name in "ab")
    assert of(a, b).changes(of(a).state()) == [Change("training", str(b), "is new")]
