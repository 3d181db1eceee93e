"""What every experiment shares: presets and flags, saved results, and reuse of finished work."""

import dataclasses
import functools
import hashlib
import json
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import jax
import numpy as np
import tyro
from matplotlib.figure import Figure

import experiments
import svdjax
from svdjax.files.outputs import write_atomically
from svdjax.losses import StatefulLoss
from svdjax.training.recipe import RecipeLoss

PACKAGES = ("svdjax", "jax", "flax", "optax", "numpy", "scipy", "scikit-learn", "cleanlab")


def _to_json(value: Any) -> str:
    def convert_value(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return dataclasses.asdict(item)
        return str(item) if isinstance(item, Path) else np.asarray(item).tolist()

    return json.dumps(value, default=convert_value, indent=1)


def _save(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path, [".json"], overwrite=True) as temporary:
        temporary.write_text(_to_json(value), encoding="utf-8")


def hash_settings(settings: Any) -> str:
    """A short name that changes whenever `settings` does."""
    return hashlib.sha256(_to_json(settings).encode()).hexdigest()[:12]


def compute_code_digest(*modules: ModuleType) -> str:
    """Changes with the source of these modules or packages, and with the libraries' versions."""
    total = hashlib.sha256(json.dumps(_get_versions()).encode())
    for module in modules:
        path = Path(module.__file__ or "")
        for file in sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]:
            total.update(file.read_bytes())
    return total.hexdigest()[:12]


def load_or_compute(
    directory: Path, inputs: Any, compute: Callable[[], Any], code: Sequence[ModuleType] = ()
) -> Any:
    """Returns `compute()` as plain JSON data, read back if the same code had the same inputs.

    Args:
        directory: Where results are kept.
        inputs: The settings, and a `digest` of the data.
        compute: Takes no arguments.
        code: The modules that it runs; by default all of svdjax and of the experiments.
    """
    key = [inputs, compute_code_digest(*(code or (svdjax, experiments)))]
    path = directory / "finished" / f"{hash_settings(key)}.json"
    if not path.exists():
        _save(path, {"key": key, "result": compute()})
    return json.loads(path.read_text(encoding="utf-8"))["result"]


@functools.cache
def _get_versions() -> dict[str, str]:
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    return {name: installed[name] for name in PACKAGES if name in installed}


def format_mean_and_std(scores: Any, digits: int = 1) -> str:
    """The mean over seeds, and their standard deviation if there are several."""
    spread = f" ± {np.std(scores, ddof=1):.{digits}f}" if len(scores) > 1 else ""
    return f"{np.mean(scores):.{digits}f}{spread}"


def describe_environment() -> dict[str, Any]:
    """The package versions and hardware that a result was measured with."""
    return {
        "python": platform.python_version(),
        **_get_versions(),
        "devices": [device.device_kind for device in jax.devices()],
        "cores": os.cpu_count(),
    }


def format_table(header: list[str], rows: list[list[Any]]) -> str:
    """Formats rows as a table that can be pasted into the docs."""
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def save_figure(figure: Figure, stem: Path) -> None:
    """Writes `stem` as a PNG and as a PDF."""
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix))


def _build_registry() -> tyro.constructors.ConstructorRegistry:
    """Lets a flag choose among the names in `Recipe.loss`, whose functions tyro cannot parse."""
    registry = tyro.constructors.ConstructorRegistry()
    names = get_args(get_args(RecipeLoss)[0])

    @registry.primitive_rule
    def match_loss(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if StatefulLoss not in get_args(info.type):
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar=f"{{{','.join(names)}}}",
            instance_from_str=lambda words: words[0],
            is_instance=lambda value: value in names,
            str_from_instance=lambda value: [value],
            choices=names,
        )

    return registry


def main[C](
    name: str,
    presets: Mapping[str, C],
    run: Callable[[C, Path], Any],
    render_results: Callable[[Any, Path], str],
    arguments: list[str] | None = None,
) -> None:
    """Runs `python -m experiments.NAME [PRESET] [--out DIR] [--any-config-field VALUE]`.

    Args:
        name: The experiment, which names its files in DIR.
        presets: Frozen configs by name; the first is the default.
        run: Computes JSON-ready results from a config, keeping finished parts in DIR
            (`load_or_compute`).
        render_results: Draws figures into DIR from the saved results and returns Markdown to print.
        arguments: The command line, if not this process's.
    """
    words = list(sys.argv[1:] if arguments is None else arguments)
    preset = words.pop(0) if words and not words[0].startswith("-") else next(iter(presets))
    if preset not in presets:
        sys.exit(f"unknown preset {preset!r}; choose from {', '.join(presets)}")
    flat: Any = tyro.conf.OmitArgPrefixes
    command: Any = dataclasses.make_dataclass(
        "Command", [("config", flat[type(presets[preset])]), ("out", Path)], frozen=True
    )
    parsed = tyro.cli(
        command,
        args=words,
        default=command(presets[preset], Path("runs") / preset),
        prog=f"python -m experiments.{name} [{'|'.join(presets)}]",
        description=sys.modules[run.__module__].__doc__,
        registry=_build_registry(),
    )
    parsed.out.mkdir(parents=True, exist_ok=True)
    try:
        results = run(parsed.config, parsed.out)
    except FileNotFoundError as error:
        sys.exit(str(error))
    path = parsed.out / f"{name}.json"
    _save(
        path, {"config": parsed.config, "environment": describe_environment(), "results": results}
    )
    text = render_results(json.loads(path.read_text(encoding="utf-8"))["results"], parsed.out)
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    print(text)
