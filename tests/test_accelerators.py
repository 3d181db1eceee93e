"""What would cross to an accelerator and be compiled for one, as far as a CPU can show it."""

import functools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp

import svdjax
from svdjax import graph, training
from svdjax.arrays import rows
from svdjax.core import normal_equations, ridge
from svdjax.fit import training_set
from svdjax.graph.operators import to_device
from svdjax.training.networks import LinenNetwork
from svdjax.training.sharding import DataSharding
from svdjax.training.step import Data, TrainState, train_step

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((40_000, 4), np.float32), RNG.integers(3, size=40_000)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def lower_to_mlir(function, platform, *arguments):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()


def test_cutting_a_block_from_device_rows_sends_no_array(accelerator, monkeypatch):
    sent, split_blocks = [], rows._slice_block

    def counted(block, *rest):
        sent.append(sum(part.nbytes for part in block if isinstance(part, np.ndarray)))
        return split_blocks(block, *rest)

    monkeypatch.setattr(rows, "_slice_block", counted)
    np.testing.assert_allclose(svdjax.moments(jnp.asarray(X), Y).mean, X.mean(axis=0), atol=1e-5)
    assert sent == [0, 0, 0]


def test_checking_a_device_array_fetches_two_numbers(accelerator, monkeypatch):
    fetched, convert = [], np.asarray

    def counted(array, *rest, **options):
        fetched.extend([array.size] if isinstance(array, jax.Array) else [])
        return convert(array, *rest, **options)

    head = svdjax.Head(np.eye(4, dtype=np.float32), np.zeros(4, np.float32))
    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", counted)
        predicted = head.predict(jnp.asarray(X))
    assert fetched == [2] and (np.asarray(predicted) == X.argmax(axis=1)).all()
    with pytest.raises(ValueError, match="first in row 7"):
        head.predict(jnp.asarray(X).at[7, 1].set(jnp.nan))


def test_a_block_is_sent_before_the_last_step_is_awaited(accelerator, monkeypatch):
    events = []
    monkeypatch.setattr(jax, "device_put", lambda block: events.append(f"send {block}") or block)
    monkeypatch.setattr(jax, "block_until_ready", lambda x: events.append(f"await {x}") or x)
    assert rows.fold(lambda state, block: f"step {block}", None, "ab") == "step b"
    assert events.index("send b") < events.index("await step a")


def test_only_small_host_arrays_are_fitted_without_the_accelerator(accelerator, monkeypatch):
    x, y = X[:100], Y[:100]

    def prepare(*arguments):
        return training_set.TrainingSet(rows.Rows(*arguments)).blocks

    assert isinstance(prepare(x, y).features, list)
    assert prepare(jnp.asarray(x), y).is_stacked
    monkeypatch.setattr(training_set, "MIN_DEVICE_WORK", 100 * 4 * 3)
    assert prepare(x, y).is_stacked
    assert prepare(svdjax.Batches([(x, y)])).features.on_device


def test_ridge_compiles_an_svd_only_if_it_needs_one(monkeypatch):
    system, penalty = normal_equations.as_system(X, Y, None), ridge.validate_penalty(1.0, "penalty")
    leaves, tree = jax.tree.flatten((system, penalty))
    for solve, decomposes in (ridge._solve_by_cholesky, False), (ridge._solve_ridge, True):
        text = lower_to_mlir(lambda *a, solve=solve: solve(*tree.unflatten(a)), "cuda", *leaves)
        assert ("gesvd" in text) == decomposes
    twice = np.hstack([X, X])
    expected = np.linalg.pinv(np.float64(twice)) @ np.eye(3)[Y]
    np.testing.assert_allclose(svdjax.ridge(twice, Y, penalty=0), expected, atol=1e-5)
    monkeypatch.setattr(ridge, "_solve_ridge", None)
    np.testing.assert_allclose(svdjax.ridge(X, Y, penalty=0), 2 * expected[:4], atol=1e-5)


@pytest.mark.parametrize("entries", [1, 64, 9982])
def test_a_graph_gets_little_padding(accelerator, entries):
    matrix = sp.random_array((2485, 2485), density=entries / 2485**2, format="csr", rng=0)
    placed, x = to_device(matrix), X[:2485]
    assert matrix.nnz < placed.nse <= 1.25 * matrix.nnz + 1
    np.testing.assert_allclose(placed @ x, matrix @ x, atol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_graph_and_training_code_lowers(platform):
    operator, eye = graph.propagation(np.ones((4, 4))), np.eye(4, dtype=np.float32)
    fit = functools.partial(graph.train_gcn, jax.random.key(0), operator)
    assert "stablehlo.while" in lower_to_mlir(fit, platform, eye, eye, eye)
    top = lower_to_mlir(
        lambda a: graph.low_rank(a, rank=2).values, platform, np.ones((60, 60), "f4")
    )
    assert all("HIGHEST" in line for line in top.splitlines() if "stablehlo.dot_general" in line)

    model = training.ResNet(3, 10, width=4, dtype=jnp.bfloat16)
    recipe = training.Recipe(augment=True)
    images, weights = np.zeros((4, 8, 8, 3), np.uint8), np.ones((4, 3), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), images)
    moments = jax.eval_shape(recipe.optimizer(2).init, variables["params"])
    state = TrainState(
        variables, moments, weights, np.int32(0), np.zeros(recipe.epochs, np.float32)
    )
    data = Data(images, weights > 0, weights, np.arange(4).reshape(2, 2), np.int32(0))
    leaves, tree = jax.tree.flatten((state, data))

    def step(*leaves):
        return jax.tree.leaves(
            train_step(LinenNetwork(model), recipe, DataSharding.create(4), *tree.unflatten(leaves))
        )

    lines = lower_to_mlir(step, platform, *leaves).splitlines()
    convolutions = [line for line in lines if "stablehlo.convolution" in line]
    assert convolutions and all("bf16" in line for line in convolutions)
