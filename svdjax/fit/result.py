"""`HeadFit`: what `fit_head` returns."""

import dataclasses
import operator
import sys
from typing import Any, Self

import numpy as np

from svdjax.arrays import checks, lazy
from svdjax.fit.annotators import Annotators
from svdjax.fit.head import Head
from svdjax.fit.label_issues import LabelIssues, NoiseEstimate
from svdjax.fit.review.sampling import draw_systematic_sample, weigh_by_rank

NO_SIGNAL = (
    "The labels carry no signal that could be detected: the features do not predict held-out "
    "labels better than chance, so no row is flagged. Check that the rows line up, or add more."
)


def _forward_to_issues(name: str) -> Any:
    return property(lambda fit: getattr(fit.issues, name), doc="[n]; see `LabelIssues`.")


def _forward_with_names(path: str, doc: str = "[n]; see `LabelIssues`.") -> Any:
    return property(lambda fit: fit.named(operator.attrgetter(path)(fit)), doc=doc)


@lazy.register_pytree
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class HeadFit(Head):
    """A fitted `Head` and what was learnt about the labels.

    Attributes:
        issues: The label quality and flags of each row. Its fields are attributes of the fit too,
            where the classes are names if the labels were.
        noise: The noise that the labels show, which is a lower bound until rows are verified.
        penalty: The linear head's penalty on scaled features, against a summed loss.
        has_signal: Whether the features predict held-out labels better than chance. If not, no row
            is flagged, and neither the head nor the noise estimate means much.
        experts: The names of the non-linear learners in `lift`.
        first_label: [n], the index of each row's label, or of its first candidate.
        consensus_index: [n], the index of each row's `consensus`.
        consensus: [n], each row's likeliest class, given its features and all its labels or votes.
        confidence: [n], the estimated probability that this is its true class. It is only a ranking
            for errors that all labels or annotators share, as among language models.
        is_outlier: [n], whether a row seems to belong to no class. The head is fitted without it.
        duplicate_of: [n], the first row that this one duplicates, exactly or nearly, or -1.
        is_verified: [n].
        is_blank: [n], whether it is an empty text or an unreadable image. Such a row takes no
            part in the fit, keeps its label, and counts as an outlier.
        annotators: With `Votes`, each one's accuracy.
    """

    issues: LabelIssues
    noise: NoiseEstimate
    penalty: float
    has_signal: bool
    experts: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    first_label: np.ndarray
    consensus_index: np.ndarray
    confidence: np.ndarray
    is_outlier: np.ndarray
    duplicate_of: np.ndarray
    is_verified: np.ndarray
    is_blank: np.ndarray
    annotators: Annotators | None = dataclasses.field(metadata={"static": True})

    label_quality = _forward_to_issues("label_quality")
    is_issue = _forward_to_issues("is_issue")
    is_suspect = _forward_to_issues("is_suspect")
    suggested_label = _forward_with_names("issues.suggested_label")
    alternative_label = _forward_with_names("issues.alternative_label")
    consensus = _forward_with_names("consensus_index", "[n].")

    @property
    def head(self) -> Head:
        """Only what predicts: a pytree of floats, with nothing about the training rows."""
        return Head(self.kernel, self.bias, self.lift, self.names, self.encoding)

    def to_review(self, k: int, *, seed: int = 0) -> np.ndarray:
        """Selects the indices of k rows to verify next (active learning); fewer if few are left.

        They are a random sample, stratified by label and by predicted class, in which the most
        suspect rows are 11 times as likely as the least. Rounds of about 50 work best.
        """
        k, quality = checks.validate_integer(k, "k", 0, sys.maxsize), self.label_quality
        rng = np.random.default_rng([seed, int(self.is_verified.sum())])
        is_open = ~(self.is_verified | self.is_blank)
        weights = weigh_by_rank(quality, is_open)
        is_atypical = self.is_outlier | (self.duplicate_of >= 0)
        keys = (
            self.first_label,
            np.where(self.is_suspect, self.issues.alternative_label, -1),
            quality,
        )
        rows = draw_systematic_sample(weights * ~is_atypical, keys, k, rng)
        return np.append(rows, np.flatnonzero(is_open & is_atypical)[: k - len(rows)])

    def with_rejections(self, has_no_class: np.ndarray) -> Self:
        """With these rows [n] marked as verified outliers, whose every label is wrong."""
        issues = self.issues._replace(
            label_quality=np.where(has_no_class, np.float32(0), self.label_quality),
            is_issue=self.is_issue | has_no_class,
            is_suspect=self.is_suspect | has_no_class,
        )
        is_outlier, is_verified = self.is_outlier | has_no_class, self.is_verified | has_no_class
        return dataclasses.replace(
            self, issues=issues, is_outlier=is_outlier, is_verified=is_verified
        )

    def with_blanks(self, blank: np.ndarray) -> Self:
        """Without flags on the `blank` rows [n], whose features mean nothing."""
        issues, unjudged = self.issues, blank & ~self.is_verified
        retained = unjudged & (issues.label_quality > 0)
        issues = issues._replace(
            label_quality=np.where(retained, np.float32(1 - self.noise.rate), issues.label_quality),
            is_issue=issues.is_issue & ~unjudged,
            is_suspect=issues.is_suspect & ~unjudged,
            suggested_label=np.where(retained, self.first_label, issues.suggested_label),
        )
        return dataclasses.replace(
            self,
            issues=issues,
            consensus_index=np.where(retained, self.first_label, self.consensus_index),
            confidence=np.where(unjudged, issues.label_quality, self.confidence),
            is_outlier=self.is_outlier | blank,
            duplicate_of=np.where(blank, -1, self.duplicate_of),
            is_blank=blank,
        )

    def to_dict(self) -> dict[str, Any]:
        """The summary as plain data, without the arrays."""
        alpha = self.annotators.alpha if self.annotators else np.nan
        return {
            "rows": len(self.is_issue),
            "classes": len(self.bias),
            "has_signal": self.has_signal,
            **self.issues.to_dict(self.noise),
            "set_size": self.noise.set_size,
            "penalty": self.penalty,
            "lifted": self.lift is not None,
            "experts": list(self.experts),
            "outliers": int(self.is_outlier.sum()),
            "blank_rows": np.flatnonzero(self.is_blank).tolist(),
            "duplicates": int(np.sum(self.duplicate_of >= 0)),
            "krippendorff_alpha": None if np.isnan(alpha) else alpha,
            "annotators": self.annotators and self.annotators.to_list(),
        }

    def __repr__(self) -> str:
        kind = "A head that clips extreme cells" if self.lift else "A linear head"
        kind = f"A head with {' and '.join(self.experts)} experts" if self.experts else kind
        kind = kind if len(self.kernel) else "A consensus"
        first = f"{kind} for {len(self.bias)} classes, fitted to {len(self.is_issue):,} rows."
        if not self.has_signal:
            return f"{first}\n{NO_SIGNAL}"
        sets = f" A row has {self.noise.set_size:.1f} labels." if self.noise.set_size > 1.05 else ""
        lines = [first + sets, self.issues.summarize(self.noise)]
        if blank := self.is_blank.sum():
            lines.append(f"Left out as empty or unreadable: {blank:,} of the rows.")
        if outlier_count := self.is_outlier.sum() - blank:
            lines.append(
                f"{outlier_count:,} rows seem to belong to no class, and were left out of the head."
            )
        if duplicate_count := np.sum(self.duplicate_of >= 0):
            lines.append(f"{duplicate_count:,} rows duplicate an earlier one.")
        return "\n".join([*lines, *[str(self.annotators)] * bool(self.annotators)])
