"""Writing that leaves all of a command's outputs whole or none, and replaces nothing unasked."""

import contextlib
import contextvars
import itertools
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from svdjax.files import huggingface_directories, orbax_directories
from svdjax.files.sources import PathLike


class _Pending(NamedTuple):
    """Outputs that wait to be moved, and what removes their temporary directories."""

    moves: list[tuple[Path, Path, Callable[[], Path]]]
    scratch: contextlib.ExitStack


_pending = contextvars.ContextVar[_Pending | None]("pending", default=None)


def validate_output(path: PathLike, suffixes: Sequence[str], *, overwrite: bool) -> Path:
    """The path, if it may be written. It needs one of `suffixes`, or with none is a directory."""
    path = Path(path).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"The output {path} must end in {' or '.join(suffixes)}.")
    is_checkpoint = orbax_directories.is_checkpoint(path) or huggingface_directories.is_model(path)
    if path.is_dir() and (suffixes or not is_checkpoint):
        raise FileExistsError(f"{path} is an existing directory; name an output inside it.")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass --overwrite.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The directory {path.parent} for {path.name} does not exist.")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"The directory {path.parent} for {path.name} is not writable.")
    return path


def check_disjoint(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Raises if an output is, holds or lies in an input or another output."""
    for first, second in itertools.combinations(outputs, 2):
        if _overlaps(first, second):
            raise ValueError(f"The outputs {first} and {second} would overwrite each other.")
    for given, output in itertools.product(inputs, outputs):
        if _overlaps(given, output):
            raise ValueError(f"The output {output} would change the input {given}.")


def _overlaps(first: Path, second: Path) -> bool:
    a, b = first.expanduser().resolve(), second.expanduser().resolve()
    same = a.exists() and b.exists() and a.samefile(b)
    return same or a.is_relative_to(b) or b.is_relative_to(a)


@contextlib.contextmanager
def write_atomically(
    path: PathLike, suffixes: Sequence[str], *, overwrite: bool
) -> Generator[Path]:
    """Gives a temporary path to write, and moves it to `path` unless the block raises."""

    def validate() -> Path:
        return validate_output(path, suffixes, overwrite=overwrite).absolute()

    target = validate()
    with together() as pending:
        try:
            scratch = tempfile.TemporaryDirectory(dir=target.parent, prefix=".svdjax-")
            temporary = Path(pending.scratch.enter_context(scratch), f"new{target.suffix.lower()}")
            yield temporary
        except OSError as error:
            cause = error.strerror or str(error)[:200]
            raise type(error)(f"Cannot write {path} ({cause}). Nothing was replaced.") from error
        pending.moves.append((temporary, target, validate))


@contextlib.contextmanager
def together() -> Generator[_Pending]:
    """Defers every atomic write in the block, so that all of them happen or none."""
    if pending := _pending.get():
        yield pending
        return
    with _SignalGuard() as signals, contextlib.ExitStack() as scratch:
        scratch.callback(_pending.reset, _pending.set(pending := _Pending([], scratch)))
        try:
            yield pending
        finally:
            signals.is_deferred = True
        for _, _, validate in pending.moves:
            validate()
        for temporary, target, _ in pending.moves:
            _move(temporary, target)


def _move(temporary: Path, target: Path) -> None:
    old = temporary.with_name("old")
    for path in (temporary, *temporary.rglob("*")):
        if (previous := target / path.relative_to(temporary)).exists():
            with contextlib.suppress(OSError, AttributeError):  # A user may not be in its group.
                os.chown(path, -1, previous.stat().st_gid)
            shutil.copymode(previous, path)
    try:
        if temporary.is_dir() and os.path.lexists(target):  # A rename cannot replace a directory.
            target.rename(old)
        temporary.replace(target)
    finally:
        if os.path.lexists(old) and not os.path.lexists(target):
            old.rename(target)


class _SignalGuard:
    """Lets the block clean up before a signal ends the process, or if `is_deferred` finish."""

    def __init__(self) -> None:
        self.is_deferred, self._received = False, 0
        own = threading.current_thread() is threading.main_thread()
        names = ("SIGTERM", "SIGHUP", "SIGINT") if own else ()
        handlers = {n: signal.getsignal(n) for n in signal.Signals if n.name in names}
        usual = signal.SIG_DFL, signal.default_int_handler
        self._handlers = {n: handler for n, handler in handlers.items() if handler in usual}

    def __enter__(self) -> "_SignalGuard":
        for number in self._handlers:
            signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, _: object) -> None:
        self._received = number
        if not self.is_deferred:
            self.is_deferred = True
            raise SystemExit(128 + number)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._received:
            signal.raise_signal(self._received)
