"""The command that warpguard's `--metric` runs for a function `metric(output, reference)`."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from ._model import load


def _array(data: bytearray, read: Mapping[str, Any], uses_torch: bool) -> Any:
    dtype, shape = read["dtype"] or "u8", read["shape"] or [-1]
    if uses_torch:
        from . import _torch

        return _torch.tensor(data, dtype, shape)
    if dtype == "bf16":
        return (numpy.frombuffer(data, "u2").astype("u4") << 16).view("f4").reshape(shape)
    return numpy.frombuffer(data, f"{dtype[0]}{int(dtype[1:]) // 8}").reshape(shape)


def _nested(named: Sequence[tuple[list[str], Any]]) -> Any:
    """Rebuilds the model's output from the paths of its tensors."""
    if not named[0][0]:
        return named[0][1]
    keys = dict.fromkeys(path[0] for path, _ in named)
    items = {
        key: _nested([(path[1:], value) for path, value in named if path[0] == key]) for key in keys
    }
    return tuple(items.values()) if all(map(str.isdigit, keys)) else items


def _output(
    contents: Sequence[bytearray], reads: Sequence[Mapping[str, Any]], uses_torch: bool
) -> Any:
    pairs = [
        (read, _array(data, read, uses_torch)) for data, read in zip(contents, reads, strict=True)
    ]
    if uses_torch:
        paths = [((read["name"] or "").split("."), array) for read, array in pairs]
        return _nested([(path[1:], array) for path, array in paths if path[0] == "output"])
    return pairs[0][1] if len(pairs) == 1 else tuple(array for _, array in pairs)


def main() -> None:
    # What the metric prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with open(os.environ["WARPGUARD_METRIC"], "rb") as file:
        metric, uses_torch = load(file)
    reads: list[dict[str, Any]] = []
    right: list[bytes] = []
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if "reads" in message:
            reads = message["reads"]
            right = [sys.stdin.buffer.read(read["bytes"]) for read in reads]
        found, reference = [*map(bytearray, right)], [*map(bytearray, right)]
        for change in message.get("changes", []):
            start, size = change["offset"], change["bytes"]
            found[change["read"]][start : start + size] = sys.stdin.buffer.read(size)
        verdict = metric(_output(found, reads, uses_torch), _output(reference, reads, uses_torch))
        value = verdict.item() if hasattr(verdict, "item") else verdict
        if not isinstance(value, bool):
            raise SystemExit(
                f"the metric must return True for a right output and False for a wrong one, not {value!r}"
            )
        print("right" if value else "wrong", file=answers)
