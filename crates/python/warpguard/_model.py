"""The program that warpguard records for a model. It gets the model on its standard input."""

import pickle
import sys
from collections.abc import Mapping
from typing import IO, Any

from . import _labels

# The variable that names the file with a model's output, less its tensors on the GPU.
OUTPUT_FILE = "WARPGUARD_OUTPUT"


def load(file: IO[bytes]) -> Any:
    """Reads what the parent process has saved."""
    sys.path[:] = pickle.load(file)
    return pickle.load(file)


def _call(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(*[inputs] * (inputs is not None))


def main() -> None:
    model, inputs, torch_settings = load(sys.stdin.buffer)
    if torch_settings is not None:
        from . import _torch

        _torch.run(model, inputs, torch_settings, _call)
        return
    _call(model, inputs)
    _labels.mark_start()
    output = _call(model, inputs)
    # An array of CuPy or JAX is still on the device, and only what the host reads is judged.
    for array in output if isinstance(output, tuple | list) else [output]:
        if hasattr(array, "__dlpack_device__"):
            getattr(array, "get", array.__array__)()
    _labels.mark_end()
