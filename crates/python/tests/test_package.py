"""The package's tests that need no PyTorch. `crates/cli/tests/cli/python.rs` runs them.

NETWORK names the build of `tests/programs/network.cu`, and LIBRARY that of `library.cu`.
"""

import contextlib
import ctypes
import io
import os
import threading
import unittest
from pathlib import Path

import numpy
import warpguard

NETWORK = [os.environ["NETWORK"]]
WORKLOAD = Path(os.environ["WORKLOAD"])


def running_sums(values: numpy.ndarray) -> numpy.ndarray:
    """A model that is no `nn.Module`."""
    sums = values.copy()
    ctypes.CDLL(os.environ["LIBRARY"]).running_sums(ctypes.c_void_p(sums.ctypes.data), len(sums))
    return sums


class Package(unittest.TestCase):
    def test_a_program_gives_frames_that_agree_with_the_summary(self) -> None:
        shown = io.StringIO()
        with contextlib.redirect_stderr(shown):
            result = warpguard.inject(NETWORK, trials=300, top_k=1, group="output", bit=30)
        self.assertIn("300 of 300 trials", shown.getvalue())
        trials, layers = result.to_pandas(), result.by_layer()
        self.assertEqual(trials["outcome"].value_counts()["sdc"], result.outcomes["sdc"])
        self.assertEqual(list(layers.index[:3]), ["dense0", "relu0", "dense1"])
        self.assertEqual(layers["trials"].to_dict(), trials["layer"].value_counts().to_dict())
        self.assertAlmostEqual((trials["outcome"] == "sdc").mean(), result.sdc_rate.estimate)
        self.assertEqual(list(result.by_bit().index), [(32, 30)])
        self.assertEqual(result.by_buffer().loc["relu0:out", "sdc"], layers.loc["relu0", "sdc"])
        self.assertIn("SDC rate by layer", result.report("page.html").read_text())
        folder = result.folder
        del result
        self.assertFalse(folder.exists())

    def test_a_workload_resumes_in_its_folder(self) -> None:
        warpguard.inject(WORKLOAD, trials=50, launch=range(1), out="kept", progress=False)
        result = warpguard.inject(WORKLOAD, trials=20, launch=range(1), out="kept")
        self.assertEqual((result.summary["resumed_trials"], len(result.to_pandas())), (20, 20))
        self.assertTrue(result.by_layer().empty)

    def test_several_groups_give_a_result_with_parts(self) -> None:
        result = warpguard.inject(WORKLOAD, trials=30, group=["gp", "address"], progress=False)
        self.assertEqual(len(result.parts["transient-address"].to_pandas()), 30)
        highs = [part.summary["sdc_rate_read"]["high"] for part in result.parts.values()]
        self.assertEqual(result.sdc_rate.high, max(highs))
        self.assertRaisesRegex(warpguard.Error, "choose one", result.to_pandas)

    def test_bit_error_rates_come_as_a_list(self) -> None:
        rates = numpy.logspace(-5, -2, 2)
        flags = {"group": "memory", "buffer": "weight", "bit_error_rate": rates}
        accuracy = warpguard.inject(NETWORK, trials=60, top_k=1, **flags).by_bit_error_rate()[
            "accuracy"
        ]
        self.assertEqual(list(accuracy.index), list(rates))
        self.assertGreater(accuracy.iloc[0], accuracy.iloc[1])

    def test_any_callable_is_judged_by_the_users_metric(self) -> None:
        limit = 0.5

        def is_close(output: numpy.ndarray, reference: numpy.ndarray) -> bool:
            print("this is no answer")
            return bool(numpy.abs(output.astype(float) - reference).max() <= limit)

        values = numpy.arange(1, 33, dtype=numpy.float32)
        trials = warpguard.inject(running_sums, values, trials=100, metric=is_close).to_pandas()
        self.assertEqual(set(trials["launch"]), {1})
        self.assertEqual(list(trials["outcome"] == "sdc"), list(trials["max_abs_error"] > limit))
        self.assertEqual(set(trials["outcome"]), {"sdc", "tolerable"})

    def test_harden_gives_a_plan(self) -> None:
        plan = warpguard.harden(NETWORK, target=0.3, top_k=1, group="output", bit=30, trials=200)
        self.assertGreater(plan.removed.low, 0.3)
        self.assertIn(f'name = "{plan.protected[0]}"\nprotect = "dmr"', plan.save().read_text())

    def test_failures_are_exceptions_with_the_commands_message(self) -> None:
        with self.assertRaisesRegex(warpguard.Error, "--trails") as caught:
            warpguard.inject(WORKLOAD, trails=5)
        self.assertEqual(caught.exception.exit_code, 2)
        with self.assertRaisesRegex(warpguard.GoalNotMet, "--max-sdc failed") as missed:
            warpguard.inject(WORKLOAD, trials=200, max_sdc=0.05)
        self.assertGreater(missed.exception.result.sdc_rate.low, 0.05)
        with self.assertRaisesRegex(warpguard.Error, "can't be pickled"):
            warpguard.inject(running_sums, threading.Lock())
        with self.assertRaisesRegex(warpguard.Error, "ZeroDivisionError"):
            warpguard.inject(lambda: 1 / 0)
        with self.assertRaisesRegex(warpguard.Error, "must return True"):
            warpguard.inject(WORKLOAD, metric=lambda output, reference: 0.0)
