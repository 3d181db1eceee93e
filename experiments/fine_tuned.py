"""`svdjax repair` on Hugging Face models that were fine-tuned on wrong labels.

    python -m experiments.fine_tuned texts --data DIR      # About half an hour.
    python -m experiments.fine_tuned pictures --data DIR

For texts, DIR holds Banking77 as banking77.csv, from `experiments.build`; for pictures,
CIFAR-100 in its binary form. Each model is saved as its owner would save it, repaired by the
command with and without validation rows, and loaded again for the test. It needs the `hf` extra.
"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image

from experiments.common import harness, timing
from svdjax import datasets


@dataclasses.dataclass(frozen=True)
class Config:
    """What to fine-tune, and on what."""

    data: Path = Path("data")
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    side: int | None = None
    """The side of an image in pixels; None for texts."""
    classes: int = 20
    rows: int = 2000
    validation_rows: int = 500
    rates: tuple[float, ...] = (0.4, 0.0)
    """The fractions of wrong labels, in the training and validation rows alike."""
    epochs: int = 10
    learning_rate: float = 1e-4
    seeds: tuple[int, ...] = (1, 2)


PRESETS = {
    "texts": Config(),
    "pictures": Config(model="microsoft/resnet-18", side=64, learning_rate=3e-4, epochs=5),
}


def load_tables(config: Config, seed: int, directory: Path) -> list[pd.DataFrame]:
    """The rows to learn from and those for the test, with the columns `input` and `truth`."""
    if config.side is None:
        rows = pd.read_csv(config.data / "banking77.csv").rename(columns={"text": "input"})
        splits = [rows.loc[rows.split == split, ["input", "truth"]] for split in ("train", "test")]
    else:
        x, y, x_test, y_test, names = datasets.load_cifar100(config.data)
        splits = [
            pd.DataFrame({"input": list(images), "truth": np.array(names)[truth]})
            for images, truth in ((x, y), (x_test, y_test))
        ]
    counts = splits[0].truth.value_counts().sort_index()
    chosen = counts.sort_values(ascending=False, kind="stable").index[: config.classes]
    train, test = (table[table.truth.isin(chosen)] for table in splits)
    splits = [train.sample(config.rows + config.validation_rows, random_state=seed), test.copy()]
    for split, table in zip(("train", "test"), splits, strict=True):
        if config.side:
            paths = [directory.resolve() / f"{split}{row}.png" for row in table.index]
            for image, path in zip(table.input, paths, strict=True):
                Image.fromarray(image).save(path)
            table["input"] = list(map(str, paths))
    return splits


class Classifier:
    """A model and what prepares its inputs, loaded as transformers' manual has it."""

    def __init__(self, config: Config, source: str | Path, **options: Any) -> None:
        self.side, auto = config.side, transformers.AutoModelForSequenceClassification
        if self.side:
            self.prepare = transformers.AutoImageProcessor.from_pretrained(
                source, size={"shortest_edge": self.side}, crop_pct=1.0
            )
            auto = transformers.AutoModelForImageClassification
        else:
            self.prepare = transformers.AutoTokenizer.from_pretrained(source)
        self.model = auto.from_pretrained(source, **options)

    def compute_logits(self, inputs: list[str]) -> torch.Tensor:
        """For texts or the paths of images."""
        if self.side:
            batch = self.prepare([Image.open(path) for path in inputs], return_tensors="pt")
        else:
            batch = self.prepare(inputs, padding=True, truncation=True, return_tensors="pt")
        return self.model(**batch).logits

    def predict(self, inputs: pd.Series) -> pd.Series:
        """The names of the classes, from batches of similar length."""
        inputs = inputs.sort_values(key=lambda column: column.str.len())
        with torch.inference_mode():
            batches = (inputs[i : i + 32].tolist() for i in range(0, len(inputs), 32))
            best = torch.cat([self.compute_logits(batch).argmax(1) for batch in batches]).tolist()
        return pd.Series([self.model.config.id2label[k] for k in best], inputs.index).sort_index()


def run_fine_tuning(config: Config, train: pd.DataFrame, seed: int, directory: Path) -> None:
    """Trains every weight with AdamW at a falling rate, and saves the model."""
    torch.manual_seed(seed)
    names = sorted(set(train.label))
    classifier = Classifier(
        config, config.model, id2label=dict(enumerate(names)), ignore_mismatched_sizes=True
    )
    labels, rng = torch.tensor(np.searchsorted(names, train.label)), np.random.default_rng(seed)
    batches = []
    for _ in range(config.epochs):
        # Texts of similar length share a batch, which halves the padding.
        order = np.argsort(train.input.str.len().to_numpy() * rng.lognormal(0, 0.2, len(train)))
        epoch = np.array_split(order, len(order) // 32)
        batches += [epoch[i] for i in rng.permutation(len(epoch))]
    optimizer = torch.optim.AdamW(classifier.model.parameters(), config.learning_rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, len(batches))
    classifier.model.train()
    for rows in batches:
        logits = classifier.compute_logits(train.input.iloc[rows].tolist())
        torch.nn.functional.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    classifier.model.save_pretrained(directory)
    classifier.prepare.save_pretrained(directory)


def prepare_model(config: Config, rate: float, seed: int, out: Path) -> Path:
    """A directory with the model, train.csv, valid.csv and test.csv. It is made only once."""
    code = harness.compute_code_digest(sys.modules[__name__])
    recipe = dataclasses.replace(config, rates=(rate,), seeds=(seed,))
    directory = out / f"{rate}-{seed}-{harness.hash_settings([recipe, code])}"
    if (directory / "test.csv").exists():
        return directory
    directory.mkdir(exist_ok=True)
    rows, test = load_tables(config, seed, directory)
    names, truth = np.unique(rows.truth, return_inverse=True)
    rng = np.random.default_rng(seed)
    moves = rng.integers(1, len(names), len(rows)) * (rng.random(len(rows)) < rate)
    rows["label"] = names[(truth + moves) % len(names)]
    run_fine_tuning(config, rows[: config.rows], seed, directory / "model")
    tables = {"train": rows[: config.rows], "valid": rows[config.rows :], "test": test}
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    return directory


def measure_repairs(config: Config, directory: Path) -> dict[str, Any]:
    """True test accuracy as trained and after each kind of repair, and the seconds they took."""
    train, validation, test = (
        pd.read_csv(directory / f"{name}.csv") for name in ("train", "valid", "test")
    )

    def measure_accuracy(name: str) -> float:
        predicted = Classifier(config, directory / name).predict(test.input)
        return 100 * float((predicted == test.truth).mean())

    classifier = Classifier(config, directory / "model")
    with timing.Timer() as timer:
        classifier.predict(pd.concat([train.input, validation.input], ignore_index=True))
    result: dict[str, Any] = {"pass": timer.seconds, "before": measure_accuracy("model")}
    # What any script pays before its pass.
    code = "from experiments.fine_tuned import *; Classifier(Config(side=%s), %r)"
    script = code % (config.side, str(directory / "model"))
    result["loading"] = timing.process([sys.executable, "-c", script], Path())[0]
    line = "-m svdjax repair model --inputs train.csv:input --labels train.csv:label --overwrite"
    for name, options in {
        "proved": "--validation-inputs valid.csv:input --validation-labels valid.csv:label",
        "unproved": "--no-validation",
    }.items():
        command = [sys.executable, *f"{line} {options} -o {name} --json".split()]
        seconds, output = timing.process(command, directory)
        result[name] = {
            "seconds": seconds,
            "after": measure_accuracy(name),
            "report": json.loads(output),
        }
    return result


def run(config: Config, out: Path) -> list[dict[str, Any]]:
    """Trains what is missing, and repairs everything anew."""
    return [
        {
            "rate": rate,
            "seed": seed,
            **measure_repairs(config, prepare_model(config, rate, seed, out)),
        }
        for seed in config.seeds
        for rate in config.rates
    ]


def render_results(results: list[dict[str, Any]], out: Path) -> str:
    """A row for each model."""

    def format_repair(repair: dict[str, Any]) -> str:
        outcome = f"{repair['after']:.1f}" if repair["report"]["changed"] else "kept"
        return f"{outcome} in {repair['seconds']:.0f} s"

    header = ["wrong labels", "seed", "as trained", "with validation", "without"]
    header += ["one pass", "starting and loading"]
    rows = [
        [
            *(f"{row['rate']:.0%}", row["seed"], f"{row['before']:.1f}"),
            *(format_repair(row["proved"]), format_repair(row["unproved"]), f"{row['pass']:.1f} s"),
            f"{row['loading']:.1f} s",
        ]
        for row in results
    ]
    return harness.format_table(header, rows)


if __name__ == "__main__":
    harness.main("fine_tuned", PRESETS, run, render_results)
