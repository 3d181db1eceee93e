"""ResNet-34 in svdjax beside PyTorch on the same weights: feature extraction and a training step.

    pip install torch
    python -m experiments.throughput cpu

Both sides get uint8 images and take turns; the fastest of the repeats counts. PyTorch runs in
svdjax's precision, as one would usually write it and also with channels-last memory. Its training
step is also timed under `torch.compile`, has its data on the device, and skips the augmentation.
"""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from experiments.common import harness, timing
from experiments.common.torch_resnet import TorchResNet
from svdjax import training


@dataclasses.dataclass(frozen=True)
class Config:
    backbone: str = "timm/resnet34.a1_in1k"
    image_size: int = 160
    images: int = 512
    """How many images a repeat of the extraction takes."""
    torch_batch_size: int = 16
    """PyTorch's batch in the extraction. svdjax uses its default."""
    batch_size: int = 64
    """Of the training step, which uses the CIFAR stem."""
    depth: int = 34
    width: int = 64
    """Of the ResNet in the training step."""
    compiled: bool = True
    """Whether to time `torch.compile` too, which takes minutes to compile on a CPU."""
    steps: int = 1
    """Training steps in a repeat."""
    repeats: int = 2


PRESETS = {
    "cpu": Config(compiled=False),
    "gpu": Config(images=20_000, torch_batch_size=512, batch_size=256, steps=195),
}


_PEERS = {"PyTorch": False, "PyTorch, channels last": True}
_COMPILED_PEER = "PyTorch, channels last, compiled"


def _measure_seconds(work: Callable[[], Any]) -> float:
    with timing.Timer() as timer:
        work()
    return timer.seconds


def _time_extraction(config: Config, images: np.ndarray) -> dict[str, Any]:
    model, variables = training.load_pretrained(config.backbone, image_size=config.image_size)

    def run_torch(peer: TorchResNet, rows: np.ndarray) -> np.ndarray:
        batches = np.split(rows, range(config.torch_batch_size, len(rows), config.torch_batch_size))
        with peer.torch.inference_mode():
            return peer.torch.cat([peer(batch, False) for batch in batches]).cpu().numpy()

    sides: dict[str, Any] = {
        "svdjax": lambda x: training.activations(model, variables, x, progress=False)["logits"]
    }
    for name, channels_last in _PEERS.items():
        peer = TorchResNet(model, variables, channels_last)
        sides[name] = lambda x, peer=peer: run_torch(peer, x)
    actual, reference, _ = (side(images[: config.torch_batch_size]) for side in sides.values())
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(config.repeats), sides.items()):
        times[name].append(_measure_seconds(lambda side=side: side(images)) / len(images))
    return {
        "times": times,
        "difference": np.linalg.norm(actual - reference) / np.linalg.norm(reference),
    }


def _build_torch_epoch(
    peer: TorchResNet, images: Any, sets: Any, config: Config, is_compiled: bool
) -> Callable[[], float]:
    torch = peer.torch
    optimizer = torch.optim.SGD(jax.tree.leaves(peer.params), 0.01, 0.9, weight_decay=5e-4)
    candidates = torch.tensor(sets, device=peer.device)
    weights = candidates / candidates.sum(1, keepdim=True)

    pixels = torch.tensor(images, device=peer.device)
    order = torch.randperm(len(images), device=peer.device).reshape(config.steps, -1)

    def compute_loss(batch: Any, targets: Any) -> tuple[Any, Any]:
        logits = peer(batch, True)
        return torch.nn.functional.cross_entropy(logits, targets), logits

    forward = torch.compile(compute_loss) if is_compiled else compute_loss

    def run_epoch() -> float:
        for rows in order:
            loss, logits = forward(pixels[rows], weights[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            weights[rows] = logits.detach().masked_fill(~candidates[rows], -np.inf).softmax(1)
        return loss.item()

    return run_epoch


def _time_training(config: Config, images: np.ndarray) -> dict[str, Any]:
    model, rng = training.ResNet(100, config.depth, width=config.width), np.random.default_rng(0)
    sets = rng.uniform(size=(len(images), 100)) < 0.05
    sets[:, 0] = True
    layouts = _PEERS | ({_COMPILED_PEER: True} if config.compiled else {})
    times: dict[str, list[float]] = {name: [] for name in ("svdjax", *layouts)}
    peers: dict[str, Callable[[], float]] = {}
    timer = timing.Timer()

    def time_both(epoch: int, variables: Any) -> None:
        times["svdjax"].append(timer.lap() / config.steps)
        for name, channels_last in layouts.items():
            if name not in peers:
                peer = TorchResNet(model, variables, channels_last)
                peers[name] = _build_torch_epoch(peer, images, sets, config, name == _COMPILED_PEER)
            times[name].append(_measure_seconds(peers[name]) / config.steps)
        timer.lap()

    recipe = training.Recipe(1 + config.repeats, "proden", config.batch_size, 0.01, augment=True)
    training.train(model, images, sets, recipe, on_epoch=time_both, progress=False)
    return {"times": {name: item[1:] for name, item in times.items()}}  # The first one warms up.


def run(config: Config, out: Path) -> dict[str, Any]:
    def images(count: int) -> np.ndarray:
        return np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)

    return {
        "features, ms an image": _time_extraction(config, images(config.images)),
        "training, ms a step": _time_training(config, images(config.batch_size * config.steps)),
    }


def render_results(results: dict[str, Any], out: Path) -> str:
    rows = [
        [
            task,
            name,
            f"{1000 * min(times):.2f}",
            f"{min(times) / min(result['times']['svdjax']):.2f}",
        ]
        for task, result in results.items()
        for name, times in result["times"].items()
    ]
    difference = results["features, ms an image"]["difference"]
    table = harness.format_table(["task", "library", "ms", "relative to svdjax"], rows)
    return f"{table}\nThe logits differ from PyTorch's by {difference:.1e}, relative.\n"


if __name__ == "__main__":
    harness.main("throughput", PRESETS, run, render_results)
