#!/usr/bin/env python3
"""A command for --metric: scores are right if none is more than 0.05 off."""

import array
import json
import sys


def main() -> None:
    reads = json.loads(sys.stdin.buffer.readline())["reads"]
    assert [(read["name"], read["dtype"], read["shape"]) for read in reads] == [
        ("scores", "f32", [8, 5])
    ]
    right = sys.stdin.buffer.read(reads[0]["bytes"])
    print("right", flush=True)
    for line in sys.stdin.buffer:
        found = bytearray(right)
        for change in json.loads(line)["changes"]:
            found[change["offset"] : change["offset"] + change["bytes"]] = sys.stdin.buffer.read(
                change["bytes"]
            )
        pairs = zip(array.array("f", found), array.array("f", right), strict=True)
        print("right" if all(abs(a - b) <= 0.05 for a, b in pairs) else "wrong", flush=True)


main()
