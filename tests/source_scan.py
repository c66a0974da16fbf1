"""Find syntax nodes in the product's source, for tests of rules that hold for every message or button."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def iter_source_nodes(node_type, required_text, *directories):
    """Yield the location and the node for each `node_type`. Only files with `required_text` are parsed, for speed."""
    for path in (path for directory in directories for path in (ROOT / directory).rglob("*.py")):
        if required_text in (source := path.read_text(encoding="utf-8")):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, node_type):
                    yield (path.name, node.lineno), node
