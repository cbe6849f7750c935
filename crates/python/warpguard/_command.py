"""Finds and runs the `warpguard` command."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

# The exit code of a command whose gate has failed. It has written its results all the same.
GATE_FAILED = 1


class Error(Exception):
    """The command could not do what was asked. `exit_code` is 2 for bad arguments or input."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message, exit_code)
        self.exit_code = exit_code

    def __str__(self) -> str:
        return str(self.args[0])


class GoalNotMet(Error):
    """A limit or a target was missed. `result` is what the call would have returned."""

    def __init__(self, message: str, result: Any) -> None:
        super().__init__(message, GATE_FAILED)
        self.result = result


def executable() -> str:
    """The command that was installed with this package, unless WARPGUARD_BIN names another."""
    if chosen := os.environ.get("WARPGUARD_BIN"):
        return chosen
    files = importlib.metadata.files("warpguard") or []
    return str(next(file for file in files if file.name == "warpguard").locate())


def as_flags(options: Mapping[str, object]) -> Iterator[str]:
    """Turns keywords into flags. A list gives its flag once for each item."""
    for keyword, value in options.items():
        flag = "--" + keyword.replace("_", "-")
        if value is True:
            yield flag
        elif isinstance(value, range) and value.step == 1:
            yield f"{flag}={value.start}..{value.stop}"
        elif isinstance(value, str | os.PathLike):
            yield f"{flag}={os.fspath(value)}"
        elif isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1:
            items: Any = value
            yield from (f"{flag}={item}" for item in items)
        elif value is not None and value is not False:
            yield f"{flag}={value}"


def _relay(lines: IO[bytes], progress: bool) -> list[str]:
    """Shows the command's progress and notes, which a notebook wouldn't see. Returns its messages."""
    messages: list[str] = []
    width = 0
    for raw in lines:
        line = raw.decode(errors="replace").rstrip("\n")
        if not line.startswith("\r"):
            messages.append(line)
        if line.startswith("note: ") or (progress and line.startswith("\r")):
            text, end = line.lstrip("\r"), "" if line.startswith("\r") else "\n"
            print("\r" * (width > 0) + text.ljust(width), end=end, file=sys.stderr, flush=True)
            width = 0 if end else len(text)
    if width:
        print("\r" + " " * width + "\r", end="", file=sys.stderr, flush=True)
    return messages


def run(
    arguments: Sequence[str],
    *,
    stdin: Path | None = None,
    environment: Mapping[str, str] | None = None,
    progress: bool = False,
) -> tuple[Any, str | None]:
    """Runs a command that prints JSON. Returns that, and the command's verdict if its gate failed."""
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(tempfile.TemporaryFile())
        process = subprocess.Popen(
            [executable(), *arguments],
            stdin=stack.enter_context(stdin.open("rb")) if stdin else subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env={**(os.environ if environment is None else environment), "WARPGUARD_PROGRESS": "1"},
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        assert process.stderr is not None
        messages = _relay(process.stderr, progress)
        code = process.wait()
        if code not in (0, GATE_FAILED):
            text = "\n".join(line for line in messages if not line.startswith("note: "))
            raise Error(
                text.removeprefix("error: ") or f"warpguard has ended with code {code}", code
            )
        output.seek(0)
        asides = ("note: ", "Results and ", "To see one ", "The plan is ")
        verdict = "\n".join(line for line in messages if not line.startswith(asides))
        return json.load(output), verdict if code == GATE_FAILED else None
