"""Checks the PRODEN trainer against the published curves on Fashion-MNIST at q = 0.1.

    python -m experiments.proden cpu --data /usr/share/datasets/fashion-mnist

Lv et al. (ICML 2020) reach about 84.3% with a linear model and 89.5% with a five-layer perceptron.
docs/training.md has the time and results.
"""

import dataclasses
from pathlib import Path
from typing import Any

from experiments.common import harness, models


@dataclasses.dataclass(frozen=True)
class Config:
    setup: models.Setup
    rate: float = 0.1
    """The probability q with which each wrong class joins the true one."""
    seeds: tuple[int, ...] = (0, 1, 2)


PRESETS = {
    "quick": Config(models.QUICK, seeds=(0,)),
    "cpu": Config(models.Setup("fashion-mnist", validation_share=0, hidden=(300, 301, 302, 303))),
}


def run(config: Config, out: Path) -> dict[str, list[float]]:
    results = {}
    for name, hidden in (("linear", ()), ("MLP", config.setup.hidden)):
        data = models.Study(dataclasses.replace(config.setup, hidden=hidden), out)
        runs = (
            data.train(data.draw_noisy_labels("partial", config.rate, s), s) for s in config.seeds
        )
        results[name] = [float(data.accuracy(trained.test["logits"])) for trained in runs]
    return results


def render_results(results: dict[str, Any], out: Path) -> str:
    rows = [[name, harness.format_mean_and_std(scores)] for name, scores in results.items()]
    return harness.format_table(["model", "test accuracy"], rows)


if __name__ == "__main__":
    harness.main("proden", PRESETS, run, render_results)
