"""The usual augmentation of small images, written to run inside a jitted step."""

import jax
import jax.numpy as jnp


def crop_and_flip(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors half the images [n, h, w, channels] and shifts each by up to an eighth of its size.

    What moves into view is black. At 32 pixels this is CIFAR's "pad by 4, crop and flip".

    Examples:
        >>> crop_and_flip(jax.random.key(0), jnp.ones((2, 8, 8, 3))).shape
        (2, 8, 8, 3)
    """
    n, height, width, channels = images.shape
    down, right = height // 8, width // 8
    keys = jax.random.split(key, 3)
    mirrored = jnp.where(
        jax.random.bernoulli(keys[0], shape=(n, 1, 1, 1)), images[:, :, ::-1], images
    )
    padded = jnp.pad(mirrored, ((0, 0), (down, down), (right, right), (0, 0)))

    def crop(image: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (top, left, 0), (height, width, channels))

    tops = jax.random.randint(keys[1], (n,), 0, 2 * down + 1)
    return jax.vmap(crop)(padded, tops, jax.random.randint(keys[2], (n,), 0, 2 * right + 1))
