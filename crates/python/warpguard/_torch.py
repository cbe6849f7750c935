"""All that is particular to PyTorch: its settings, and the names of its modules and tensors.

Hooks on all modules, unlike those on one, leave PyTorch's fused paths switched on. So the kernels are
those that the model runs without warpguard.
"""

import contextlib
import io
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _labels
from ._model import OUTPUT_FILE

TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.bool: "u8",
}
CUDNN_SETTINGS = ("enabled", "benchmark", "deterministic", "allow_tf32")


def is_used_by(model: object, inputs: object) -> bool:
    return isinstance(model, torch.nn.Module) or any(
        map(torch.is_tensor, tree_leaves(_plain(inputs)))
    )


def is_compiled(model: object) -> bool:
    parts = model.modules() if isinstance(model, torch.nn.Module) else [model]
    marks = ("_orig_mod", "_torchdynamo_orig_callable", "_compiled_call_impl")
    return any(getattr(part, mark, None) is not None for part in parts for mark in marks)


def settings() -> dict[str, Any]:
    """The settings of this process that decide which kernels run."""
    return {
        "cudnn": {name: getattr(torch.backends.cudnn, name) for name in CUDNN_SETTINGS},
        "precision": torch.get_float32_matmul_precision(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "dtype": torch.get_default_dtype(),
        "autocast": torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
    }


def _apply(settings: Mapping[str, Any]) -> None:
    for name, value in settings["cudnn"].items():
        setattr(torch.backends.cudnn, name, value)
    torch.set_float32_matmul_precision(settings["precision"])
    torch.use_deterministic_algorithms(settings["deterministic"])
    torch.set_default_dtype(settings["dtype"])


def _plain(inputs: Any) -> Any:
    """A mapping as a `dict`, since PyTorch doesn't look into others, such as a tokeniser's."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _mark(kind: str, tensor: torch.Tensor, name: str) -> None:
    """Names a tensor, if it is on the GPU and its elements leave no gaps."""
    if (
        not tensor.is_cuda
        or tensor.layout != torch.strided
        or tensor.dtype not in TYPES
        or tensor.numel() == 0
    ):
        return
    in_memory = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if in_memory.is_contiguous():
        shape = tensor.shape if tensor.is_contiguous() else in_memory.shape
        _labels.mark_buffer(kind, tensor.data_ptr(), TYPES[tensor.dtype], shape, name)


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if torch.is_tensor(value):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_tensors(item, f"{name}.{key}")


class Layers:
    """Keeps a range open while each module runs."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.open: list[str] = []
        self.names: dict[Any, str] = {}
        self.weights: list[tuple[str, Any]] = []
        for number, root in enumerate(roots):
            own = type(root).__name__ + (str(number) if len(roots) > 1 else "")
            prefix = own if len(roots) > 1 else ""
            self.names |= {part: name or own for name, part in root.named_modules(prefix=prefix)}
            self.weights += [
                *root.named_parameters(prefix=prefix),
                *root.named_buffers(prefix=prefix),
            ]

    def install(self) -> None:
        modules.register_module_forward_pre_hook(self._enter)
        modules.register_module_forward_hook(self._leave, always_call=True)

    def _enter(self, module: torch.nn.Module, _inputs: object) -> None:
        if module in self.names:
            self.open.append(self.names[module])
            _labels.push_range(self.names[module])

    def _leave(self, module: torch.nn.Module, _inputs: object, _output: object) -> None:
        if module in self.names:
            self.open.pop()
            _labels.pop_range()


class _NameResults(TorchDispatchMode):
    """Names the floating-point results of each operation, as `layer:operation`."""

    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.layers = layers

    def __torch_dispatch__(
        self, operation: Any, _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        if not operation.is_view and name != "_unsafe_view" and "empty" not in name:
            layer = self.layers.open[-1] if self.layers.open else ""
            for index, (_, tensor) in enumerate(_named_tensors(result, "")):
                if tensor.is_floating_point():
                    _mark("output", tensor, f"{layer}:{name}" + (f".{index}" if index else ""))
        return result


@contextlib.contextmanager
def _finding_roots() -> Iterator[list[Any]]:
    """Lists the modules that are called, and are no part of one that was called before."""
    roots: list[Any] = []
    known: set[Any] = set()

    def note(module: torch.nn.Module, _inputs: object) -> None:
        if module not in known:
            roots.append(module)
            known.update(module.modules())

    with modules.register_module_forward_pre_hook(note):
        yield roots


def run(
    model: Any, inputs: Any, settings: Mapping[str, Any], call: Callable[[Any, Any], Any]
) -> None:
    """Runs the model once to let libraries get ready, then with names, and reads its results."""
    _apply(settings)
    is_module = isinstance(model, torch.nn.Module)
    if is_module:
        model = model.cuda()
    inputs = tree_map_only(torch.Tensor, torch.Tensor.cuda, _plain(inputs))
    autocast = torch.autocast(
        "cuda", settings["autocast"], enabled=settings["autocast"] is not None
    )
    with torch.no_grad(), autocast:
        # Hooks would cut a compiled model into pieces, and a mode would make it run uncompiled.
        has_names = not is_compiled(model)
        with (
            _finding_roots()
            if has_names and not is_module
            else contextlib.nullcontext([model] * is_module) as roots
        ):
            # A model may change its inputs.
            call(model, tree_map_only(torch.Tensor, torch.Tensor.clone, inputs))
        layers = Layers(roots)
        for name, tensor in layers.weights:
            if tensor.is_floating_point():
                _mark("buffer", tensor, name.replace(" ", "_"))
        for name, tensor in _named_tensors(inputs, "input"):
            _mark("buffer", tensor, f"the {name}")
        if has_names:
            layers.install()
        torch.cuda.synchronize()
        _labels.mark_start()
        with _NameResults(layers) if has_names else contextlib.nullcontext():
            results = _Results(call(model, inputs))
        if not results.has_tensor:
            raise SystemExit("the model returns no tensor; wrap it in a function that does")
        for index, tensor in enumerate(results.tensors):
            _mark("buffer", tensor, f"the output {index}")
            tensor.cpu()
        _labels.mark_end()


class _Results(cloudpickle.Pickler):
    """Finds the GPU's tensors in a model's output, wherever they are, and saves all the rest of it."""

    def __init__(self, output: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.has_tensor = False
        with open(os.environ[OUTPUT_FILE], "wb") as file:
            super().__init__(file)
            self.dump(output)

    def persistent_id(self, value: Any) -> object:
        self.has_tensor |= torch.is_tensor(value)
        if not torch.is_tensor(value) or not value.is_cuda:
            return None
        if value.numel() > 0:
            self.tensors.append(value.contiguous())
        return value.dtype, tuple(value.shape)


def output_of(contents: Sequence[bytearray], saved: bytes) -> Any:
    """Makes the model's output of what `_Results` has saved, and of the contents of its tensors."""
    remaining = iter(contents)

    class Loader(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            dtype, shape = description
            if 0 in shape:
                return torch.empty(shape, dtype=dtype)
            return torch.frombuffer(next(remaining), dtype=dtype).reshape(shape)

    return Loader(io.BytesIO(saved)).load()
