"""Comparing names and cells that people and programs spell in different ways."""

import collections
import contextlib
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

NULL_TOKENS = frozenset({"", "nan", "NaN", "NAN", "<NA>", "NaT", "#N/A", "NULL", "null", "\\N"})
"""How programs write a missing value."""
AMBIGUOUS_NULL_TOKENS = frozenset({"NA", "N/A", "n/a", "?"})
"""Among names, each of these is as likely to be a missing value as a name."""
NUMERIC_NULL_TOKENS = NULL_TOKENS | AMBIGUOUS_NULL_TOKENS | {"na", "None", "none", "-", "."}
"""Missing values among numbers."""


def normalize_text(text: str) -> str:
    """Strips outer whitespace, and applies Unicode's NFC."""
    return unicodedata.normalize("NFC", text.strip())


def replace_surrogates(text: str) -> str:
    """With "?" for each lone surrogate, which UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()


def fold_spelling(name: str) -> str:
    """Removes letter case, spaces, invisible characters, a final period and a number's ".0"."""
    visible = filter(str.isprintable, unicodedata.normalize("NFKC", name).casefold())
    return re.sub(r"(?<=\d)\.0+$|(?<=\w)\.$| ", "", "".join(visible))


def canonicalize_cell(cell: str) -> str:
    """The part of a cell that survives a spreadsheet or a data frame."""
    if cell in NULL_TOKENS or cell in ("NA", "N/A", "n/a", "None"):
        return ""
    with contextlib.suppress(ValueError):
        return f"{float(cell):.15g}"
    return fold_spelling(cell.lstrip("'"))


def match_names(values: Iterable[str], names: Sequence[str]) -> np.ndarray:
    """Each value's index in `names`: of itself, or of its only canonical equal, or else -1.

    Examples:
        >>> match_names(["1.0", "TRUE", "owl"], ["true", "1"]).tolist()
        [1, 0, -1]
    """
    exact, canonical = {name: index for index, name in enumerate(names)}, dict[str, int]()
    for index, key in enumerate(map(canonicalize_cell, names)):
        canonical[key] = -1 if key in canonical else index
    indices = (exact[v] if v in exact else canonical.get(canonicalize_cell(v), -1) for v in values)
    return np.fromiter(indices, np.int32)


def find_spelling_variants(names: Iterable[str]) -> list[str]:
    """The first group of `names` that differ only in spelling; empty if there is none."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[fold_spelling(name)].append(name)
    return next((group for group in groups.values() if len(group) > 1), [])


def format_values(values: Iterable[object], max_count: int = 8) -> str:
    """The first `max_count` values in quotation marks, for an error message."""
    quoted = [repr(str(value)[:60]) for value in values]
    suffix = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix or "none"
