"""Matrices that a GCN multiplies by, as pytrees that support `operator @ array`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCSR

from svdjax.graph.edges import HostMatrix, Matrix, simple_graph, validate_adjacency
from svdjax.graph.eigensolver import LowRank

MAX_SUM = 256  # Like terms that a float32 running sum can take while staying good to 4e-6.


class SparseOperator(NamedTuple):
    """A constant sparse matrix beside its transpose, so that gradients are CSR products too."""

    matrix: BCSR
    transpose: BCSR

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def __matmul__(self, columns: jax.Array) -> jax.Array:
        return _multiply_sparse(self, columns)


class FactoredOperator(NamedTuple):
    """factor diag(values) factor^T + diag(diagonal), with shapes [n, r], [r] and [n]."""

    factor: jax.Array
    values: jax.Array
    diagonal: jax.Array

    @jax.jit
    def __matmul__(self, columns: jax.Array) -> jax.Array:
        block = columns.reshape(len(columns), -1)
        with jax.default_matmul_precision("highest"):
            product = self.factor @ (self.values[:, None] * (self.factor.T @ block))
        return (product + self.diagonal[:, None] * block).reshape(columns.shape)


class SplitRows(NamedTuple):
    """A sparse matrix with long rows cut into `pieces`, whose products `join` adds up."""

    pieces: BCSR
    join: "BCSR | SplitRows"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.join.shape[0], self.pieces.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.pieces.dtype

    def __matmul__(self, columns: jax.Array) -> jax.Array:
        return self.join @ (self.pieces @ columns)


Operator = SparseOperator | FactoredOperator


def propagation(graph: Matrix | LowRank) -> Operator:
    """The GCN's normalised operator P = D^-1/2 (A + I) D^-1/2, with D = 1 + the row sums of A.

    For the result of `low_rank`, A is A_r and P stays in factors: n (r + 1) numbers, and 2 n r
    multiplications a column. A row sum of A_r can be negative, and then counts as 0.

    Args:
        graph: An adjacency matrix, shape [n, n], or its truncation from `low_rank`.

    Returns:
        P, a pytree for which `P @ x` takes x of shape [n] or [n, c].

    Examples:
        >>> (propagation([[0, 1], [1, 0]]) @ jnp.array([4.0, 0.0])).round(3).tolist()
        [2.0, 2.0]
    """
    if isinstance(graph, LowRank):
        return _build_factored_propagation(graph)
    return weighted_propagation(simple_graph(graph))


def weighted_propagation(weights: Matrix) -> SparseOperator:
    """`propagation` with A = (W + W^T) / 2, for weights W [n, n] such as those of `edge_trust`.

    Examples:
        >>> print(weighted_propagation([[0, 3], [3, 0]]) @ jnp.array([4.0, 0.0]))
        [1. 3.]
    """
    given = validate_adjacency(weights)
    looped = (given + given.T) / 2 + sp.eye_array(given.shape[0])
    scale = sp.diags_array(looped.sum(axis=1) ** -0.5)
    matrix = to_device(scale @ looped @ scale)
    return SparseOperator(matrix, matrix)


def build_feature_operator(features: HostMatrix) -> SparseOperator | jax.Array:
    """X on the device, sparse if it is mostly zeros."""
    if (features != 0).sum() > 0.1 * features.shape[0] * features.shape[1]:
        return jnp.asarray(features.toarray() if sp.issparse(features) else features, float)
    return SparseOperator(to_device(features), to_device(features.T))


def to_device(matrix: HostMatrix) -> BCSR:
    """A BCSR matrix with its storage padded, so that like sizes share a compilation.

    A CPU never reads the padding. An accelerator does, so there it is at most a quarter.
    """
    matrix = sp.csr_array(matrix)
    if jax.default_backend() == "cpu":
        step = 1 << max(matrix.nnz, min(32 * matrix.shape[0], 1 << 17)).bit_length()
    else:
        step = 1 << max(matrix.nnz.bit_length() - 3, 0)
    padding = (0, step - matrix.nnz % step)
    parts = (
        np.pad(matrix.data.astype(jnp.result_type(float)), padding),
        np.pad(matrix.indices.astype(np.int32), padding),
        matrix.indptr.astype(np.int32),
    )
    return BCSR(jax.device_put(parts), shape=matrix.shape)


@functools.partial(jax.jit, static_argnames="longest")
def split_rows(matrix: BCSR, longest: int) -> BCSR | SplitRows:
    """The same matrix with no sum longer than `MAX_SUM`, given a bound on the length of its rows.

    Otherwise the rounding in a hub's row would keep the eigensolver from its tolerance.
    """
    if longest <= MAX_SUM:
        return matrix
    indptr = matrix.indptr
    cuts = jnp.minimum(jnp.arange(0, matrix.nse, MAX_SUM, dtype=indptr.dtype), indptr[-1])
    starts = jnp.sort(jnp.concatenate([indptr, cuts]))
    count = len(starts) - 1
    pieces = BCSR((matrix.data, matrix.indices, starts), shape=(count, matrix.shape[1]))
    owned = jnp.searchsorted(starts, indptr).astype(indptr.dtype)
    join = (jnp.ones(count, matrix.dtype), jnp.arange(count, dtype=indptr.dtype), owned)
    joining = BCSR(join, shape=(matrix.shape[0], count))
    return SplitRows(pieces, split_rows(joining, longest // MAX_SUM))


@jax.jit
def _build_factored_propagation(truncation: LowRank) -> FactoredOperator:
    values, vectors = truncation.values, truncation.vectors
    row_sums = jnp.matmul(vectors, values * vectors.sum(axis=0), precision="highest")
    degrees = 1 + jnp.maximum(row_sums, 0)
    return FactoredOperator(vectors / jnp.sqrt(degrees)[:, None], values, 1 / degrees)


@jax.custom_vjp
def _multiply_sparse(operator: SparseOperator, columns: jax.Array) -> jax.Array:
    return operator.matrix @ columns


_multiply_sparse.defvjp(
    lambda operator, columns: (operator.matrix @ columns, operator),
    lambda operator, cotangent: (None, operator.transpose @ cotangent),
)
