"""`repair_model`: `repair` for a model that it runs itself, and can edit below the head."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from svdjax import adapters, fit
from svdjax.adapters import capture
from svdjax.adapters.base import FunctionalModel
from svdjax.adapters.sources import InputBatches
from svdjax.arrays.checks import check_class_count
from svdjax.arrays.types import ArrayLike, Progress, PyTree
from svdjax.repairs import backbone_edits, head_discovery
from svdjax.repairs.activations import NEEDS_VALIDATION, Activations, split_activations
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.repairs.pipeline import BackboneEdit, run_repair
from svdjax.repairs.problem import LayerProbe, RepairOptions, build_training_set
from svdjax.repairs.report import RepairReport
from svdjax.repairs.samples import Sample

MAX_BATCH_SIZE = 128
"""For each device. Smaller batches are left as they are."""
DISCOVERY_ROWS = 32
"""The rows that are run to find the head."""


def repair_model(
    module: object,
    variables: PyTree = None,
    batches: object = None,
    *,
    validation: object = None,
    verified: ArrayLike | None = None,
    validation_verified: ArrayLike | None = None,
    head: str | None = None,
    layers: Sequence[str] | None = None,
    filter_kernels: bool = True,
    arguments: dict[str, Any] | None = None,
    clean_validation: bool = False,
    class_names: Sequence[object] | None = None,
    trust_classes: bool = False,
    memory: float = capture.MAX_MEMORY_BYTES,
    progress: Progress | bool | None = True,
) -> tuple[Any, RepairReport]:
    """Repairs a classifier from its inputs, capturing the activations itself.

    Call it as `repair_model(model, batches, ...)` for an NNX module, a `torch.nn.Module` or a
    `TrainState`, and as `repair_model(module, variables, batches, ...)` for a Linen module. The
    model runs with dropout off and batch norm frozen. Its head is the dense layer whose logits it
    returns, alone or in a tuple, dictionary or dataclass, through at most a positive factor and a
    softmax or sigmoid. The report's figures come from the model's own output after the edit.

    Args:
        module: The model. It is never modified.
        variables: A Linen module's variables, or its `TrainState`.
        batches: The training rows: `(inputs, labels)`, or a list, unshuffled loader or `Batches`
            of those. A batch may also be a dictionary with "labels" among the inputs. Inputs that
            are a tuple or dictionary become the model's arguments.
        validation: The same for rows that the network never trained on, or False; see `repair`.
        verified: See `repair`.
        validation_verified: See `repair`.
        head: The head's path, if the model returns the logits of several.
        layers: Paths of dense or convolution layers whose inputs may supply better labels. By
            default those a third and two thirds of the way through.
        filter_kernels: Whether to try editing the earlier kernels too, at twice the time or more.
            A transformer's are damped. Any other network's lose the input directions that rows
            with trusted labels hardly use (SAP, arXiv 2403.08618), if there are validation rows.
        arguments: Further keyword arguments for the model.
        clean_validation: See `repair`.
        class_names: See `repair`.
        trust_classes: See `repair`.
        memory: The bytes of activations past which they are kept in temporary files.
        progress: Whether to show a bar on a terminal or in a notebook; or a function to call with
            no arguments after each batch and each EM iteration.

    Returns:
        A copy of the model, state or variables with the same shapes and dtypes, or the very one
        that was given if it is kept; and the report.

    Examples:
        >>> from flax import nnx
        >>> rng, truth = np.random.default_rng(0), np.arange(900) % 3
        >>> x = np.float32(0.3 * rng.normal(size=(3, 200))[truth] + rng.normal(size=(900, 200)))
        >>> y = np.where(rng.random(900) < 0.5, rng.integers(3, size=900), truth)
        >>> model = nnx.Linear(200, 3, rngs=nnx.Rngs(0))
        >>> model.kernel[...] = np.linalg.lstsq(x[:400], np.eye(3, dtype="f")[y[:400]])[0]
        >>> model, report = repair_model(model, (x[:400], y[:400]), validation=(x[400:], y[400:]))
        >>> report.changed, float((model(x).argmax(axis=1) == truth).mean()) > 0.9
        (True, True)
    """
    if batches is None:
        variables, batches = None, variables
    if validation is None:
        raise ValueError(NEEDS_VALIDATION.format("inputs"))
    model = adapters.wrap_model(module, variables, arguments)
    disable = None if progress in (True, None) else True  # None draws it only on a terminal.
    with tqdm(desc="Repairing", unit=" steps", delay=2, disable=disable, leave=False) as bar:
        callback = progress if callable(progress) else bar.update
        options = RepairOptions(
            clean_validation, class_names, trust_classes, callback, verified, validation_verified
        )
        model_options = ModelOptions(head, layers, filter_kernels, memory)
        params, report = repair_wrapped_model(model, batches, validation, model_options, options)
    original = module if variables is None else variables
    return model.merge_params(params) if report.changed else original, report


class ModelOptions(NamedTuple):
    """The arguments that only `repair_model` has."""

    head: str | None = None
    layers: Sequence[str] | None = None
    filter_kernels: bool = True
    memory: float = capture.MAX_MEMORY_BYTES


def repair_wrapped_model(
    model: FunctionalModel,
    batches: object,
    validation: object,
    model_options: ModelOptions,
    options: RepairOptions,
) -> tuple[PyTree, RepairReport]:
    """Runs `repair_model` on a model from an adapter, and returns the tree of weights."""
    size = model.network.choose_batch_size(model.params, MAX_BATCH_SIZE)
    train = InputBatches(batches, size)
    validation_batches = None if validation is False else InputBatches(validation, size)
    first = train.first  # A compiled network would need another program for fewer rows.
    first = first if model.network.compiles else capture.take_rows(first, slice(DISCOVERY_ROWS))
    structure = head_discovery.find_structure(model, first[0], first[1], *model_options[:2])
    structure.head.check_editable()
    check_class_count(structure.head.class_count)
    scored = validation_batches or InputBatches(first, size)
    network = _Network(model, structure, model_options, options.progress, train, scored)
    validation_layers = None
    if validation_batches:
        validation_layers, predicted = network.extract_activations(model.params, scored)
        network = dataclasses.replace(network, baseline_classes=predicted)
    train_layers = network.extract_activations(model.params, train)[0]
    return run_repair(structure.head, train_layers, validation_layers, options, None, network)[:2]


@dataclasses.dataclass(frozen=True)
class _Network:
    """Implements `pipeline.Network`. `scored` is the validation rows, or else the first batch."""

    model: FunctionalModel
    structure: head_discovery.ModelStructure
    options: ModelOptions
    progress: Progress | None
    train: InputBatches
    scored: InputBatches
    baseline_classes: np.ndarray | None = None

    def extract_activations(
        self, params: PyTree, source: InputBatches
    ) -> tuple[Activations, np.ndarray]:
        """Returns the activations, and the classes [n] that the model itself predicts."""
        structure, advance = self.structure, lambda _: self.progress and self.progress()
        arguments = self.model.network, params, source, structure.hooks, advance
        arrays = capture.collect(*arguments, self.options.memory)
        layers = split_activations([arrays[i] for i in structure.probe_indices], source.labels)
        names = [structure.hooks[i].path for i in structure.probe_indices]
        return layers._replace(names=names), structure.decode_output(arrays[structure.output_index])

    def predict_classes(self, head: HeadAccessor) -> np.ndarray:
        if head is self.structure.head and self.baseline_classes is not None:
            return self.baseline_classes
        return self.extract_activations(head.params, self.scored)[1]

    def propose_edit(self, teacher: LayerProbe, validation: Sample | None) -> BackboneEdit | None:
        if not self.options.filter_kernels:
            return None
        if not self.structure.is_transformer:
            return (
                self._propose_sap(teacher.artifacts.fit.issues, validation) if validation else None
            )
        params = backbone_edits.scale_block_kernels(self.model.params, self.structure.backbone)
        layers = self.extract_activations(params, self.scored)[0] if validation else None
        return self._build_edit("blocks damped", params, layers)

    def _propose_sap(self, issues: fit.LabelIssues, validation: Sample) -> BackboneEdit | None:
        """Applies SAP at the strength at which a discriminant on the trusted rows agrees best."""
        model, size, strengths = self.model, self.train.size, backbone_edits.SAP_STRENGTHS
        if not (paths := backbone_edits.find_sap_layers(model.params, self.structure.backbone)):
            return None
        indices = backbone_edits.select_trusted_rows(issues)
        indices = np.sort(indices[: len(indices) // size * size or None])
        batches = list(self.train.gather_rows(indices))
        grams = backbone_edits.compute_input_grams(model, batches, paths)
        ends = np.cumsum([*map(capture.count_rows, batches)])
        labels = np.split(issues.suggested_label[indices], ends[:-1])
        trusted = InputBatches(list(zip(batches, labels, strict=True)), size)

        def evaluate_strength(strength: float) -> tuple[float, float, Activations]:
            params = backbone_edits.apply_sap(model.params, grams, strength)
            train, layers = (self.extract_activations(params, x)[0] for x in (trusted, self.scored))
            data = build_training_set(train.get_rows(-1, validation.class_count))
            kernel, bias = fit.fit_discriminant_head(data)
            predicted = (layers.layers[-1] @ kernel + bias).argmax(axis=1)[validation.indices]
            return validation.is_correct(predicted).mean(), strength, layers

        _, strength, layers = max(map(evaluate_strength, strengths), key=lambda trial: trial[0])
        params = backbone_edits.apply_sap(model.params, grams, strength)
        edit = self._build_edit(f"kernels filtered at {strength:g}", params, layers)
        return edit._replace(multiplicity=len(strengths))

    def _build_edit(
        self, name: str, params: PyTree, validation: Activations | None
    ) -> BackboneEdit:
        head = dataclasses.replace(self.structure.head, params=params)
        return BackboneEdit(name, head, self.extract_activations(params, self.train)[0], validation)
