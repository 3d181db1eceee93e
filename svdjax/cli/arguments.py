"""The commands' options and help. It imports nothing heavy, so that `--help` is instant."""

import argparse
from importlib import metadata
from typing import Any, NoReturn

_SOURCES = """\
Features and labels come from .csv, .tsv, .json, .jsonl, .parquet, .xlsx, .npy, .npz or .mat files,
from a save_to_disk directory, or from a directory of images or texts. Name an array or a column as
PATH:NAME, and several columns as PATH:a,b,c*. Rows are joined on an id column if both files have
one, and otherwise by position."""
_CHECKPOINT = "a save_pretrained or Orbax directory, a .safetensors file or an .npz file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"svdjax: error: {message}. See {self.prog} --help.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("svdjax", metadata.version("svdjax"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """The parser for all commands."""
    root = _Parser(
        prog="svdjax",
        description="Repair classifiers trained on wrong or ambiguous labels.",
        epilog="Start with 'svdjax demo'. Each command has its own --help.",
    )
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, notes: str, example: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.\n\n{notes}",
            epilog=f"example:\n  svdjax {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    add_command(
        "demo",
        "train a small network on wrong labels, and repair it",
        "It uses bundled handwritten digits, and downloads nothing.",
        "--json",
    )
    _add_repair_arguments(
        add_command(
            "repair",
            "replace a checkpoint's head, if another is significantly better",
            "For a network that was trained on these labels. Give a Hugging Face model its\n"
            "texts or images as --inputs, and any other its activations as --features."
            f"\n\n{_SOURCES}",
            "my-model/ --inputs train.csv:text --labels train.csv:label -o repaired/ \\\n"
            "    --validation-inputs valid.csv:text --validation-labels valid.csv:label\n"
            "  svdjax repair model.safetensors --features middle.npy last.npy --labels y.csv \\\n"
            "    --validation-features valid.npy --validation-labels valid.csv \\\n"
            "    --classes classes.txt -o repaired.safetensors --report report.html",
        )
    )
    _add_fit_arguments(
        add_command(
            "fit",
            "find the wrong labels, and fit a classifier that allows for them",
            "For texts, images, a table, or embeddings from a network that never saw these\n"
            f"labels.\n\n{_SOURCES}",
            "train.csv:text train.csv:label --embed --report report.html\n"
            "  svdjax fit photos/ --embed --report report.html\n"
            "  svdjax fit embeddings.npy train.csv:category -o head.npz --issues issues.csv",
        )
    )
    _add_predict_arguments(
        add_command(
            "predict",
            "classify new rows with a head that 'fit' saved",
            "A table's columns are matched to the head's by name, in any order.",
            "head.npz new.npy -o predictions.csv",
        )
    )
    _add_evaluate_arguments(
        add_command(
            "evaluate",
            "estimate a model's true accuracy on noisy test labels",
            "It chooses a few rows to verify, and gives a 90% interval from the answers.",
            "predictions.csv:label test.csv:label --review review.html\n"
            "  svdjax evaluate predictions.csv:label test.csv:label --verified answers.jsonl\n"
            "  svdjax evaluate model/ test.csv:label --inputs test.csv:text --review review.html",
        )
    )
    _add_inspect_arguments(
        add_command(
            "inspect",
            "show one checkpoint's spectra, or two checkpoints' subspace similarity",
            f"A checkpoint is {_CHECKPOINT}.",
            "model.safetensors repaired.safetensors --layer fc --figure fc.png",
        )
    )
    return root


def _add_repair_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("checkpoint", help=_CHECKPOINT)
    sub.add_argument(
        "--head", metavar="PATH", help="the head's path, if several layers could be it"
    )
    sub.add_argument(
        "--head-only",
        action="store_true",
        help="with --inputs, try no edit of the earlier layers, which halves the time or better",
    )
    rows = sub.add_argument_group("training rows")
    add = rows.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--inputs",
        metavar="FILE",
        help="for a save_pretrained directory, a column of texts, two of paired texts, or one of "
        "image paths (needs the 'hf' extra)",
    )
    add(
        "--features",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="the head's inputs; put earlier layers' activations before them if you can, as they "
        "have memorised fewer wrong labels",
    )
    add = rows.add_argument
    add("--labels", required=True, metavar="FILE", help="the labels that the network trained on")
    add("--logits", metavar="FILE", help="the model's own output, to check --features against")
    _add_id_arguments(add)
    validation = sub.add_argument_group("validation rows, which the network never trained on")
    add = validation.add_mutually_exclusive_group().add_argument
    add("--validation-inputs", metavar="FILE", help="their --inputs")
    add("--validation-features", metavar="FILE", help="or the head's inputs on them")
    add(
        "--no-validation",
        action="store_true",
        help="there are none: change the model only if it has clearly memorised wrong labels",
    )
    add = validation.add_argument
    add("--validation-labels", metavar="FILE", help="their labels, which may be just as noisy")
    add("--clean-validation", action="store_true", help="those labels are known to be right")
    add(
        "--validation-verified",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="the true classes of some random ones, which give true accuracy an interval",
    )
    add("--validation-ids", metavar="FILE", help="--ids for the validation rows")
    add = _add_label_arguments(
        sub, "the class of each of the head's outputs in order, if the model lacks them"
    )
    add(
        "--trust-classes",
        action="store_true",
        help="make the head's outputs mean the labels' classes, whatever they meant before",
    )
    _add_result_arguments(sub, "the repaired checkpoint, in the same format", required=True)


def _add_fit_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("features", help="a table's columns, a matrix, a directory, or - for none")
    sub.add_argument(
        "labels",
        nargs="?",
        help="class indices, names, candidate sets or votes; by default the directories' names, or "
        "the column 'label' of the features' file",
    )
    sub.add_argument(
        "--embed",
        nargs="?",
        const=True,
        default=False,
        metavar="MODEL",
        help="turn texts and images into features with a Hugging Face model, by name or directory; "
        "by default a small one that suits them (needs the 'hf' extra)",
    )
    sub.add_argument(
        "--task",
        choices=("classification", "multilabel", "regression"),
        default="classification",
        help="whether a row has one class (the default), any number of tags, or numeric targets",
    )
    add = sub.add_mutually_exclusive_group().add_argument
    add("--linear", action="store_true", help="fit only a linear head: faster, and small to save")
    add("--lift", action="store_true", help="use RBF features whatever they cost")
    add(
        "--store-training-rows",
        action="store_true",
        help="let the head hold training rows, for a vote of nearest neighbours",
    )
    add = sub.add_argument_group("rows").add_argument
    add("--weights", metavar="FILE", help="a sample weight for each row")
    add(
        "--groups",
        metavar="COLUMN",
        help="a column of either table; rows that share a value are held out together",
    )
    _add_where_argument(add)
    _add_id_arguments(add)
    add = _add_label_arguments(
        sub, "the classes in order; by default the labels that occur, sorted"
    )
    add(
        "--class-prior",
        metavar="FILE",
        help="the true classes' fractions: 'uniform', or a table with the columns class and share",
    )
    add(
        "--votes",
        action="store_true",
        help="the labels are a column for each annotator, or a table of id, annotator and label",
    )
    add(
        "--describe-classes",
        metavar="FILE",
        help="with --embed, a phrase for each class, in the columns class and description",
    )
    add("--annotator", metavar="COLUMN", help="who gave each label, in a table with a row a vote")
    add(
        "--probabilities",
        dest="probability_files",
        action="append",
        default=[],
        metavar="FILE",
        help="another model's out-of-sample probabilities [n, c]; may be repeated",
    )
    add = _add_result_arguments(sub, "the head, as .npz", required=False)
    _add_review_arguments(add, 50)
    add("--relabelled", metavar="FILE", help="the labels' table, with the cleaned labels added")


def _add_predict_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("head", help="the .npz file from 'svdjax fit'")
    sub.add_argument("features", help="rows in the form that the head was fitted to")
    sub.add_argument("--labels", metavar="FILE", help="their classes, to measure the accuracy")
    sub.add_argument("--embed", metavar="MODEL", help="where the head's model is now, if it moved")
    add = sub.add_argument_group("rows").add_argument
    _add_where_argument(add)
    _add_id_arguments(add)
    add = _add_output_arguments(sub)
    add("-o", "--output", required=True, metavar="FILE", help="as .csv, .jsonl or .parquet")
    add("--probabilities", metavar="FILE", help="every class's probability [n, c], as .npy")


def _add_evaluate_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "predictions",
        help="a column of classes, probabilities [n, c], or a save_pretrained directory",
    )
    sub.add_argument("labels", help="the test labels, which may be wrong")
    add = sub.add_argument_group("rows").add_argument
    add("--inputs", metavar="FILE", help="for a directory, the texts or image paths to run it on")
    add("--show", action="append", default=[], metavar="COLUMN", help="a column for the review")
    _add_where_argument(add)
    _add_id_arguments(add)
    _add_label_arguments(sub, "the classes, in the order of any probabilities")
    _add_review_arguments(_add_output_arguments(sub), 100)


def _add_review_arguments(add: Any, count: int) -> None:
    add("--review", metavar="FILE", help="the rows to verify: an .html page, or a table to fill in")
    add("--review-rows", type=_parse_count, default=count, metavar="N", help=f"default: {count}")


def _add_inspect_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("checkpoint")
    sub.add_argument("other", nargs="?", help="a second checkpoint with the same layers")
    sub.add_argument("--layer", metavar="PATH", help="only this layer")
    sub.add_argument(
        "--rank",
        type=int,
        metavar="K",
        help="how many leading directions to compare (default: half of them, at most 10)",
    )
    _add_output_arguments(sub)("--figure", metavar="FILE", help="an image, as .png, .svg or .pdf")


def _add_where_argument(add: Any) -> None:
    add(
        "--where",
        action="append",
        default=[],
        type=_parse_condition,
        metavar="COLUMN=VALUE",
        help="use only these rows, such as split=train; may be repeated",
    )


def _parse_condition(text: str) -> str:
    if "=" not in text[1:]:
        raise argparse.ArgumentTypeError(f"must be COLUMN=VALUE, not {text!r}")
    return text


def _add_id_arguments(add: Any) -> None:
    add("--id", metavar="COLUMN", help="the name of the id column, if it is not 'id'")
    add("--ids", metavar="FILE", help="the id of each row of the features, if they have none")


def _add_label_arguments(sub: argparse.ArgumentParser, classes: str) -> Any:
    add = sub.add_argument_group("labels").add_argument
    add("--classes", metavar="FILE", help=f"{classes}: .txt with one a line, or .json")
    add("--separator", default="", metavar="TEXT", help="splits a cell into candidates, as '|'")
    add(
        "--verified",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="filled-in review files; what they show of the labels corrects the other rows too",
    )
    return add


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _add_output_arguments(sub: argparse.ArgumentParser) -> Any:
    add = sub.add_argument_group("outputs").add_argument
    add("--overwrite", action="store_true", help="replace existing outputs, but never an input")
    return add


def _add_result_arguments(sub: argparse.ArgumentParser, output: str, *, required: bool) -> Any:
    add = _add_output_arguments(sub)
    add("-o", "--output", required=required, metavar="PATH", help=output)
    add("--issues", metavar="FILE", help="the suspect rows, worst first: .csv, .jsonl or .parquet")
    add(
        "--top",
        type=_parse_count,
        metavar="N",
        help="list the N worst rows, however many are suspect",
    )
    add("--report", metavar="FILE", help="a self-contained .html page (needs the 'plot' extra)")
    add(
        "--show",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column to show beside each suspect row; may be repeated",
    )
    return add
