"""Writes the sm_90 PTX of one Triton kernel, without a GPU: triton_kernels.py KERNEL OUTPUT."""

import os
import sys
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def softmax(x: tl.tensor, out: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    column = tl.arange(0, block)
    offsets = tl.program_id(0) * n + column
    row = tl.load(x + offsets, mask=column < n, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + offsets, weights / tl.sum(weights, axis=0), mask=column < n)


@triton.jit
def dot(x: tl.tensor, out: tl.tensor, n: tl.tensor, block: tl.constexpr) -> None:
    index = tl.arange(0, block)
    tile = index[:, None] * block + index[None, :]
    total = tl.zeros((block, block), dtype=tl.float32)
    for step in range(n):
        left = tl.load(x + 2 * step * block * block + tile)
        right = tl.load(x + (2 * step + 1) * block * block + tile)
        total = tl.dot(left, right, total)
    tl.atomic_add(out + tile, total)


def main() -> None:
    name, output = sys.argv[1:]
    aligned = [["tt.divisibility", 16]]
    source = ASTSource(
        {"softmax": softmax, "dot": dot}[name],
        signature={"x": "*fp16", "out": "*fp32", "n": "i32", "block": "constexpr"},
        constexprs={"block": 64},
        attrs={(0,): aligned, (1,): aligned},
    )
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        Path(output).write_text(compiled.asm["ptx"])


if __name__ == "__main__":
    main()
