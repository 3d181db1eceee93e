"""`svdjax demo`."""

from argparse import Namespace
from typing import Any

from svdjax import demo
from svdjax.cli import runtime


def run(arguments: Namespace) -> tuple[str, dict[str, Any]]:
    """Runs the demo."""
    runtime.use_compilation_cache()
    result = demo.run()
    accuracy = {"accuracy_before": result.before, "accuracy_after": result.after}
    return str(result), result.report.to_dict() | accuracy
