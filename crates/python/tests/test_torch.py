"""The package's tests that need PyTorch and a GPU. `crates/cli/tests/cli/python.rs` runs them.

GUIDE names the guide's page on networks.
"""

import json
import os
import re
import subprocess
import sys
import types
import unittest
from pathlib import Path

import pandas
import torch
import torchvision
import warpguard
from torch import nn

# Each of these modules of a ResNet runs once, so its name says where a hook belongs.
CALLED_ONCE = r"(conv\d|bn\d|downsample\.\d|pool|fc):\w+$"
RUN_UNDER_PLAN = """
import test_torch, warpguard
model, images = test_torch.classifier("resnet18", 4)
warpguard.name_layers(model)
print(model(images).cpu().tolist())
"""


def classifier(name: str, batch: int) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(1)
    model = torchvision.models.get_model(name).eval().requires_grad_(False)
    return model.cuda(), torch.randn(batch, 3, 224, 224).cuda()


def change(tensor: torch.Tensor, element: int, before: str, after: str) -> None:
    word = tensor.view(-1).view(torch.int32)[element : element + 1]
    assert word.cpu().numpy().view("u4")[0] == int(before, 16)
    word.copy_(torch.tensor([int(after, 16)], dtype=torch.uint32).view(torch.int32))


def outcome(scores: torch.Tensor, right: torch.Tensor) -> tuple[str, int]:
    """The outcome under `top_k=1`, and the number of images with a wrong class."""
    wrong = int(((scores.argmax(1) != right.argmax(1)) | scores.isnan().any(1)).sum())
    is_same = torch.equal(scores.view(torch.int32), right.view(torch.int32))
    return "sdc" if wrong else "masked" if is_same else "tolerable", wrong


def by_hooks(model: nn.Module, images: torch.Tensor, trials: pandas.DataFrame) -> list:
    """Repeats each trial with PyTorch alone."""
    right, outcomes = model(images).cpu(), []
    for trial in trials.itertuples():
        fault = (trial.element, trial.value_before, trial.value_after)
        if ":" in trial.buffer:
            layer = model.get_submodule(trial.buffer.partition(":")[0])
            with layer.register_forward_hook(lambda _, __, out, fault=fault: change(out, *fault)):
                scores = model(images).cpu()
        else:
            weight = model.state_dict()[trial.buffer]
            change(weight, *fault)
            scores = model(images).cpu()
            change(weight, trial.element, trial.value_after, trial.value_before)
        outcomes.append(outcome(scores, right))
    return outcomes


class Models(unittest.TestCase):
    def check_against_hooks(self, batch: int, **options: object) -> None:
        model, images = classifier("resnet50", batch)
        result = warpguard.inject(model, images, trials=10_000, top_k=1, strict=True, **options)
        trials = result.to_pandas().head(1000)
        found = list(zip(trials["outcome"], trials["wrong_samples"], strict=True))
        self.assertEqual(found, by_hooks(model, images, trials))
        self.assertEqual(set(trials["outcome"]), {"masked", "tolerable", "sdc"})
        self.assertGreater(result.summary["parallel_trials"], 9000)

    def test_activations_of_one_image_end_as_by_a_hook(self) -> None:
        self.check_against_hooks(1, buffer=CALLED_ONCE)

    def test_activations_of_a_batch_end_as_by_a_hook(self) -> None:
        self.check_against_hooks(8, buffer=CALLED_ONCE)

    def test_weights_end_as_by_changing_them(self) -> None:
        self.check_against_hooks(1, group="memory", buffer=r"conv\d\.weight")

    def test_a_transformer_ends_side_by_side_as_it_does_alone(self) -> None:
        torch.manual_seed(1)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
        model = nn.Sequential(nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 2))
        model, tokens = (
            model.append(nn.Linear(256, 1000)).eval().half(),
            torch.randint(1000, (4, 64)),
        )
        together, alone = (
            warpguard.inject(model, tokens, trials=1000, top_k=1, strict=True, isolate=isolate)
            for isolate in ["auto", "launch"]
        )
        columns = ["id", "outcome", "wrong_samples"]
        self.assertTrue(together.to_pandas()[columns].equals(alone.to_pandas()[columns]))
        self.assertGreater(together.summary["parallel_trials"], 900)
        self.assertEqual(together.outcomes["unresolved"], 0)
        self.assertIn("1.layers.1", together.by_layer().index)

    def test_a_metric_gets_the_output_as_the_model_has_made_it(self) -> None:
        layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]).cuda()

        def model(values: torch.Tensor) -> tuple:
            return None, {"0": layers[0](values)}, types.SimpleNamespace(last=layers[1](values))

        def has_last(output: tuple, reference: tuple) -> bool:
            return output[1]["0"].shape == (4, 8) and torch.equal(output[2].last, reference[2].last)

        result = warpguard.inject(model, torch.randn(4, 8), trials=100, metric=has_last)
        self.assertEqual(list(result.by_layer()["sdc_rate"]), [0, 1])

    def test_a_compiled_model_takes_faults_in_instructions(self) -> None:
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10))
        compiled = torch.compile(model.eval())
        result = warpguard.inject(compiled, torch.randn(32, 64), group="fp32", trials=300)
        self.assertTrue(all(name.startswith("triton_") for name in result.by_kernel().index))
        self.assertGreater(result.outcomes["sdc"], 100)
        self.assertEqual(result.outcomes["unresolved"], 0)

    def test_a_plan_of_layers_runs_and_corrects_a_planted_corruption(self) -> None:
        model, images = classifier("resnet18", 4)
        plan = warpguard.harden(model, images, target=0.5, top_k=1, bit=30, trials=1000)
        self.assertLess(len(plan.protected), len(plan.summary["plan"]))
        flags = ["--plan", plan.save(), "--plant", "0", "--summary", "summary.json"]
        command = [sys.executable, "-m", "warpguard", "run", *flags, "--"]
        printed = subprocess.check_output([*command, sys.executable, "-c", RUN_UNDER_PLAN])
        self.assertEqual(json.loads(printed), model(images).tolist())
        self.assertEqual(json.loads(Path("summary.json").read_text())["corrected"], 1)


class Guide(unittest.TestCase):
    def test_its_python_runs(self) -> None:
        """It takes the weights of one model from Hugging Face, or from that library's cache."""
        page = Path(os.environ["GUIDE"]).read_text()
        code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        subprocess.run([sys.executable, "-c", code], check=True)
        self.assertIn("[[layer]]", Path("plan.toml").read_text())
        self.assertIn("SDC rate by layer", Path("report.html").read_text())
