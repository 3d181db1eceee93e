"""Reading and writing features, labels, checkpoints and heads. Nothing is ever unpickled.

docs/command-line.md describes the formats. Writing is atomic, and replaces nothing unless asked.
"""

from svdjax.files.answers import Answers, read_answers, read_verified
from svdjax.files.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from svdjax.files.classes import read_class_descriptions, read_class_prior, read_classes
from svdjax.files.examples import Examples, read_examples, read_features
from svdjax.files.heads import SavedHead, read_head, write_head
from svdjax.files.outputs import together
from svdjax.files.results import issue_table, write_table
from svdjax.files.reviews import relabelled_table, review_table
from svdjax.inputs.labels import Labels

__all__ = [
    "Answers",
    "Checkpoint",
    "Examples",
    "Labels",
    "SavedHead",
    "issue_table",
    "read_answers",
    "read_checkpoint",
    "read_class_descriptions",
    "read_class_prior",
    "read_classes",
    "read_examples",
    "read_features",
    "read_head",
    "read_verified",
    "relabelled_table",
    "review_table",
    "together",
    "write_checkpoint",
    "write_head",
    "write_table",
]
