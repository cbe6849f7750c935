"""PyTorch and JAX programs as people write them, with no knowledge of warpguard.

Usage: python3 networks.py NAME... [--steps N]. It prints a hash of each program's results. Weights
and inputs are random, but the same in every run. With the name `time`, it serves a benchmark.
"""

# mypy: disable-error-code="import-not-found"

from __future__ import annotations

import argparse
import hashlib
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

# Each program imports only the framework that it uses.
if TYPE_CHECKING:
    from jax import Array
    from torch import Tensor
    from torch.nn import Module

# One step of a program. It waits for its result, and returns that as bytes.
Step = Callable[[], bytes]


def as_bytes(tensor: Tensor) -> bytes:
    return bytes(tensor.detach().float().cpu().numpy().tobytes())


def classifier(name: str, batch: int) -> tuple[Module, Tensor]:
    import torch
    import torchvision

    torch.manual_seed(1)
    model = torchvision.models.get_model(name).cuda().eval().requires_grad_(False)
    return model, torch.randn(batch, 3, 224, 224, device="cuda")


def resnet(batch: int) -> Step:
    model, images = classifier("resnet50", batch)
    return lambda: as_bytes(model(images))


def mobilenet() -> Step:
    model, images = classifier("mobilenet_v3_large", 8)
    model, images = model.half(), images.half()
    return lambda: as_bytes(model(images))


def transformer() -> Step:
    """A decoder of four layers with fused attention, on 8 sequences of 1,024 tokens."""
    import torch
    from torch import nn

    torch.manual_seed(1)
    batch, length, width, heads = 8, 1024, 1024, 16

    def layer() -> Module:
        feed_forward = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        attention = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))]
        rest = [nn.Linear(width, width), nn.Sequential(nn.LayerNorm(width), *feed_forward)]
        return nn.ModuleList(attention + rest)

    layers = nn.ModuleList(layer() for _ in range(4)).cuda().bfloat16().requires_grad_(False)
    embedding = nn.Embedding(32_000, width).cuda().bfloat16().requires_grad_(False)
    tokens = torch.randint(32_000, (batch, length), device="cuda")

    def step() -> bytes:
        x = embedding(tokens)
        for to_qkv, project, feed_forward in layers:
            q, k, v = to_qkv(x).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
            attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + project(attended.transpose(1, 2).reshape(batch, length, width))
            x = x + feed_forward(x)
        return as_bytes(x[:, -1])

    return step


def training(name: str, side: int) -> Step:
    """A step of SGD on 64 images. It returns the loss, and a checksum of the weights."""
    import torch
    import torchvision

    torch.manual_seed(1)
    torch.backends.cudnn.deterministic = True
    model = torchvision.models.get_model(name, num_classes=10).cuda()
    weights = list(model.parameters())
    optimizer = torch.optim.SGD(weights, lr=0.01, momentum=0.9)

    def step() -> bytes:
        images = torch.randn(64, 3, side, side, device="cuda")
        labels = torch.randint(10, (64,), device="cuda")
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            bits = torch.cat([weight.flatten() for weight in weights]).view(torch.int32)
            return as_bytes(loss) + int(bits.sum()).to_bytes(8, "little", signed=True)

    return step


def compiled() -> Step:
    import torch
    from torch import nn

    torch.manual_seed(1)
    model = nn.Sequential(
        *[nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(32 * 15 * 15, 256), nn.GELU(), nn.Linear(256, 10)],
    )
    model = torch.compile(model.cuda().eval().requires_grad_(False))
    images = torch.randn(64, 3, 32, 32, device="cuda")
    return lambda: as_bytes(model(images))


def graph() -> Step:
    """ResNet-50 at batch 1, captured as a CUDA graph."""
    import torch

    model, images = classifier("resnet50", 1)
    model(images)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        scores = model(images)

    def step() -> bytes:
        captured.replay()
        return as_bytes(scores)

    return step


def large(parts: int) -> Step:
    """Linear layers whose weights take one of so many parts of the card's memory."""
    import torch

    torch.manual_seed(1)
    width = 16_384
    count = torch.cuda.get_device_properties(0).total_memory // parts // (4 * width * width) + 1
    inputs = torch.randn(16, width, device="cuda")
    weights = torch.empty(count, width, width, device="cuda").normal_(std=width**-0.5)

    def step() -> bytes:
        x = inputs
        for layer in weights:
            x = torch.tanh(x @ layer)
        return as_bytes(x)

    return step


def jax_function() -> Step:
    import jax
    import jax.numpy as jnp

    keys = jax.random.split(jax.random.key(1), 3)
    x, first, second = (jax.random.normal(key, (512, 512)) for key in keys)

    def loss(first: Array, second: Array, x: Array) -> Array:
        return jax.nn.log_softmax(jnp.tanh(x @ first / 20) @ second)[:, 0].mean()

    gradient = jax.jit(jax.grad(loss))
    return lambda: bytes(jax.device_get(gradient(first, second, x)).tobytes())


PROGRAMS: dict[str, Callable[[], Step]] = {
    "resnet-1": lambda: resnet(1),
    "resnet-64": lambda: resnet(64),
    "resnet-128": lambda: resnet(128),
    "mobilenet": mobilenet,
    "transformer": transformer,
    "training": lambda: training("resnet18", 64),
    "training-50": lambda: training("resnet50", 224),
    "compiled": compiled,
    "graph": graph,
    "quarter": lambda: large(4),
    "half": lambda: large(2),
    "jax": jax_function,
}


def time_on_request() -> None:
    """For each line `NAME STEPS` of input, runs so many steps and prints their mean milliseconds."""
    steps: dict[str, Step] = {}
    for line in sys.stdin:
        name, count = line.split()
        if name not in steps:
            steps[name] = PROGRAMS[name]()
        started = time.perf_counter()
        for _ in range(int(count)):
            steps[name]()
        print(1e3 * (time.perf_counter() - started) / int(count), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*PROGRAMS, "time"], nargs="+")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--progress", action="store_true", help="print the number of each step")
    arguments = parser.parse_args()
    if arguments.name == ["time"]:
        return time_on_request()
    for name in arguments.name:
        step, results = PROGRAMS[name](), hashlib.sha256()
        for number in range(arguments.steps):
            results.update(step())
            if arguments.progress:
                print("step", number, flush=True)
        print(name, results.hexdigest()[:16], flush=True)


if __name__ == "__main__":
    main()
