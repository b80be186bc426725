"""Inputs as people save them, and bad ones."""

import json
import os

import pytest
import yaml

from accum.deepmd.input import checks
from accum.deepmd.trainers.pt import PT

from .jobs import by_updates, call, merged, only, training

pytestmark = only("pt")


def as_yaml(config):
    text = yaml.safe_dump(merged(config, {"learning_rate": {"stop_lr": 0.125}}))
    return text.replace("0.125", "1e-3")


def test_every_form_reads_as_the_clean_file(bench):
    config = merged(bench.config, by_updates())
    text = json.dumps(config, indent=1)
    forms = {
        "bom.json": text.encode("utf-8-sig"),
        "crlf.json": text.replace("\n", "\r\n").encode(),
        "utf16.json": text.encode("utf-16"),
        "utf16be.json": text.encode("utf-16-be"),
        "UPPER.JSON": text.encode(),
        "float.json": text.replace('"acc_freq": 4', '"acc_freq": 4.0').encode(),
        "text.json": text.replace('"acc_freq": 4', '"acc_freq": "4"').encode(),
        "exponent.yaml": as_yaml(config).encode(),
        "bom.yaml": as_yaml(config).encode("utf-8-sig"),
        "windows.YML": as_yaml(config).replace("\n", "\r\n").encode("utf-16"),
    }
    for name, data in forms.items():
        (bench.folder / name).write_bytes(data)
        loaded = checks.load(PT, {"input_file": str(bench.folder / name)})
        assert loaded == config and type(loaded["training"]["acc_freq"]) is int, name
    job = bench.job()
    assert (
        call(
            "accum",
            "pt",
            ["train", bench.folder / "windows.YML", "--skip-neighbor-stat", *bench.start],
            job.folder,
        )
        == 0
    )
    job.assert_matches(bench.stock())


def assert_refused(bench, capsys, name, content, *expected, backend="pt", flags=()):
    folder = bench.folder / "refused"
    folder.mkdir(exist_ok=True)
    if content is not None:
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    before = os.listdir(folder)
    assert call("accum", backend, ["train", name, "-l", "log.txt", *flags], folder) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in expected), message
    assert len(message) < 700 and os.listdir(folder) == before


BAD_FILES = {
    "comma.json": ('{\n "a": [1],\n "b": 2,\n\n}', "no trailing commas"),
    "comment.json": (
        '{\n "a": 1, // note\n "b": 2}',
        "line 2, column 10: Expecting property name enclosed in double quotes at '// note",
    ),
    "quote.json": ("{\n 'a': 1}", "line 2, column 2"),
    "latin.json": (b'{\n "_c": "\xc5"}', "line 2 is not utf-8"),
    "empty.json": (" \n", "empty"),
    "empty.yaml": ("# nothing\n", "empty"),
    "list.json": ("[1]", "mapping"),
    "tab.yaml": ("a:\n\tb: 1", "line 2"),
    "input.txt": ("{}", ".json, .yaml or .yml"),
    "absent.json": (None, "cannot be read"),
    "deep.json": ("[" * 10**6, "nested too deeply"),
    "deep.yaml": ("a:\n" + "- " * 5000 + "1", "nested too deeply"),
    "typo.json": ('{"model": {}, "trainig": {}}', "'trainig'"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file(bench, capsys, name):
    assert_refused(bench, capsys, name, BAD_FILES[name][0], name, BAD_FILES[name][1])


BAD_KEYS = [
    *[(training(acc_freq=v), f"training.acc_freq is {v!r}") for v in (0, -4, True, 2.5, "four")],
    (training(acc_frq=4), "Did you mean: acc_freq"),
    ({"model": {"descriptor": {"rcutt": 4}}}, "Did you mean: rcut"),
    (training(accum={"max_atom": 4}), "Did you mean 'max_atoms'"),
    (training(accum={"acc_freq": 4}), "Move it up"),
    (training(accum=4), "training.accum must be a mapping"),
    (training(accum={"max_atoms": 0}), "training.accum.max_atoms is 0"),
    (training(accum={"ramp": {"soon": 2}}), "training.accum.ramp is"),
    (training(gradient_max_norm=-1.0), "gradient_max_norm is -1.0"),
    (training(accum={"global_acc_freq": 4}), 'needs "step_unit": "update"'),
    (by_updates(global_acc_freq=4), "replaces acc_freq"),
    (training(numb_epoch=2), "mutually exclusive"),
    (training(numb_steps=None), "requires either training.numb_steps"),
    (
        training(numb_steps=None, numb_epoch=2, accum={"step_unit": "update", "ramp": {"1": 2}}),
        "no fixed length",
    ),
    ({"optimizer": {"type": "LKF"}}, "LKF"),
    (
        training(training_data={"systems": ["nowhere"]}),
        "training.training_data.systems: nowhere does not exist",
    ),
    (training(validation_data={"systems": "."}), "validation_data.systems: . holds no system"),
    (training(training_data=None), "training_data is missing"),
]


@pytest.mark.parametrize(("change", "message"), BAD_KEYS)
def test_a_bad_key(bench, capsys, change, message):
    assert_refused(
        bench, capsys, "input.json", json.dumps(merged(bench.config, change)), "input.json", message
    )


def test_a_bad_command_line_or_layout(bench, capsys, monkeypatch):
    good = json.dumps(bench.config)
    assert_refused(bench, capsys, "input.json", good, "--pt, --pd", backend="tf")
    assert_refused(bench, capsys, "input.json", good, "--restart gone", flags=["--restart", "gone"])
    monkeypatch.setattr("paddle.__version__", "2.6.2")
    assert_refused(bench, capsys, "input.json", good, "2.6.2", "needs Paddle 3", "own index", backend="pd")
    monkeypatch.setenv("WORLD_SIZE", "3")
    for change, message in [
        (by_updates(1, global_acc_freq=2, data_order="stock"), "3 ranks"),
        (training(zero_stage=2, accum={"max_atoms": 6}), "zero_stage 2"),
    ]:
        assert_refused(bench, capsys, "input.json", json.dumps(merged(bench.config, change)), message)
