"""The two-layer graph convolutional network of Kipf and Welling, and its training."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from svdjax.graph.operators import Operator, SparseOperator

EPOCHS = 200
PATIENCE = 50


class GCN(nn.Module):
    """logits = P dropout(relu(P X W1 + b1)) W2 + b2, for P [n, n] and X [n, d].

    Examples:
        >>> from svdjax.graph import propagation
        >>> inputs = propagation([[0, 1], [1, 0]]), jnp.ones((2, 5))
        >>> logits, _ = GCN(num_classes=3).init_with_output(jax.random.key(0), *inputs)
        >>> logits.shape
        (2, 3)
    """

    num_classes: int
    hidden: int = 16
    dropout: float = 0.5

    @nn.compact
    def __call__(
        self, operator: Operator, features: jax.Array | SparseOperator, *, training: bool = False
    ) -> jax.Array:
        def apply_layer(name: str, inputs: jax.Array | SparseOperator, width: int) -> jax.Array:
            shape = (inputs.shape[1], width)
            kernel = self.param(f"{name}_kernel", nn.initializers.glorot_uniform(), shape, float)
            bias = self.param(f"{name}_bias", nn.initializers.zeros, (1, width), float)
            return operator @ (inputs @ kernel) + bias

        hidden = nn.relu(apply_layer("hidden", features, self.hidden))
        hidden = nn.Dropout(self.dropout, deterministic=not training)(hidden)
        return apply_layer("output", hidden, self.num_classes)


class _Best(NamedTuple):
    score: jax.Array
    epoch: jax.Array
    logits: jax.Array


@jax.jit
def train_gcn(
    key: jax.Array,
    operator: Operator,
    features: jax.Array | SparseOperator,
    targets: jax.Array,
    validation_targets: jax.Array,
    epochs: int = EPOCHS,
) -> jax.Array:
    """Trains a `GCN` by full-batch Adam (rate 0.01, weight decay 5e-4) on cross-entropy.

    Args:
        key: Draws the initial weights and the dropout.
        operator: P, from `propagation`.
        features: X, shape [n, d].
        targets: Shape [n, c]: one-hot rows at the training nodes and zero rows elsewhere.
        validation_targets: The same for the validation nodes.
        epochs: The most steps. Training stops sooner after 50 without a better epoch.

    Returns:
        Class probabilities [n, c] from the epoch that got most validation nodes right, with ties
        going to the lower validation loss.

    Examples:
        >>> from svdjax.graph import propagation
        >>> alone, eye = propagation(jnp.zeros((2, 2))), jnp.eye(2)
        >>> train_gcn(jax.random.key(0), alone, eye, eye, eye).argmax(axis=1).tolist()
        [0, 1]
    """
    model = GCN(num_classes=targets.shape[1])
    optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.01))
    init_key, dropout_key = jax.random.split(key)

    def cross_entropy(logits: jax.Array, distributions: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(logits, distributions).sum() / distributions.sum()

    def compute_loss(params: optax.Params, epoch: jax.Array) -> jax.Array:
        rngs = {"dropout": jax.random.fold_in(dropout_key, epoch)}
        logits: Any = model.apply(params, operator, features, training=True, rngs=rngs)
        return cross_entropy(logits, targets)

    def run_epoch(carry: tuple) -> tuple:
        epoch, params, state, best = carry
        logits: Any = model.apply(params, operator, features)
        is_correct = jnp.take_along_axis(
            validation_targets, logits.argmax(1, keepdims=True), 1
        ).sum()
        score = is_correct + 1 / (2 + cross_entropy(logits, validation_targets))
        best = optax.tree.where(score > best.score, _Best(score, epoch, logits), best)
        updates, state = optimizer.update(jax.grad(compute_loss)(params, epoch), state, params)
        return epoch + 1, optax.apply_updates(params, updates), state, best

    def should_continue(carry: tuple) -> jax.Array:
        epoch, *_, best = carry
        return epoch <= jnp.minimum(epochs, best.epoch + PATIENCE)

    params = model.init(init_key, operator, features)
    initial_best = _Best(jnp.array(-1.0), jnp.array(0), jnp.full(targets.shape, jnp.nan))
    *_, best = jax.lax.while_loop(
        should_continue, run_epoch, (0, params, optimizer.init(params), initial_best)
    )
    return jax.nn.softmax(best.logits)
