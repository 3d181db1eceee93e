"""`svdjax repair`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from svdjax import files
from svdjax.cli import findings, repair_data, runtime
from svdjax.cli.repair_data import RepairOutput
from svdjax.files import huggingface_directories
from svdjax.inputs.strings import format_values
from svdjax.repairs.repair_head import repair
from svdjax.trees.layers import find_head

NEEDS_VALIDATION = (
    "repair needs --validation-{} and --validation-labels, for a few hundred or more rows that the "
    "network never trained on; their labels may be as noisy as the rest. Training rows cannot show "
    "whether a change helps. With no such rows, pass --no-validation for a repair that is not "
    "tested. If the network never saw these labels, use svdjax fit."
)


def run(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    """Repairs a checkpoint, and writes it and the findings."""
    kind = "inputs" if arguments.inputs else "features"
    given = getattr(arguments, f"validation_{kind}"), arguments.validation_labels
    if not (all(given) or arguments.no_validation):
        raise ValueError(NEEDS_VALIDATION.format(kind))
    if arguments.no_validation and (
        any(given) or arguments.clean_validation or arguments.validation_verified
    ):
        raise ValueError("--no-validation rules out the other options for validation rows.")
    runtime.use_compilation_cache()
    checkpoint = files.read_checkpoint(arguments.checkpoint)
    outputs = findings.check_outputs(arguments, checkpoint.suffixes)
    huggingface_directories.check_replaceable(Path(arguments.output).expanduser(), checkpoint.path)
    if arguments.inputs:
        from svdjax.cli.repair_huggingface import from_inputs

        output = from_inputs(arguments, checkpoint)
    else:
        output = _from_features(arguments, checkpoint)
    with files.together():
        files.write_checkpoint(
            arguments.output, output.params, like=checkpoint, overwrite=arguments.overwrite
        )
        findings.write_findings(
            arguments, output.report, output.rows, output.classes, kernels=output.kernels
        )
    data = output.report.to_dict() | {"class_names": output.classes}
    return findings.with_outputs(output.report, data, outputs)


def _from_features(arguments: Namespace, checkpoint: files.Checkpoint) -> RepairOutput:
    train, *validation_rows = repair_data.read(
        arguments, arguments.features, arguments.validation_features
    )
    named = repair_data.read_class_names(arguments, checkpoint)
    width, count = train.features.shape[1], len(named or train.labels.observed_names)
    layer = find_head(checkpoint.params, arguments.head, inputs=width, outputs=count)
    classes = repair_data.resolve_classes(layer.outputs, named, [train, *validation_rows])
    if classes is None:
        names = next(e.labels for e in (train, *validation_rows) if not e.labels.are_indices)
        raise ValueError(
            f"{names.source} holds names ({format_values(names.names, 3)}), and the checkpoint "
            "does not say which output is which. Pass --classes, a file that lists them in order."
        )
    labels = train.labels.encoded(classes)
    validation = [
        (runtime.load_if_small(e.layers)[0], e.labels.encoded(classes)) for e in validation_rows
    ]
    with runtime.create_progress_bar("Repairing", "rounds") as advance:
        params, report = repair(
            checkpoint.params,
            runtime.load_if_small(train.layers),
            labels,
            validation=validation[0] if validation_rows else False,
            verified=files.read_verified(arguments.verified, train, classes),
            validation_verified=repair_data.read_validation_answers(
                arguments, validation_rows, classes
            ),
            head=layer.path,
            logits=files.read_features(arguments.logits)[0] if arguments.logits else None,
            clean_validation=arguments.clean_validation,
            class_names=classes,
            trust_classes=arguments.trust_classes,
            progress=advance,
        )
    kernels = layer.kernel(checkpoint.params), layer.kernel(params)
    return RepairOutput(params, report, train, classes, kernels)
