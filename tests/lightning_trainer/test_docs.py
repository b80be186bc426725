"""The manual's snippet runs."""

import re

import launch


def test_the_snippet_runs():
    (snippet,) = re.findall(r"```py\n(.*?)```", (launch.ROOT / "docs" / "lightning.md").read_text(), re.S)
    names = {}
    exec(compile(snippet, "lightning.md", "exec"), names)
    assert names["trainer"].global_step == 3
