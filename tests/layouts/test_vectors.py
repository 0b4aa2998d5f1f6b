"""Worked examples of every operation, one a line in vectors.jsonl."""

import json
from pathlib import Path

import pytest

from tilewright import layouts
from tilewright.layouts import LayoutError, Swizzle, parse, size
from tilewright.layouts.layout import to_text

VECTORS = [json.loads(line) for line in Path(__file__).with_name("vectors.jsonl").read_text().splitlines()]
CALLS = {
    "eval": lambda layout, coordinate: layout(coordinate),
    "swizzle": lambda bits, base, shift, offset: Swizzle(bits, base, shift)(offset),
}


def test_no_vector_is_missing():
    assert len(VECTORS) == 304


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: " ".join([vector["op"], *vector["args"]]))
def test_vector(vector):
    operation = CALLS.get(vector["op"]) or getattr(layouts, vector["op"])
    arguments = [parse(text) for text in vector["args"]]
    if vector["result"] is None:
        with pytest.raises(LayoutError):
            operation(*arguments)
        return
    result = operation(*arguments)
    assert result == parse(vector["result"])
    assert to_text(result) == vector["result"]
    if "values" in vector:
        expected = vector["values"] + vector.get("beyond", [])
        assert size(result) == len(vector["values"])
        assert [result(index) for index in range(len(expected))] == expected
