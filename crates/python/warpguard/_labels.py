"""Tells warpguard the names of layers and buffers. Outside warpguard, none of this does anything."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

# The shim is among the process's libraries if the program runs under warpguard.
_PROCESS = ctypes.CDLL(None)


def _function(name: str) -> Callable[..., object]:
    return getattr(_PROCESS, name, lambda *_: None)


_push, _pop, _mark = map(
    _function, ["warpguard_range_push", "warpguard_range_pop", "warpguard_mark"]
)


def push_range(name: str) -> None:
    _push(name.encode())


def pop_range() -> None:
    _pop()


def mark_start() -> None:
    """Only later launches take faults."""
    _mark(b"warpguard start")


def mark_end() -> None:
    """No launch follows, whatever the results are."""
    _mark(b"warpguard end")


def mark_buffer(kind: str, address: int, dtype: str, shape: Sequence[int], name: str) -> None:
    """`kind` is `buffer` for a name that lasts, and `output` for the latest launch's result."""
    extents = "x".join(map(str, shape or [1]))
    _mark(f"warpguard {kind} {address:#x} {dtype} {extents} {name}".encode())


def name_layers(*models: Any) -> None:
    """Puts each module of these PyTorch models in a range, named as `inject` and `harden` name it.

    Call it once in a program that is to run under a plan that `harden` has made for the models.
    """
    from . import _torch

    _torch.Layers(models).install()
