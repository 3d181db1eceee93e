import jax
import pytest

IS_OPTIMIZED = jax.make_user_context(False)


@pytest.fixture
def xla_optimizations(xla_optimizations):
    """Also enters the key of `jit`'s cache, so that no unoptimised program is reused."""
    with IS_OPTIMIZED(True):
        yield
