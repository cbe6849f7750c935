"""What campaigns return."""

import contextlib
import functools
import json
import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import _command

if TYPE_CHECKING:
    from pandas import DataFrame

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class Rate:
    """A share from 0 to 1, with the ends of its interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.estimate:.3g}% ({100 * self.low:.3g}% to {100 * self.high:.3g}%)"


class Folder:
    """A folder of results. One that the user hasn't named is removed with this object."""

    def __init__(self, out: PathName | None, parent: "Folder | None" = None) -> None:
        self.parent = parent
        self.path = Path(
            tempfile.mkdtemp(prefix="warpguard-results-") if out is None else out
        ).absolute()
        if out is None:
            weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def _frame(rows: Iterable[Mapping[str, Any]], index: list[str]) -> "DataFrame":
    """A rate becomes three columns, and each outcome one."""
    import pandas

    def flattened(row: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        for key, value in row.items():
            if key == "outcomes":
                yield from value.items()
            elif isinstance(value, dict):
                yield from {
                    key: value["estimate"],
                    f"{key}_low": value["low"],
                    f"{key}_high": value["high"],
                }.items()
            else:
                yield key, value

    records = [dict(flattened(row)) for row in rows]
    return pandas.DataFrame(records, columns=None if records else index).set_index(index)


class _Stored:
    def __init__(self, folder: Folder, summary: dict[str, Any]) -> None:
        self._folder = folder
        #: What the command prints with `--json`.
        self.summary = summary

    @property
    def folder(self) -> Path:
        return self._folder.path

    def report(self, path: PathName = "report.html") -> Path:
        """Saves the report, which is one HTML file."""
        return Path(shutil.copyfile(self.folder / "report.html", path))

    def _caveats(self) -> str:
        return "".join(
            f"\nNot a valid experiment: {cause['detail']}" for cause in self.summary["invalid"]
        )


class Result(_Stored):
    """A finished campaign."""

    @property
    def sdc_rate(self) -> Rate:
        """The share of the trials that corrupted the results silently. Unresolved trials count too."""
        return Rate(**self.summary["sdc_rate"])

    @property
    def outcomes(self) -> dict[str, int]:
        """The number of trials with each outcome."""
        return dict(self.summary["outcomes"])

    @property
    def parts(self) -> dict[str, "Result"]:
        """With several groups, durations or inputs: the campaign of each, by its folder's name."""
        folders = {
            part["folder"]: Folder(self.folder / part["folder"], self._folder)
            for part in self.summary.get("parts", [])
        }
        return {
            name: Result(folder, json.loads((folder.path / "summary.json").read_text()))
            for name, folder in folders.items()
        }

    def _single(self) -> dict[str, Any]:
        """The summary, which must be that of a single campaign."""
        if "parts" in self.summary:
            raise _command.Error("this result has several campaigns; choose one from `parts`", 2)
        return self.summary

    def to_pandas(self) -> "DataFrame":
        """A row for each trial. Its `weight` makes up for the extra trials that small layers get."""
        import pandas

        weights = self._rates["weights"]
        with contextlib.closing(sqlite3.connect(self.folder / "results.sqlite")) as database:
            query = "SELECT * FROM trials WHERE trial < (SELECT value FROM campaign WHERE key = 'end') ORDER BY trial"
            trials = pandas.read_sql(query, database, index_col="trial").drop(columns="checksum")
        counts = ["block", "thread", "ptx_line", "source_line", "width", "element", "wrong_samples"]
        places = zip(trials["launch"], trials["id"], strict=True)
        # The ID of a fault in a vote has a `v` there.
        trials["weight"] = [
            weights[launch][id[9] == "v"] if weights else 1.0 for launch, id in places
        ]
        return trials.astype(dict.fromkeys(counts, "Int64") | {"fired": bool})

    def by_layer(self) -> "DataFrame":
        """A row for each layer, in the order in which they run."""
        return _frame(self._single().get("layers", []), ["name"]).rename_axis("layer")

    def by_kernel(self) -> "DataFrame":
        return _frame(self._single()["kernels"], ["name"]).rename_axis("kernel")

    def by_buffer(self) -> "DataFrame":
        return _frame(self._rates["by_buffer"], ["buffer"])

    def by_bit(self) -> "DataFrame":
        """A row for each width of value and each of its bits, from the lowest."""
        return _frame(self._rates["by_bit"], ["width", "bit"])

    def by_bit_error_rate(self) -> "DataFrame":
        """With `top_k`, `accuracy` is the share of samples that kept their fault-free classes."""
        return _frame(self._rates["by_bit_error_rate"], ["bit_error_rate"])

    @functools.cached_property
    def _rates(self) -> Any:
        self._single()
        return _command.run(["report", "--json", str(self.folder)])[0]["rates"][0]

    def __repr__(self) -> str:
        counts = ", ".join(
            f"{count} {outcome}" for outcome, count in self.outcomes.items() if count
        )
        return f"Silent corruptions: {self.sdc_rate} of {self.summary['trials']} trials ({counts}){self._caveats()}"


class Plan(_Stored):
    """A choice of protection, which has been timed, and verified with new faults."""

    @property
    def protected(self) -> list[str]:
        """The layers or kernels that it protects."""
        return list(self.summary["protected"])

    @property
    def removed(self) -> Rate:
        """The share of the silent corruptions that it removes."""
        return Rate(**self.summary["removed"])

    @property
    def overhead(self) -> float:
        """The device time that it adds, as a share of the unprotected run's."""
        return float(self.summary["overhead"])

    def save(self, path: PathName = "plan.toml") -> Path:
        """Saves the file that `warpguard run --plan` takes."""
        return Path(shutil.copyfile(self.folder / "plan.toml", path))

    def __repr__(self) -> str:
        return f"Protecting {len(self.protected)} layers or kernels removes {self.removed} for {self.overhead:+.1%} device time{self._caveats()}"
