"""Builds every file that the benchmarks read, from public sources.

    python -m experiments.build --data DIR     # About an hour of two cores, and the `hf` extra.

A source that is not yet in --downloads, at OWNER/REPOSITORY/PATH, is fetched from GitHub. CIFAR-100
goes into --data. CIFAR-100N is published as a pickle, so convert it to CIFAR-100_human.npz there
yourself, as docs/training.md shows. A part that lacks its source is named, and the rest are built.
Generated label noise is in no file: `experiments.common.noises` draws it from a seed.
"""

import dataclasses
import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer

import svdjax
from experiments.common import harness, models, networks, published
from experiments.common.published import Downloads, Labelled
from svdjax import datasets
from svdjax.files.outputs import write_atomically


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path = Path("data")
    downloads: Path | None = None
    """By default the directory `downloads` in --data."""
    offline: bool = False
    """Whether to fetch nothing but the pretrained models."""
    parts: tuple[str, ...] = ()
    """By default all whose file is not there yet."""
    epochs: int = 24
    """For the small networks."""


PRESETS = {"full": Config()}


def _aggregate_votes(answers: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """The majority with ties broken at random, and with several annotators one vote a row."""
    rng, (rows, who) = np.random.default_rng(0), np.nonzero(answers >= 0)
    tally = np.zeros((len(answers), count))
    np.add.at(tally, (rows, answers[rows, who]), 1)
    majority = np.where(tally.any(axis=1), (tally + rng.random(tally.shape)).argmax(axis=1), -1)
    if answers.shape[1] == 1:
        return {"y_real": majority}
    one = (rng.random(answers.shape) + (answers >= 0)).argmax(axis=1)
    votes = np.column_stack([rows, who, answers[rows, who]])
    return {"y_real": majority, "y_single": answers[np.arange(len(one)), one], "votes": votes}


def _embed_minilm(train: list[str], test: list[str]) -> list[np.ndarray]:
    return [svdjax.embed(texts, "english") for texts in (train, test)]


def _embed_characters(train: list[str], test: list[str]) -> list[np.ndarray]:
    """No small pretrained model knows Hausa."""
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2, sublinear_tf=True)
    leading = TruncatedSVD(256, random_state=0).fit(grams.fit_transform(train))
    return [leading.transform(grams.transform(texts)) for texts in (train, test)]


def _build_labelled(
    read: Callable[[Downloads], Labelled], encode: Any, files: Downloads, _: Config, path: Path
) -> None:
    inputs, (y, y_test), classes, answers = read(files)
    given = {} if answers is None else _aggregate_votes(answers, len(classes))
    if encode:
        names, labels = np.array([*classes, ""]), np.append(given.get("y_real", y), 0 * y_test - 1)
        table = {"split": ["train"] * len(y) + ["test"] * len(y_test)}
        table |= {"truth": [*names[y], *names[y_test]], "label": [*names[labels]]}
        frame = pd.DataFrame(table | {"text": inputs[0] + inputs[1]})
        frame.to_csv(path.with_name(f"{read.__name__}.csv"), index_label="id")
    x, x_test = (np.float32(item) for item in (encode(*inputs) if encode else inputs))
    _save(path, {"x_train": x, "x_test": x_test, "y_train": y, "y_test": y_test, **given})


def _save(path: Path, arrays: dict[str, Any]) -> None:
    with write_atomically(path, [".npz"], overwrite=True) as temporary:
        np.savez(temporary, **arrays)


def _load_images(config: Config) -> datasets.Dataset:
    return datasets.load_cifar100(config.data, download=not config.offline)


def _build_cifar(_: Downloads, config: Config, path: Path) -> None:
    images, setup = _load_images(config), models.CPU
    human = datasets.load_cifar_n(config.data / "CIFAR-100_human.npz", images.y_train)
    result = {"y_train": images.y_train, "y_test": images.y_test, "y_human": human}
    for name, x in ("x_train", images.x_train), ("x_test", images.x_test):
        result[name] = models.load_frozen_features(setup, x, config.data)
    _save(path, result)


def _build_network(_: Downloads, config: Config, path: Path) -> None:
    _save(path, networks.build(path.stem, _load_images(config), config.epochs, config.data))


def _copy_files(sources: dict[str, str], files: Downloads, _: Config, directory: Path) -> None:
    result = {name: files(source) for name, source in sources.items()}
    for name, source in result.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / name)


def _list_graph_files() -> dict[str, str]:
    attacked = "ChandlerBang/Pro-GNN"
    result = {"metattack/pubmed_meta_adj_0.25.npz": f"{attacked}/meta/pubmed_meta_adj_0.25.npz"}
    for name in "cora", "citeseer", "polblogs":
        result[f"clean/{name}.npz"] = f"danielzuegner/gnn-meta-attack/data/{name}.npz"
        same = [f"splits/{name}_prognn_splits.json", f"nettack/{name}_nettacked_nodes.json"]
        for strength in range(1, 6):
            same.append(f"nettack/{name}_nettack_adj_{strength}.0.npz")
            file = f"{name}_meta_adj_{strength / 20}.npz"
            result[f"metattack/{file}"] = f"{attacked}/meta/{file}"
        result |= {path: f"{attacked}/{path}" for path in same}
    return result


_SETS = {f"{n}.mat": f"Chongjie-Si/PL-CL/dataset/{n}.mat" for n in ("lost", "MSRCv2", "FG-NET")}
PARTS: dict[str, Callable[[Downloads, Config, Path], Any]] = {
    "labelme.npz": functools.partial(_build_labelled, published.labelme, None),
    "polarity.npz": functools.partial(_build_labelled, published.polarity, _embed_minilm),
    "trec.npz": functools.partial(_build_labelled, published.trec, _embed_minilm),
    "hausa.npz": functools.partial(_build_labelled, published.hausa, _embed_characters),
    "banking77-minilm.npz": functools.partial(_build_labelled, published.banking77, _embed_minilm),
    "roman-numerals.npz": lambda files, _, path: _save(path, published.roman_numerals(files)),
    "adult.csv.gz": lambda files, _, path: published.adult(files).to_csv(path, index=False),
    "letter.csv.gz": lambda files, _, path: published.letter(files).to_csv(path, index=False),
    "partial-labels": functools.partial(_copy_files, _SETS),
    "graphs": functools.partial(_copy_files, _list_graph_files()),
    "cifar100-resnet34.npz": _build_cifar,
    **{f"{name}.npz": _build_network for name in networks.NOISES},
}


def run(config: Config, out: Path) -> dict[str, str]:
    """What became of each part."""
    if unknown := set(config.parts) - set(PARTS):
        raise SystemExit(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    files, results = Downloads(config.downloads or config.data / "downloads"), {}
    files = dataclasses.replace(files, address=None) if config.offline else files
    config.data.mkdir(parents=True, exist_ok=True)
    for name in config.parts or PARTS:
        if not config.parts and (config.data / name).exists():
            results[name] = "was there"
            continue
        try:
            PARTS[name](files, config, config.data / name)
            results[name] = "built"
        except FileNotFoundError as error:
            results[name] = f"NOT BUILT: {error}"
    return results


def render_results(results: dict[str, str], out: Path) -> str:
    return harness.format_table(["part", "outcome"], list(map(list, results.items())))


if __name__ == "__main__":
    harness.main("build", PRESETS, run, render_results)
