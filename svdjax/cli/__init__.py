"""The `svdjax` command. Each subcommand is a module whose `run` is imported only when needed."""

import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence

from svdjax.cli.arguments import build_parser
from svdjax.errors import MultilabelWarning, OptionError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    arguments = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
            text, data = importlib.import_module(f"svdjax.cli.{arguments.command}").run(arguments)
        print(json.dumps(data, indent=2) if arguments.json else text, flush=True)
    except BrokenPipeError:  # As in `svdjax inspect model.npz | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OptionError as error:
        _print_message("error", error.format_for_cli())
        return 1
    except (ValueError, OSError, MemoryError, ModuleNotFoundError, MultilabelWarning) as error:
        _print_message("error", str(error) or repr(error))
        return 1
    except KeyboardInterrupt:
        _print_message("error", "Interrupted.")
        return 130
    return 0


def _print_message(kind: str, message: object) -> None:
    print(f"svdjax: {kind}:", *str(message).split(), file=sys.stderr)
