"""Trials a second on ResNet-50, beside pytorchfi on the same card. It fails if a target is missed.

For both tools, a trial is one fault in the output of a convolution, judged by the highest class.
pytorchfi puts one fault into each image of a batch.
"""

# mypy: disable-error-code="import-not-found"

import sys
import time

import torch
import torchvision
import warpguard
from pytorchfi.core import fault_injection
from pytorchfi.neuron_error_models import random_neuron_inj_batched

PEER_BATCHES = [1, 64, 256, 512]
PEER_SECONDS = 3
# The trials of each batch.
TRIALS = {1: 40_000, 64: 200_000}
LEAST_AT_BATCH_1 = 2000
LEAST_RATIO = 2.5


def peer_speed(model: torch.nn.Module, images: torch.Tensor) -> float:
    injector = fault_injection(model, len(images))
    right = model(images).argmax(1)
    trials, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < PEER_SECONDS:
        trials += len((random_neuron_inj_batched(injector)(images).argmax(1) == right).tolist())
    return trials / seconds


def own_speed(model: torch.nn.Module, images: torch.Tensor) -> float:
    trials, start = TRIALS[len(images)], time.perf_counter()
    result = warpguard.inject(
        model, images, trials=trials, top_k=1, buffer=":convolution$", progress=False
    )
    seconds, speed = time.perf_counter() - start, float(result.summary["trials_per_second"])
    print(
        f"warpguard, batch {len(images)}: {speed:.0f} trials a second,"
        f" and {seconds - trials / speed:.1f} s to record and prepare"
    )
    return speed


def main() -> bool:
    torch.manual_seed(1)
    model = torchvision.models.resnet50().cuda().eval().requires_grad_(False)
    images = torch.randn(max(PEER_BATCHES), 3, 224, 224).cuda()
    peer = {batch: peer_speed(model, images[:batch]) for batch in PEER_BATCHES}
    for batch, speed in peer.items():
        print(f"pytorchfi, batch {batch}: {speed:.0f} trials a second")
    torch.cuda.empty_cache()
    own = {batch: own_speed(model, images[:batch].clone()) for batch in TRIALS}
    ratio = max(own.values()) / max(peer.values())
    print(f"at batch 1: {own[1]:.0f} (at least {LEAST_AT_BATCH_1})")
    print(f"the best of each: {ratio:.2f} times as fast (at least {LEAST_RATIO})")
    return own[1] >= LEAST_AT_BATCH_1 and ratio >= LEAST_RATIO


if __name__ == "__main__":
    sys.exit(not main())
