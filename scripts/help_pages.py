"""Rewrite the table of inputs on each node's help page from the node's own tooltips."""

import html
import tempfile
from pathlib import Path

from environment import ROOT, enter

HEADING = "| Input | What it does |\n|---|---|\n"


def page_of(node_id):
    return ROOT / f"js/docs/{node_id}.md"


def with_inputs(page, info):
    """`info` is the node's entry in /object_info."""
    rows = [
        f"| `{name}` | {html.escape(info['input'][section][name][1]['tooltip'], quote=False)} |\n"
        for section in ("required", "optional")
        for name in info["input_order"].get(section, [])
    ]
    return page.partition(HEADING)[0].rstrip() + "\n\n" + HEADING + "".join(rows)


def main():
    enter(tools=True)
    from comfy_server import serve
    from environment import copy_pack

    with tempfile.TemporaryDirectory() as folder:
        copy_pack(Path(folder, "custom_nodes/weightloom"))
        with serve(Path(folder)) as server:
            infos = server.request("/object_info")
    for node_id in (name for name in infos if name.startswith("Weightloom")):
        page = page_of(node_id)
        page.write_text(with_inputs(page.read_text("utf-8"), infos[node_id]), "utf-8", newline="\n")


if __name__ == "__main__":
    main()
