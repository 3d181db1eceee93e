"""From a user's own file to its findings, beside cleanlab's Datalab on the same encoder.

    python -m experiments.raw full --data DIR     # About ten minutes, most of them for pictures.

It needs the `peers` and `hf` extras, and DIR from `experiments.build`. Every run is a fresh process
with nothing cached but the model. Datalab gets five-fold probabilities beside the features, as its
tutorials do. For pictures it reads svdjax's cached features, and is charged the time they took.
"""

import csv
import dataclasses
import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.metrics import f1_score

import svdjax
from experiments.common import harness, timing
from svdjax.inputs.encoders import DEFAULTS


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path = Path("data")
    parts: tuple[str, ...] = ("texts", "table", "embedding", "sparse", "pictures")
    pictures: int = 5000
    sparse_shape: tuple[int, int, int] = (100_000, 100_000, 20)
    """Rows, columns and classes."""


PRESETS = {"full": Config(), "quick": Config(parts=("sparse",), sparse_shape=(1500, 3000, 4))}

_DATALAB = """
import sys, numpy as np, pandas as pd
from cleanlab import Datalab
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
table = pd.read_csv(sys.argv[1]).dropna(subset="label")
{}
p = cross_val_predict({}, x, table.label, method="predict_proba")
lab = Datalab(table[["label"]].reset_index(drop=True), label_name="label", verbosity=0)
lab.find_issues(features=x, pred_probs=p)
lab.report()
np.save("flagged.npy", table.index[lab.get_issues("label").is_label_issue.to_numpy()])
"""
_TEXTS = f"""from sentence_transformers import SentenceTransformer
x = SentenceTransformer("{DEFAULTS["english"]}").encode(table.text.tolist())"""
_PICTURES = 'x = np.load("features.npy")'
_TABLE = """from sklearn.ensemble import HistGradientBoostingClassifier
x = pd.get_dummies(table.drop(columns="label")).to_numpy(float)"""
_LINEAR = "LogisticRegression(max_iter=400)"


class _Workspace:
    """Runs programs in a scratch directory, with a cache of their own."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        self._variables = {"XDG_CACHE_HOME": path, "HF_HOME": models}

    def python(self, *words: str) -> float:
        return timing.process([sys.executable, *words], self.path, self._variables)[0]

    def fit(self, words: str) -> float:
        outputs = "--issues issues.csv --report report.html --overwrite"
        return self.python("-m", "svdjax", "fit", *f"{words} {outputs}".split())

    def ours(self, wrong: pd.Series) -> str:
        issues = pd.read_csv(self.path / "issues.csv")
        return (
            f"{_compute_f1(wrong, issues.row)} ({_compute_f1(wrong, issues.row[issues.is_issue])})"
        )

    def datalab(self, wrong: pd.Series, features: str, model: str) -> tuple[str, float]:
        seconds = self.python("-c", _DATALAB.format(features, model), "rows.csv")
        return _compute_f1(wrong, np.load(self.path / "flagged.npy")), seconds


def _compute_f1(wrong: pd.Series, rows: Any) -> str:
    return f"{f1_score(wrong, wrong.index.isin(rows)):.2f}"


def _format_row(name: str, actual: tuple[str, float], peer: tuple[str, float] | None) -> list[str]:
    pairs = (actual, peer) if peer else (actual,)
    cells = [cell for f1, seconds in pairs for cell in (f1, timing.format_seconds(seconds))]
    return [name, *cells, *[""] * (4 - len(cells))]


def texts(config: Config, directory: _Workspace) -> list[list[str]]:
    """TREC's questions, then a round in which 50 rows get their true class."""
    table = pd.read_csv(config.data / "trec.csv").query("split == 'train'")
    table[["text", "label"]].to_csv(directory.path / "rows.csv", index=False)
    wrong, given = (table.label != table.truth)[table.label.notna()], "rows.csv:text rows.csv:label"
    svdjax.embed(["The model is downloaded before any clock starts."], cache=False)
    seconds = directory.fit(f"{given} --embed --review review.csv")
    first = _format_row(
        "TREC", (directory.ours(wrong), seconds), directory.datalab(wrong, _TEXTS, _LINEAR)
    )
    review = pd.read_csv(directory.path / "review.csv")
    review["true_label"] = table.truth.to_numpy()[review.row]
    review.to_csv(directory.path / "review.csv", index=False)
    seconds = directory.fit(f"{given} --embed --verified review.csv --relabelled cleaned.csv")
    right = (pd.read_csv(directory.path / "cleaned.csv").cleaned_label == table.truth).mean()
    name = f"TREC with 50 answers; {right:.0%} of the cleaned labels are right"
    return [first, _format_row(name, (directory.ours(wrong), seconds), None)]


def table(config: Config, directory: _Workspace) -> list[list[str]]:
    """Adult as it is published, with a tenth of the labels flipped."""
    rows = pd.read_csv(config.data / "adult.csv.gz").query("split == 'train'")
    wrong = pd.Series(np.random.default_rng(0).random(len(rows)) < 0.1)
    rows["label"] = np.where((rows.truth == ">50K") ^ wrong, ">50K", "<=50K")
    rows.drop(columns=["split", "truth"]).to_csv(directory.path / "rows.csv", index=False)
    seconds = directory.fit("rows.csv")
    peer = directory.datalab(wrong, _TABLE, "HistGradientBoostingClassifier(random_state=0)")
    return [_format_row("Adult, 10% flipped", (directory.ours(wrong), seconds), peer)]


def pictures(config: Config, directory: _Workspace) -> list[list[str]]:
    """CIFAR-100 pictures, in directories by their human labels."""
    from PIL import Image

    data = svdjax.datasets.load_cifar100(config.data)
    human = svdjax.datasets.load_cifar_n(config.data / "CIFAR-100_human.npz", data.y_train)
    chosen = np.random.default_rng(0).permutation(len(human))[: config.pictures].tolist()
    paths = {row: Path("photos", data.class_names[human[row]], f"{row}.png") for row in chosen}
    chosen = sorted(chosen, key=lambda row: paths[row].parts)
    for row in chosen:
        (directory.path / paths[row]).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(data.x_train[row]).save(directory.path / paths[row])
    with (directory.path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *((paths[r], human[r]) for r in chosen)])
    svdjax.embed(data.x_train[:1], cache=False)

    wrong = pd.Series(human[chosen] != data.y_train[chosen])
    cold, warm = directory.fit("photos --embed"), directory.fit("photos --embed")
    program = "import numpy, pandas, svdjax; paths = pandas.read_csv('rows.csv').path"
    directory.python("-c", f"{program}; numpy.save('features.npy', svdjax.embed(paths))")
    f1, seconds = directory.datalab(wrong, _PICTURES, _LINEAR)
    name = f"{len(chosen):,} CIFAR-100N pictures"
    return [
        _format_row(name, (directory.ours(wrong), cold), (f1, cold - warm + seconds)),
        _format_row("the same, already embedded", (directory.ours(wrong), warm), (f1, seconds)),
    ]


def time_embedding(config: Config, _: _Workspace) -> list[list[str]]:
    """Warm calls beside sentence-transformers, with nothing cached."""
    from sentence_transformers import SentenceTransformer

    rows = []
    for name, model in ("trec", "english"), ("polarity", "english"), ("hausa", "multilingual"):
        subset = pd.read_csv(config.data / f"{name}.csv").text.drop_duplicates().tolist()[:1000]
        peer = SentenceTransformer(DEFAULTS[model])
        actual = timing.time_call(functools.partial(svdjax.embed, subset, model, cache=False))
        reference = timing.time_call(functools.partial(peer.encode, subset))
        times = [timing.format_seconds(item.warm) for item in (actual, reference)]
        error = abs(actual.result - reference.result).max()
        cells = *times, f"{reference.warm / actual.warm:.2f}x", f"{error:.0e}"
        rows.append([f"{name}, {model}", *cells])
    return rows


def generate_documents(
    rows: int, words: int, classes: int
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """TF-IDF of texts of about 80 words by Zipf's law, a fifth of them from their class's topic."""
    from sklearn.feature_extraction.text import TfidfTransformer

    rng = np.random.default_rng(0)
    truth, lengths = rng.integers(classes, size=rows), rng.poisson(rng.gamma(3, 27, rows)) + 3
    owner, common = np.repeat(np.arange(rows, dtype=np.int32), lengths), 1 / (np.arange(words) + 30)
    tokens = rng.choice(words, len(owner), p=common / common.sum()).astype(np.int32)
    topical = rng.random(len(owner)) < 0.2
    for k in range(classes):
        own, topic = topical & (truth[owner] == k), common * rng.lognormal(0, 2, words)
        tokens[own] = rng.choice(words, own.sum(), p=topic / topic.sum())
    counts = scipy.sparse.csr_array((np.ones(len(owner), "f4"), (owner, tokens)), (rows, words))
    return TfidfTransformer().fit_transform(counts), truth


def _fit_sparse(shape: tuple[int, int, int], actual: bool) -> tuple[float, float, float]:
    from experiments.common import peers

    x, truth = generate_documents(shape[0] * 6 // 5, *shape[1:])
    x, x_test, y, y_test = x[: shape[0]], x[shape[0] :], truth[: shape[0]], truth[shape[0] :]
    with timing.Timer() as timer, warnings.catch_warnings(action="ignore"):
        model = (
            svdjax.fit_head(x, y)
            if actual
            else peers.tune_regression(x, y, (0.3, 1, 3, 10, 30)).fit(x, y)
        )
    return 100 * np.mean(model.predict(x_test) == y_test), timer.seconds, timing.get_peak_memory()


def sparse(config: Config, _: _Workspace) -> list[list[str]]:
    """Clean labels, each side in a process of its own."""
    rows = []
    for name, actual in ("fit_head", True), ("tuned logistic regression", False):
        accuracy, seconds, memory = timing.run_in_process(_fit_sparse, config.sparse_shape, actual)
        rows.append([name, f"{accuracy:.2f}", timing.format_seconds(seconds), f"{memory:.2f} GB"])
    return rows


_DETECTION = ["file", "F1 of is_suspect (is_issue)", "time", "Datalab's F1", "its time"]
PARTS = {
    "texts": (texts, _DETECTION),
    "table": (table, _DETECTION),
    "pictures": (pictures, _DETECTION),
    "embedding": (
        time_embedding,
        ["1,000 texts", "embed", "sentence-transformers", "ratio", "error"],
    ),
    "sparse": (sparse, ["sparse", "test accuracy", "time", "peak memory"]),
}


def run(config: Config, out: Path) -> dict[str, list[list[str]]]:
    results = {}
    for name in config.parts:
        with tempfile.TemporaryDirectory(dir=out) as path:
            directory = _Workspace(os.path.abspath(path))
            results[name] = PARTS[name][0](config, directory)
            if (report := directory.path / "report.html").exists():
                report.replace(out / f"{name}.html")
    return results


def render_results(results: dict[str, Any], out: Path) -> str:
    return "\n".join(harness.format_table(PARTS[k][1], rows) for k, rows in results.items())


if __name__ == "__main__":
    harness.main("raw", PRESETS, run, render_results)
