"""Scans of the source for counts and numbers that bypass `data/runtime/formatting.py`."""

import ast
import re
from itertools import pairwise

import pytest

from tests.source_scan import iter_source_nodes

COUNT_EXPRESSION_PATTERN = re.compile(r"len\(|\bn_|_count\b|^count$|\.(sum|count)\(\)$|size(s\[\w+\])?$|\.shape\[")
NOUNS = (
    "cell|cluster|column|condition|dataset|domain|factor|feature|field|gene|group|hit|id|label|marker|module|"
    "neighbourhood|pair|panel|pin|pool|region|replicate|result|row|sample|section|set|spot|test|type|value"
)
PLURAL_PATTERN = re.compile(rf" ((?:(?!(?:of|are|is|in|and|the|most|nearest) )[a-z-]+ ){{0,2}}?(?:{NOUNS})s)\b")
LIMIT_PATTERN = re.compile(r"MAX_|\blimit|at most|too many")  # a count above a limit is never 1


def list_fixed_plurals(string):
    """Return the count expressions of an f-string that a fixed plural follows, each with that plural."""
    return [
        (field, match[1])
        for field, text in pairwise(string.values)
        if isinstance(field, ast.FormattedValue) and isinstance(text, ast.Constant)
        if (match := PLURAL_PATTERN.match(text.value))
        if COUNT_EXPRESSION_PATTERN.search(expression := ast.unparse(field.value))
        if not expression.startswith(("format_", "pluralize")) and not LIMIT_PATTERN.search(ast.unparse(string))
    ]


@pytest.fixture(scope="module")
def f_strings():
    """The location, the node and the source of every f-string of the product."""
    nodes = iter_source_nodes(ast.JoinedStr, 'f"', "dashboard", "data", "models")
    return [(location, node, ast.unparse(node)) for location, node in nodes if location[0] != "formatting.py"]


def test_no_count_is_followed_by_fixed_plural(f_strings):
    assert list_fixed_plurals(ast.parse('f"{len(names)} modules"', mode="eval").body)
    assert [location for location, string, _ in f_strings if list_fixed_plurals(string)] == [], "use format_count"


def list_matching_locations(f_strings, pattern):
    return [location for location, _, text in f_strings if re.search(pattern, text)]


def test_no_message_can_say_only_zero(f_strings):
    locations = list_matching_locations(f_strings, r"Only \{(?!\w+!r|format_choices)")
    assert locations == [], "use format_insufficient_count"


def test_no_format_writes_thousand_with_exponent(f_strings):
    locations = list_matching_locations(f_strings, r":,?\.3~?g\}")
    assert locations == [], "use format_number"
