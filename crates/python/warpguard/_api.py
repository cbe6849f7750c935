"""The two campaigns, for a model, a program, a recording or a workload."""

import os
import pickle
import shlex
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from . import _command
from ._model import OUTPUT_FILE
from ._results import Folder, Plan, Result

PathName = str | os.PathLike[str]
Subject = Callable[..., Any] | Sequence[PathName] | PathName
Metric = Callable[[Any, Any], Any]

# By default a model takes faults in the results of its operations, whose names have a colon, or in
# its weights, whose names have no space.
DEFAULT_BUFFERS = {"output": ":", "memory": "^[^ ]+$"}
# With these, PyTorch may map its memory itself, and its kernels then can't be run again.
ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _save(path: Path, value: object, what: str) -> None:
    """Writes a value for another Python process, after the search path that loading it needs."""
    try:
        with path.open("wb") as file:
            pickle.dump([os.path.abspath(folder) for folder in sys.path], file)
            cloudpickle.dump(value, file)
    except Exception as error:
        message = f"{what} must go to another process, and can't be pickled: {error}"
        raise _command.Error(message, 2) from error


def _prepare_model(model: Callable[..., Any], inputs: Any, options: dict[str, object]) -> object:
    """Fills in a model's default options, and returns the settings of PyTorch if it uses that."""
    group = options.setdefault("group", "output")
    if "torch" not in sys.modules:
        return None
    from . import _torch

    if not _torch.is_used_by(model, inputs):
        return None
    if getattr(model, "training", False):
        warnings.warn(
            "the model is in training mode; for inference, call .eval() first", stacklevel=4
        )
    if group == "memory" or not _torch.is_compiled(model):
        options.setdefault("buffer", DEFAULT_BUFFERS.get(str(group)))
    return _torch.settings()


def _campaign(
    command: str,
    subject: Subject,
    inputs: Any,
    metric: Metric | str | None,
    out: PathName | None,
    progress: bool,
    options: dict[str, object],
) -> tuple[Folder, Any, str | None]:
    """Returns the folder of results, the summary, and the verdict if a gate has failed."""
    options = {keyword: value for keyword, value in options.items() if value is not None}
    environment, stdin, torch_settings = dict(os.environ), None, None
    # The children must import this very package, wherever it was found.
    start = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent.parent)!r}); import warpguard."
    )
    with tempfile.TemporaryDirectory(prefix="warpguard-") as scratch:
        if callable(subject):
            torch_settings, stdin = _prepare_model(subject, inputs, options), Path(scratch, "model")
            _save(stdin, (subject, inputs, torch_settings), "the model")
            environment[OUTPUT_FILE] = str(Path(scratch, "output"))
            for name in ALLOCATOR_SETTINGS:
                environment.pop(name, None)
            target = ["--", sys.executable, "-c", start + "_model as model; model.main()"]
        elif inputs is not None:
            raise _command.Error("inputs go with a model; a program's arguments go in its list", 2)
        elif isinstance(subject, str | os.PathLike):
            target = [os.path.abspath(subject)]
        else:
            target = ["--", *(os.fspath(word) for word in subject)]
        if callable(metric):
            path = Path(scratch, "metric")
            _save(path, (metric, torch_settings is not None), "the metric")
            environment["WARPGUARD_METRIC"] = str(path)
            metric = shlex.join([sys.executable, "-c", start + "_metric as metric; metric.main()"])
        folder = Folder(out)
        flags = _command.as_flags({**options, "metric": metric, "out": folder.path, "json": True})
        summary, verdict = _command.run(
            [command, *flags, *target], stdin=stdin, environment=environment, progress=progress
        )
    return folder, summary, verdict


def inject(
    subject: Subject,
    inputs: Any = None,
    /,
    *,
    trials: int | None = None,
    seed: int | None = None,
    top_k: int | None = None,
    metric: Metric | str | None = None,
    out: PathName | None = None,
    progress: bool = True,
    **options: object,
) -> Result:
    """Runs a fault-injection campaign.

    `subject` is an `nn.Module` or another callable, a list with a program and its arguments, or the
    path of a recording or workload. A callable gets `inputs`: a tuple as its arguments, a mapping as
    its keywords, and anything else as its one argument.

    `metric(output, reference)` returns whether a trial's output is still right. Without `out`, the
    results last as long as the returned object. Other keywords are the flags of `warpguard inject`.

    Raises `GoalNotMet` if `max_sdc` is missed.
    """
    options = {"trials": trials, "seed": seed, "top_k": top_k, **options}
    folder, summary, verdict = _campaign("inject", subject, inputs, metric, out, progress, options)
    result = Result(folder, summary)
    if verdict is not None:
        raise _command.GoalNotMet(verdict, result)
    return result


def harden(
    subject: Subject,
    inputs: Any = None,
    /,
    *,
    target: float | None = None,
    budget: float | None = None,
    top_k: int | None = None,
    metric: Metric | str | None = None,
    out: PathName | None = None,
    progress: bool = True,
    **options: object,
) -> Plan:
    """Finds the cheapest protection that removes the share `target` of the silent corruptions.

    With `budget`, it finds the strongest that adds at most that share of device time. The other
    arguments are as for `inject`. Raises `GoalNotMet` if no plan is shown to meet the goal.
    """
    options = {"target": target, "budget": budget, "top_k": top_k, **options}
    folder, summary, verdict = _campaign("harden", subject, inputs, metric, out, progress, options)
    plan = Plan(folder, summary)
    if verdict is not None:
        raise _command.GoalNotMet(verdict, plan)
    return plan
