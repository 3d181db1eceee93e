"""The linear model and the multilayer perceptron."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class MLP(nn.Module):
    """Maps rows [n, ...] to logits [n, c]. Without hidden layers it is the linear model.

    Rows are flattened, and uint8 pixels scaled to [0, 1]. Each hidden layer is dense, batch norm
    and ReLU. Their outputs are sown into the "activations" collection as `hidden1`, `hidden2`, ...,
    except that the input of the layer `head` is called `features`.

    Attributes:
        num_classes: c.
        hidden: The widths of the hidden layers.

    Examples:
        >>> variables = jax.eval_shape(MLP(10, (32,)).init, jax.random.key(0), jnp.ones((1, 8, 8)))
        >>> variables["params"]["head"]["kernel"].shape
        (32, 10)
    """

    num_classes: int
    hidden: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, inputs: jax.Array, train: bool = False) -> jax.Array:
        x = jnp.asarray(inputs, jnp.float32).reshape(len(inputs), -1)
        if inputs.dtype == jnp.uint8:
            x = x / 255
        for index, width in enumerate(self.hidden, start=1):
            x = nn.Dense(width, use_bias=False, name=f"dense{index}")(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, name=f"bn{index}")(x))
            if index < len(self.hidden) and not self.is_initializing():
                self.sow("activations", f"hidden{index}", x)
        if not self.is_initializing():
            self.sow("activations", "features", x)
        # From zero, the head's spectrum holds only what was learnt and nothing of a random start.
        start = nn.initializers.lecun_normal() if self.hidden else nn.initializers.zeros
        return nn.Dense(self.num_classes, kernel_init=start, precision="highest", name="head")(x)
