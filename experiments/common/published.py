"""The public sets with real label noise, read from the form in which they are published."""

import csv
import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from svdjax.datasets.download import download_file

_CROWDS = "fmenat/PyLearningCrowds/data"
_TREC = "awasthiabhijeet/Learning-From-Rules/data/TREC"
_HAUSA = "uds-lsv/transfer-distant-transformer-african/data/hausa_newsclass"
_ROMAN = "cleanlab/label-error-detection-benchmarks/src/experiments/roman-numeral"
_TREC_CLASSES = ("ABBREVIATION", "DESCRIPTION", "ENTITY", "HUMAN", "LOCATION", "NUMERIC")
_TREC_CODES = ("ABBR", "DESC", "ENTY", "HUM", "LOC", "NUM")
_ADULT = (
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week"),
    "native_country",
)


@dataclasses.dataclass(frozen=True)
class Downloads:
    """A directory of files from GitHub, each at OWNER/REPOSITORY/PATH."""

    directory: Path
    address: str | None = "https://raw.githubusercontent.com"
    """Where a missing file is fetched from. With None it is an error."""

    def __call__(self, name: str) -> Path:
        path, (owner, repository, inside) = self.directory / name, name.split("/", 2)
        if not path.exists():
            if self.address is None:
                raise FileNotFoundError(f"{path} is missing.")
            download_file(f"{self.address}/{owner}/{repository}/HEAD/{inside}", path, sha256=None)
        return path

    def lines(self, name: str) -> list[str]:
        """Without outer spaces. These files are in Latin-1."""
        return [line.strip() for line in self(name).read_text("latin-1").strip("\n").split("\n")]


class Labelled(NamedTuple):
    """Texts or features for training and testing, their true classes, and the given labels."""

    inputs: tuple[Any, Any]
    truth: tuple[np.ndarray, np.ndarray]
    classes: tuple[str, ...]
    answers: np.ndarray | None = None  # [n, annotators], with -1 for a gap.


def labelme(files: Downloads) -> Labelled:
    """Pictures as VGG features, labelled by a crowd."""
    stem, split_rows = f"{_CROWDS}/LabelMe", ("train", "test")
    x, x_test = (np.load(files(f"{stem}/LabelMe_VGG_avg_{split}.npy")) for split in split_rows)
    y, y_test = (np.loadtxt(files(f"{stem}/LabelMe_Z_{split}.txt"), int) for split in split_rows)
    answers = np.loadtxt(files(f"{stem}/answers.txt"), int)
    return Labelled((x, x_test), (y, y_test), tuple("01234567"), answers)


def polarity(files: Downloads) -> Labelled:
    """Sentences of film reviews, labelled by a crowd. The test set loses those seen in training."""
    stem = f"{_CROWDS}/Sentiment"
    texts = files.lines(f"{stem}/Sentiment_text_train.txt")
    test = pd.read_csv(files("junchenzhi/Logic-LNCL/sentiment/data/test_answer.csv"))
    test.columns = pd.Index(["text", "truth"])
    letters = [pd.Series(item).str.replace("[^a-z]", "", regex=True) for item in (test.text, texts)]
    test = test[~letters[0].isin(letters[1])]  # The two sources differ in their quotation marks.
    truth = np.loadtxt(files(f"{stem}/Sentiment_Z_train.txt"), int), test.truth.to_numpy()
    answers = np.loadtxt(files(f"{stem}/answers.txt"), int)
    return Labelled((texts, test.text.str.strip().tolist()), truth, ("0", "1"), answers)


def trec(files: Downloads) -> Labelled:
    """Questions, labelled by regular expressions."""
    train = [line.split(":", 1) for line in files.lines(f"{_TREC}/train.txt")]
    test = [re.split(r":\w+ ", line, maxsplit=1) for line in files.lines(f"{_TREC}/test.txt")]
    texts, test_texts = ([text.lower() for _, text in rows] for rows in (train, test))
    y, y_test = (np.array([_TREC_CODES.index(code) for code, _ in rows]) for rows in (train, test))
    rules = [line.split("\t")[:2] for line in files.lines(f"{_TREC}/rule.txt")]
    answers = [
        [_TREC_CLASSES.index(name) if re.search(rule, text) else -1 for name, rule in rules]
        for text in texts
    ]
    return Labelled((texts, test_texts), (y, y_test), _TREC_CLASSES, np.array(answers))


def hausa(files: Downloads) -> Labelled:
    """News headlines, labelled by distant supervision."""
    train, noisy, test = (
        pd.read_csv(files(f"{_HAUSA}/{name}.tsv"), sep="\t", quoting=csv.QUOTE_MINIMAL)
        for name in ("train_clean", "train_clean_noisy_labels", "test")
    )
    classes = pd.Index(sorted(train.label.unique()))
    y, given, y_test = (classes.get_indexer(table.label) for table in (train, noisy, test))
    texts = train.news_title.tolist(), test.news_title.tolist()
    return Labelled(texts, (y, y_test), tuple(classes), given[:, None])


def banking77(files: Downloads) -> Labelled:
    """Customers' questions, with clean labels."""
    train, test = (
        pd.read_csv(files(f"PolyAI-LDN/task-specific-datasets/banking_data/{split}.csv"))
        for split in ("train", "test")
    )
    classes = pd.Index(sorted(train.category.unique()))
    truth = classes.get_indexer(train.category), classes.get_indexer(test.category)
    return Labelled((train.text.tolist(), test.text.tolist()), truth, tuple(classes))


def roman_numerals(files: Downloads) -> dict[str, np.ndarray]:
    """Labels, whether a review found each wrong, and two models' out-of-sample probabilities."""

    def array(model: str, name: str) -> np.ndarray:
        return np.load(files(f"{_ROMAN}/roman-numeral_train_val_dataset_cv_{model}/{name}.npy"))

    models = {"resnet18": "resnet18", "swin": "swin_base_patch4_window7_224"}
    result = {name: array(model, "pred_probs") for name, model in models.items()}
    wrong = array("resnet18", "label_errors_mask")
    return result | {"labels": array("resnet18", "labels"), "is_error": wrong}


def adult(files: Downloads) -> pd.DataFrame:
    """Census rows, with UCI's split."""
    table = pd.read_csv(files("jbrownlee/Datasets/adult-all.csv"), names=[*_ADULT, "truth"])
    return _split(table, 32_561)


def letter(files: Downloads) -> pd.DataFrame:
    """Measurements of printed letters, with the usual split."""
    path = files("davidgasquez/letter-recognition/letter-recognition.data")
    return _split(pd.read_csv(path, names=["truth", *(f"f{k}" for k in range(16))]), 16_000)


def _split(table: pd.DataFrame, training: int) -> pd.DataFrame:
    split = np.where(np.arange(len(table)) < training, "train", "test")
    return pd.concat([pd.Series(split, name="split"), table.pop("truth"), table], axis=1)
