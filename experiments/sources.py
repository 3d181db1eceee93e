"""Votes, supplied probabilities and outliers, each beside its peers.

    python -m experiments.sources full --data DIR     # About three minutes.

It needs the `peers` extra. DIR holds the files of `experiments.compare`, of which those with votes
have `votes` [row, annotator, class]; and roman-numerals.npz, with `labels`, `is_error` and
the out-of-sample probabilities `resnet18` and `swin`. Each peer's labels train a tuned logistic
regression.
"""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cleanlab import Datalab, multiannotator
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from crowdkit.aggregation import DawidSkene, MajorityVote
from sklearn.dummy import DummyClassifier
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import cross_val_predict

import svdjax
from experiments import compare
from experiments.common import harness, peers


@dataclasses.dataclass(frozen=True)
class Config:
    """Where the data is."""

    data: Path = Path("data")
    seeds: tuple[int, ...] = (100, 101, 102)
    """For drawing the outliers."""


PRESETS = {"full": Config()}


def compare_votes(path: Path, grid: Any) -> list[str]:
    """Each method's test accuracy, and in brackets its share of right labels among voted rows."""
    file = np.load(path)
    x, x_test = (file[name].astype(np.float32) for name in ("x_train", "x_test"))
    table = pd.DataFrame(file["votes"].astype(int), columns=["task", "worker", "label"])
    voted = np.unique(table.task)
    result = [
        item.fit_predict(table).loc[voted].to_numpy(int) for item in (MajorityVote(), DawidSkene())
    ]
    model = peers.tune_regression(x[voted], result[0], grid)
    p = cross_val_predict(model, x[voted], result[0], method="predict_proba")
    wide = table.pivot_table("label", "task", "worker", "first").reset_index(drop=True)
    crowdlab = multiannotator.get_label_quality_multiannotator(wide, p, verbose=False)
    result.append(crowdlab["label_quality"]["consensus_label"].to_numpy(int))
    # On rules, Dawid-Skene can give every row one class.
    models = [
        peers.tune_regression(x[voted], y, grid) if np.ptp(y) else DummyClassifier() for y in result
    ]
    heads = [model.fit(x[voted], labels) for model, labels in zip(models, result, strict=True)]
    fit = svdjax.fit_head(x, svdjax.Votes(*file["votes"].T))
    return [
        f"{100 * np.mean(head.predict(x_test) == file['y_test']):.1f} "
        f"({100 * np.mean(labels == file['y_train'][voted]):.1f})"
        for head, labels in zip([*heads, fit], [*result, fit.consensus[voted]], strict=True)
    ]


def compare_probabilities(file: Any, names: tuple[str, ...]) -> list[str]:
    """AUROC and F1 for cleanlab, which gets the mean of several models, and then for svdjax."""
    labels, wrong, item = file["labels"].astype(int), file["is_error"], [file[n] for n in names]
    fit, p = svdjax.fit_head(None, labels, probabilities=item), np.mean(item, axis=0)
    areas = (
        roc_auc_score(wrong, -q) for q in (get_label_quality_scores(labels, p), fit.label_quality)
    )
    flags = find_label_issues(labels, p, n_jobs=1), fit.is_suspect, fit.is_issue
    return [*(f"{area:.3f}" for area in areas), *(f"{f1_score(wrong, f):.2f}" for f in flags)]


def compare_outliers(data: Path, source: str | None, seed: int) -> list[float]:
    """For Datalab and svdjax, the F1 for 100 off-topic texts, or without any the % flagged."""
    file, rng = np.load(data / compare.FILES["Banking77"][0]), np.random.default_rng(seed)
    rows = rng.permutation(len(file["y_train"]))[:3000]
    x, labels = file["x_train"][rows].astype(np.float32), file["y_train"][rows].astype(int)
    if source:
        others = rng.permutation(np.load(data / compare.FILES[source][0])["x_train"])[:100]
        x, labels = np.vstack([x, others]), np.append(labels, rng.choice(labels, 100))
    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    lab.find_issues(features=x, issue_types={"outlier": {}})
    flags = lab.get_issues("outlier")["is_outlier_issue"], svdjax.fit_head(x, labels).is_outlier
    return [f1_score(np.arange(len(x)) >= 3000, f) if source else 100 * f.mean() for f in flags]


def run(config: Config, out: Path) -> dict[str, list[list[str]]]:
    """The rows of the three tables."""
    data, roman = config.data, np.load(config.data / "roman-numerals.npz")
    crowds = {name: compare.FILES[name] for name in ("LabelMe", "Polarity", "TREC")}
    models = ("resnet18",), ("swin",), ("resnet18", "swin")
    kinds = {"F1, questions": "TREC", "F1, film reviews": "Polarity", "% flagged, none": None}
    with warnings.catch_warnings(action="ignore"):
        result = {
            k: np.mean([compare_outliers(data, s, seed) for seed in config.seeds], 0)
            for k, s in kinds.items()
        }
        return {
            "votes": [
                [name, *compare_votes(data / file, grid)]
                for name, (file, grid, _) in crowds.items()
            ],
            "probabilities": [[" and ".join(n), *compare_probabilities(roman, n)] for n in models],
            "outliers": [
                [kind, *(f"{value:.2f}" for value in both)] for kind, both in result.items()
            ],
        }


def render_results(results: dict[str, Any], out: Path) -> str:
    """The three tables."""
    headers = {
        "votes": ["majority", "Dawid-Skene", "CROWDLAB", "svdjax"],
        "probabilities": ["AUROC: cleanlab", "svdjax", "F1: cleanlab", "is_suspect", "is_issue"],
        "outliers": ["Datalab", "svdjax"],
    }
    return "\n".join(harness.format_table([k, *headers[k]], rows) for k, rows in results.items())


if __name__ == "__main__":
    harness.main("sources", PRESETS, run, render_results)
