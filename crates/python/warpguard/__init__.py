"""Fault injection and protection for CUDA programs and neural networks.

Each function runs the `warpguard` command, which comes with this package. See `docs/python.md`.
"""

from ._api import harden, inject
from ._command import Error, GoalNotMet
from ._labels import name_layers
from ._results import Plan, Rate, Result

__all__ = ["Error", "GoalNotMet", "Plan", "Rate", "Result", "harden", "inject", "name_layers"]
