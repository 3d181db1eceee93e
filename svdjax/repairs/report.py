"""What `repair` tried, what it chose and why."""

import dataclasses
import enum
import html
import textwrap
from typing import Any

from svdjax.fit import Head, LabelIssues, NoiseEstimate
from svdjax.fit.accuracy import Estimate

AS_TRAINED = "as trained"
ASSUMPTION = (
    "if wrong validation labels depend on the class alone. Real errors rarely do: for an "
    "interval, verify about 100 random validation rows."
)


class Outcome(enum.Enum):
    """Whether the model was changed, and whether validation rows showed a significant gain."""

    KEPT = enum.auto()
    VALIDATED = enum.auto()
    UNVALIDATED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Trial:
    """One family of candidates.

    Attributes:
        name: The family.
        setting: Its best member.
        agreement: The fraction of validation rows whose labels include that member's prediction.
        p_value: Of its gain in likelihood or in agreement, corrected for all candidates.
        scores: The agreement of every member, by setting.
    """

    name: str
    setting: str
    agreement: float
    p_value: float
    scores: dict[str, float]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RepairReport:
    """The decision and its evidence. Print it, or use `to_dict` for plain data.

    Agreement is with the validation labels as given, so noise puts it below true accuracy. Without
    validation rows, the agreements and accuracies are None and there are no trials.

    Attributes:
        head: The path of the head.
        outcome: The decision.
        chosen: The name of the trial that was applied, or "as trained".
        reason: Why, in a sentence or two.
        validation_rows: How many labelled rows the decision rests on.
        agreement_before: The agreement of the model as trained.
        agreement_after: The agreement of the model that was returned.
        trials: Every family that was tried, the paper's LIP among them.
        issues: The label quality and flags of each training row.
        noise: The noise that the training labels show, which is a lower bound. Its rate is NaN if
            it cannot be measured, because every layer may have memorised the labels.
        accuracy_before: The estimated true accuracy as trained; None if the rows cannot tell. Its
            90% interval is from 0 to 1 unless validation rows are clean or verified. The value then
            assumes class-conditional noise.
        accuracy_after: The same for the model that was returned.
        set_aside: How many validation rows were excluded as duplicates.
        deep_head: If asked for, a head on all the layers' activations side by side.
        deep_head_agreement: Its agreement.
    """

    head: str
    outcome: Outcome
    chosen: str
    reason: str
    issues: LabelIssues
    noise: NoiseEstimate
    validation_rows: int = 0
    agreement_before: float | None = None
    agreement_after: float | None = None
    trials: tuple[Trial, ...] = ()
    accuracy_before: Estimate | None = None
    accuracy_after: Estimate | None = None
    set_aside: int = 0
    deep_head: Head | None = None
    deep_head_agreement: float | None = None

    @property
    def changed(self) -> bool:
        """Whether the returned parameters differ from those given."""
        return self.outcome is not Outcome.KEPT

    @property
    def proved(self) -> bool:
        """Whether the model was changed for a gain that is significant at 5%."""
        return self.outcome is Outcome.VALIDATED

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data, with counts in place of the arrays."""
        return {
            "head": self.head,
            "changed": self.changed,
            "proved": self.proved,
            "chosen": self.chosen,
            "reason": self.reason,
            "validation_rows": self.validation_rows,
            "agreement_before": self.agreement_before,
            "agreement_after": self.agreement_after,
            "accuracy_before": self.accuracy_before and self.accuracy_before._asdict(),
            "accuracy_after": self.accuracy_after and self.accuracy_after._asdict(),
            "set_aside": self.set_aside,
            "trials": [dataclasses.asdict(trial) for trial in self.trials],
            **self.issues.to_dict(self.noise),
            "deep_head_agreement": self.deep_head_agreement,
        }

    def format_table(self) -> list[list[str]]:
        """A header, then a row of text for the model as trained and for each trial."""
        if self.agreement_before is None:
            return []
        rows = [["candidate", "tried", "best", "agreement", "gain", "p"]]
        rows.append([AS_TRAINED, "", "", f"{self.agreement_before:.1%}", "", ""])
        for trial in self.trials:
            gain = 100 * (trial.agreement - self.agreement_before)
            numbers = f"{trial.agreement:.1%}", f"{gain:+.1f}", f"{trial.p_value:.2g}"
            rows.append([trial.name, str(len(trial.scores)), trial.setting, *numbers])
        return rows

    def list_notes(self) -> list[str]:
        """Returns any sentences on the true accuracy, duplicates and the deep head."""
        notes = []
        if self.accuracy_before:
            after = f" before and {self.accuracy_after} after" if self.changed else ""
            notes.append(
                f"True accuracy is about {self.accuracy_before}{after}, "
                + ("with 90% intervals." if self.accuracy_before.is_bounded else ASSUMPTION)
            )
        if self.set_aside:
            notes.append(f"{self.set_aside:,} validation rows duplicate others, and were excluded.")
        if self.deep_head_agreement is not None:
            notes.append(f"The head over all depths agrees on {self.deep_head_agreement:.1%}.")
        return notes

    def __repr__(self) -> str:
        rows = self.format_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            ("* " if row[0] == self.chosen else "  ")
            + "  ".join(
                f"{v:{a}{w}}" for v, a, w in zip(row, "<><>>>", widths, strict=True)
            ).rstrip()
            for row in rows
        ]
        path = f" {self.head!r}" if self.head else ""
        basis = f"evaluated on {self.validation_rows:,}" if rows else "with no"
        notes = [self.reason, *self.list_notes()]
        notes += self.issues.summarize(self.noise, "training rows").splitlines()
        title = f"Head{path}, {basis} validation rows:"
        return "\n".join([title, *lines, *(textwrap.fill(note, 96) for note in notes)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
