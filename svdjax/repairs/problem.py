"""The validated inputs of a repair, with a linear probe on each layer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from svdjax import fit
from svdjax.arrays.rows import Rows
from svdjax.arrays.types import ArrayLike, Progress
from svdjax.repairs import class_constraints, preconditions
from svdjax.repairs.accuracy import ValidationSet, build_validation_set
from svdjax.repairs.activations import Activations
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.repairs.samples import Sample, draw_sample

MAX_SAMPLE_LOGITS = 2**21


class RepairOptions(NamedTuple):
    """The arguments that `repair` and `repair_model` share, as `repair` describes them."""

    clean_validation: bool
    class_names: Sequence[object] | None
    trust_classes: bool
    progress: Progress | None
    verified: ArrayLike | None = None
    validation_verified: ArrayLike | None = None


class LayerProbe(NamedTuple):
    """A fit of the training labels to one layer's activations."""

    name: str
    artifacts: fit.FitArtifacts


@dataclasses.dataclass(frozen=True, eq=False)
class RepairProblem:
    """All that the training rows show about a head. No validation row takes part.

    Attributes:
        head: The head as it was trained.
        data: Its inputs.
        sample: A sample of those.
        probes: One for each layer of activations, the head's inputs last.
        constraints: What a new head must preserve.
    """

    head: HeadAccessor
    data: fit.TrainingSet
    sample: Sample
    probes: Sequence[LayerProbe]
    constraints: class_constraints.ClassConstraints

    @property
    def has_bias(self) -> bool:
        """Whether the head has a bias."""
        return self.head.layer.bias_leaf is not None

    def replace_network(self, head: HeadAccessor, train: Activations) -> "RepairProblem":
        """Returns the problem for a network that was edited below its head."""
        rows = train.get_rows(-1, head.class_count)
        sample = draw_sample(rows, MAX_SAMPLE_LOGITS)
        return dataclasses.replace(self, head=head, data=build_training_set(rows), sample=sample)

    def constrain_head(self, weights: fit.HeadWeights) -> fit.HeadWeights:
        """Restores the rare classes, and folds the bias into the kernel if the layer has none."""
        arguments = self.constraints.is_rare, weights, self.head.weights, self.sample
        kernel, bias = class_constraints.restore_rare_classes(*arguments)
        return self._shift_head((kernel, 0 * bias), bias)

    def calibrate_head(
        self, weights: fit.HeadWeights, factor: float, has_prior: bool
    ) -> fit.HeadWeights:
        """Scales the logits, apart from any log prior in them, and restores the class weighting."""
        log_sizes = np.log(self.constraints.class_sizes)
        prior = has_prior * (1 - factor) * (log_sizes - log_sizes.mean())
        weights = self._shift_head((factor * weights[0], factor * weights[1]), prior)
        offset = class_constraints.compute_upweighting(self.constraints, weights, self.sample)
        return self._shift_head(weights, offset)

    def _shift_head(self, weights: fit.HeadWeights, offset: np.ndarray) -> fit.HeadWeights:
        if self.has_bias:
            return weights[0], weights[1] + offset
        return weights[0] + np.outer(self._constant_direction, offset), weights[1]

    @functools.cached_property
    def _constant_direction(self) -> np.ndarray:
        return fit.compute_constant_direction(self.data)


def build_problem(
    head: HeadAccessor,
    train: Activations,
    validation: Activations | None,
    options: RepairOptions,
    logits: ArrayLike | None,
    are_inputs_known: bool,
) -> tuple[RepairProblem, ValidationSet | None]:
    """Checks the preconditions, cheapest first, and fits a probe to each layer.

    `logits` [n, c] are the model's own output for the training rows, against which the features
    are checked. With `are_inputs_known` that has been done.
    """
    c = head.class_count
    names = range(c) if options.class_names is None else list(options.class_names)
    if len(names) != c:
        raise ValueError(f"There are {len(names)} class names, but the head is {head.layer}.")
    layers = [train.get_rows(index, c) for index in range(len(train.layers))]
    for rows in layers:
        fit.check_limits(rows)
    validation_sample = validation and validation.draw_validation_sample(layers[-1])
    verified = fit.validate_verified(options.verified)
    data = build_training_set(layers[-1], verified)
    sample = draw_sample(layers[-1], MAX_SAMPLE_LOGITS)
    head_logits = sample.compute_logits(head.weights)
    preconditions.check_class_coverage(data, names)
    if logits is not None:
        preconditions.check_model_logits(sample, head_logits, logits, data.row_count)
    is_independent = np.zeros(0, bool)
    if validation_sample:
        is_independent = preconditions.check_validation_leakage(data, validation_sample)

    # Only a linear head can replace a dense layer.
    fit_probe = functools.partial(fit.fit_training_set, linear=True, progress=options.progress)
    last = fit_probe(data)
    is_trained = not head.is_untrained()
    is_trained = is_trained or preconditions.is_trained_up_to_permutation(sample, head_logits, last)
    if is_trained and not options.trust_classes:
        preconditions.check_class_order(sample, head_logits, names, "training")
        preconditions.check_trained(sample, head_logits, last, are_inputs_known=are_inputs_known)
    if validation_sample:
        probe_logits = validation_sample.compute_logits((last.fit.kernel, last.fit.bias))
        preconditions.check_class_order(validation_sample, probe_logits, names, "validation")

    fits = [*(fit_probe(build_training_set(rows, verified)) for rows in layers[:-1]), last]
    layer_names = train.names or [f"layer {index}" for index in range(len(fits))]
    probes = list(map(LayerProbe, layer_names, fits))
    teacher = select_noisiest_probe(probes).artifacts
    predicted = preconditions.predict_with_matched_prior(sample, head_logits)
    is_trained = is_trained and sample.is_above_chance(predicted)
    constraints = class_constraints.infer_constraints(
        sample, head.weights, teacher.fit, is_trained=is_trained
    )
    problem = RepairProblem(head, data, sample, probes, constraints)
    if not validation_sample:
        return problem, None
    arguments = teacher.noise_model, constraints.class_sizes, options.clean_validation
    return problem, build_validation_set(validation_sample, is_independent, *arguments)


def build_training_set(rows: Rows, verified: np.ndarray | None = None) -> fit.TrainingSet:
    """Prepares rows for the estimator, with no outlier removal."""
    settings = fit.Settings(outlier_distance=np.inf)
    return fit.TrainingSet(rows, settings, side=fit.SideInformation(verified))


def select_noisiest_probe(probes: Sequence[LayerProbe]) -> LayerProbe:
    """Selects the probe that shows the label noise best; the last, if none shows any.

    A layer that has memorised flags few labels. A weak one flags many, with low confidence.
    """

    def score_probe(probe: LayerProbe) -> float:
        issues = probe.artifacts.fit.issues
        return float(np.sum((1 - issues.label_quality[issues.is_issue]) ** 4))

    return max(probes[::-1], key=score_probe)
