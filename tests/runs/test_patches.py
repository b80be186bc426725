"""A trainer's names are replaced only if they are as declared, and are put back."""

import json
import logging

import pytest

from accum import ConfigError
from accum.patches import Patches, replaced


@pytest.fixture
def table():
    return Patches("The trainer", "pytest", ["1.0"])


def test_a_missing_name_is_never_created(table):
    with pytest.raises(AttributeError), replaced(json, "gone", 1):
        pass
    with pytest.raises(ConfigError, match=r"has moved or changed `json.gone`.*pip install pytest==1.0"):
        table.declare("json:gone", reason="").replace(1)
    assert not hasattr(json, "gone")


@pytest.mark.parametrize(
    ("target", "parameters", "caller", "holds"),
    [
        ("json:JSONDecoder.raw_decode", "s idx", "json.decoder", True),
        ("json:JSONDecoder.raw_decode", "idx ...", None, True),
        ("json:JSONDecoder.raw_decode", "s", None, False),
        ("json:JSONDecoder.raw_decode", "idx s", None, False),
        ("json:JSONDecoder.raw_decode", "text ...", None, False),
        ("json:JSONDecoder.raw_decode", None, "json.encoder", False),
        ("json.gone:loads", None, None, False),
    ],
)
def test_the_check_sees_a_name_that_has_moved_changed_or_lost_its_caller(
    table, target, parameters, caller, holds
):
    table.declare(target, parameters, reason="", caller=caller)
    if holds:
        assert table.check("json") is None
    else:
        with pytest.raises(ConfigError, match="has moved or changed"):
            table.check("json")


def test_a_replacement_is_undone_after_an_error(table):
    logger, patch = logging.Logger("one"), table.declare("<logger>.getChild", reason="")
    with pytest.raises(KeyError), patch.wrap(lambda original, name: original(name * 2).name, on=logger):
        assert logger.getChild("a") == "one.aa"
        raise KeyError
    assert "getChild" not in vars(logger)


def test_another_version_warns(table):
    with pytest.warns(UserWarning, match=f"tested with The trainer 1.0, not {pytest.__version__}. Verify."):
        table.warn_if_untested("Verify.")
