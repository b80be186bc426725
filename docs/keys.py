"""Rewrites the table of `training.accum` keys in deepmd.md from the schema."""

import json
import re
from pathlib import Path

from accum.deepmd.input.settings import arguments


def table() -> str:
    rows = "".join(f"| `{a.name}` | `{json.dumps(a.default)}` | {a.doc} |\n" for a in arguments())
    return f"<!-- keys -->\n| Key | Default | Meaning |\n| --- | --- | --- |\n{rows}<!-- end of keys -->"


if __name__ == "__main__":
    page = Path(__file__).with_name("deepmd.md")
    page.write_text(
        re.sub(r"<!-- keys -->.*<!-- end of keys -->", lambda _: table(), page.read_text(), flags=re.S)
    )
