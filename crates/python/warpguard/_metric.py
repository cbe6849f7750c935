"""The command that warpguard's `--metric` runs for a function `metric(output, reference)`."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from ._model import OUTPUT_FILE, load


def _array(data: bytearray, read: Mapping[str, Any]) -> Any:
    dtype, shape = read["dtype"] or "u8", read["shape"] or [-1]
    if dtype == "bf16":
        return (numpy.frombuffer(data, "u2").astype("u4") << 16).view("f4").reshape(shape)
    return numpy.frombuffer(data, f"{dtype[0]}{int(dtype[1:]) // 8}").reshape(shape)


def _builder(
    reads: Sequence[Mapping[str, Any]], uses_torch: bool
) -> Callable[[Sequence[bytearray]], Any]:
    """The function that makes a metric's argument of the contents of the reads."""

    def arrays(contents: Sequence[bytearray]) -> Any:
        found = tuple(map(_array, contents, reads))
        return found[0] if len(found) == 1 else found

    if not uses_torch:
        return arrays
    from . import _torch

    if any(read["name"] != f"the output {index}" for index, read in enumerate(reads)):
        raise SystemExit(
            "a metric sees only tensors of real numbers that the model returns on the GPU;"
            " leave out its calls of .cpu() and .item()"
        )
    saved = Path(os.environ[OUTPUT_FILE]).read_bytes()
    return lambda contents: _torch.output_of(contents, saved)


def main() -> None:
    # What the metric prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with open(os.environ["WARPGUARD_METRIC"], "rb") as file:
        metric, uses_torch = load(file)
    right: list[bytes] = []
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if "reads" in message:
            right = [sys.stdin.buffer.read(read["bytes"]) for read in message["reads"]]
            build = _builder(message["reads"], uses_torch)
        found, reference = [*map(bytearray, right)], [*map(bytearray, right)]
        for change in message.get("changes", []):
            start, size = change["offset"], change["bytes"]
            found[change["read"]][start : start + size] = sys.stdin.buffer.read(size)
        verdict = metric(build(found), build(reference))
        value = verdict.item() if hasattr(verdict, "item") else verdict
        if not isinstance(value, bool):
            raise SystemExit(
                f"the metric must return True for a right output and False for a wrong one, not {value!r}"
            )
        print("right" if value else "wrong", file=answers)
