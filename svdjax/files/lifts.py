"""The non-linear part of a saved head, as plain arrays by name."""

from typing import Any

import numpy as np

from svdjax.fit import Head, Lift, Scaling
from svdjax.fit.feature_maps import INDEX_FIELDS, TERMS, Radial


def to_arrays(lift: Lift) -> dict[str, np.ndarray]:
    """The arrays that format 2 adds."""
    kinds = {kind: name for name, kind in TERMS.items()}
    named = {**lift.scaling._asdict(), "bias": lift.bias, "columns": lift.columns}
    named["terms"] = [kinds[type(term)] for term in lift.terms]
    for number, term in enumerate(lift.terms):
        named |= {f"{number}_{field}": value for field, value in term._asdict().items()}
    return {
        f"lift_{name}": np.asarray(value, np.int32 if name.endswith(INDEX_FIELDS) else None)
        for name, value in named.items()
    }


def from_arrays(linear: Head, arrays: dict[str, Any], version: int, source: str) -> Head:
    """The whole head, from the file's kernel and bias and its other arrays."""
    try:
        head = (_read_format_1 if version == 1 else _read_format_2)(linear, arrays)
        assert head.lift
        scores = head.logits(head.lift.scaling.centre[None, :])
    except KeyError as error:
        raise ValueError(f"{source} lacks {error.args[0]}.") from None
    except (ValueError, IndexError, TypeError) as error:
        raise ValueError(
            f"The arrays of the lift in {source} do not fit together: {error}"
        ) from None
    if scores.shape != (1, len(head.bias)) or not np.isfinite(np.asarray(scores)).all():
        raise ValueError(f"The lift in {source} does not give a finite score for each class.")
    return head


def _read_format_2(linear: Head, arrays: dict[str, Any]) -> Head:
    arrays = arrays | {
        name: values.astype(np.float32)
        for name, values in arrays.items()
        if name.endswith(INDEX_FIELDS)
    }

    def build(kind: Any, prefix: str) -> Any:
        return kind(*(arrays[f"{prefix}_{field}"] for field in kind._fields))

    names = arrays["lift_terms"].tolist()
    if unknown := set(names) - set(TERMS):
        raise ValueError(f"this svdjax knows no term {min(unknown)!r}. Upgrade svdjax.")
    terms = tuple(build(TERMS[name], f"lift_{number}") for number, name in enumerate(names))
    lift = Lift(build(Scaling, "lift"), terms, arrays["lift_bias"], arrays["lift_columns"])
    return Head(linear.kernel, linear.bias, lift)


def _read_format_1(stored: Head, arrays: dict[str, Any]) -> Head:
    """Its kernel acts on the features of one radial term. No linear head was kept beside it, so
    that term's linear part stands in."""
    centre, unit, landmarks = (arrays[f"lift_{name}"] for name in ("centre", "unit", "landmarks"))
    ones = np.ones(len(centre), landmarks.dtype)
    term = Radial(ones, landmarks, 1.5 * arrays["lift_projection"], stored.kernel)
    scaling, columns = Scaling(centre, unit, np.inf * ones), np.arange(len(stored.bias), dtype="f")
    kernel = stored.kernel[: len(centre)] / unit[:, None]
    return Head(kernel, stored.bias - centre @ kernel, Lift(scaling, (term,), stored.bias, columns))
