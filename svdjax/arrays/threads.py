"""Sharing a CPU's cores: among blocks of rows, and between BLAS's threads and XLA's.

XLA hands factorisations to SciPy's BLAS, whose threads spin for a while after each call. After a
small factorisation, which gains nothing from them, that slows the pass over the rows by up to half.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import scipy.linalg  # noqa: F401  Loads the BLAS that the controller has to find.
import threadpoolctl

from svdjax.arrays import lazy
from svdjax.arrays.lazy import jax

SMALL_WORK = 1e9
_controller = functools.cache(threadpoolctl.ThreadpoolController)
_reserved_workers = contextvars.ContextVar("reserved_workers", default=0)


def limit_blas_to_one_thread() -> contextlib.AbstractContextManager[Any]:
    """Holds BLAS to one thread meanwhile."""
    return _controller().limit(limits=1, user_api="blas")


def limit_blas_if_small(work: float) -> contextlib.AbstractContextManager[Any]:
    """Limits BLAS to one thread on a CPU if the largest call, of `work` operations, is small."""
    if work > SMALL_WORK or not lazy.is_cpu_backend():
        return contextlib.nullcontext()
    return limit_blas_to_one_thread()


def run_with_blas_limit[Result](
    work: float, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Runs a jitted factorisation to its end under `limit_blas_if_small`."""
    with limit_blas_if_small(work):
        return jax.block_until_ready(function(*arguments))


def map_in_parallel[Result](
    function: Callable[[Any], Result], items: Iterable[Any]
) -> Iterator[Result]:
    """`map`, on as many threads as BLAS may use.

    NumPy uses one core outside its products, so a thread for each item beats threads within each.
    """
    workers = _count_workers()
    with limit_blas_to_one_thread() if workers > 1 else contextlib.nullcontext():
        yield from map_with_prefetch(function, items, workers)


@contextlib.contextmanager
def reserve_cores() -> Generator[None]:
    """Keeps the cores for calls of `map_in_parallel`, which BLAS's spinning threads would slow."""
    token = _reserved_workers.set(_count_workers())
    try:
        with limit_blas_to_one_thread():
            yield
    finally:
        _reserved_workers.reset(token)


def _count_workers() -> int:
    libraries = _controller().select(user_api="blas").lib_controllers
    return _reserved_workers.get() or max((item.num_threads for item in libraries), default=1)


def map_with_prefetch[Result](
    function: Callable[[Any], Result], items: Iterable[Any], workers: int
) -> Iterator[Result]:
    """`map` on so many threads, reading only a few items ahead."""
    if workers == 1:
        yield from map(function, items)
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
