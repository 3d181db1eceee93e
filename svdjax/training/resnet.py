"""ResNet-18 and ResNet-34 (He et al., CVPR 2016) in Flax Linen."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}

# ImageNet's channel statistics, which pretrained weights expect and which suit any photographs.
_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32).reshape(1, 1, 1, 3)
_DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32).reshape(1, 1, 1, 3)


def _apply_conv_and_norm(
    x: jax.Array, name: str, width: int, *, size: int, stride: int, train: bool
) -> jax.Array:
    """Adds the layers `conv<name>` and `bn<name>` to the calling module, in the dtype of `x`."""
    x = nn.Conv(
        width,
        (size, size),
        strides=stride,
        padding=size // 2,  # "SAME" would shift strided layers by a pixel against PyTorch's.
        use_bias=False,
        dtype=x.dtype,
        kernel_init=nn.initializers.variance_scaling(2.0, "fan_out", "normal"),
        name=f"conv{name}",
    )(x)
    return nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name=f"bn{name}")(x)


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions beside a shortcut, which is projected where the shape changes."""

    width: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def apply_layer(inputs: jax.Array, name: str, size: int, stride: int) -> jax.Array:
            return _apply_conv_and_norm(
                inputs, name, self.width, size=size, stride=stride, train=train
            )

        y = apply_layer(nn.relu(apply_layer(x, "1", 3, self.stride)), "2", 3, 1)
        if x.shape != y.shape:
            x = apply_layer(x[:, :: self.stride, :: self.stride], "_shortcut", 1, 1)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Maps uint8 images [n, h, w, 3 or 1] to float32 logits [n, c]; it normalises them itself.

    The mean over positions of each stage's output is sown into the "activations" collection as
    `stage1`, `stage2`, `stage3` and `features`, the last being the input of the layer `head`.

    Attributes:
        num_classes: c.
        depth: 34, 18, or 10 for one block a stage.
        stem: "cifar" is one 3 x 3 convolution, for 32-pixel images. "imagenet" is a 7 x 7
            convolution and a pooling, which shrink the image four times.
        width: Channels of the first stage. The head reads 8 times as many.
        image_size: If given, images are first resized to this many pixels a side, bilinearly.
        dtype: Of the computation; by default float32 on a CPU and bfloat16 on accelerators.
            Parameters, batch statistics and the head are always float32.

    Examples:
        >>> images = jnp.zeros((2, 32, 32, 3), jnp.uint8)
        >>> variables = jax.eval_shape(ResNet(100, depth=18).init, jax.random.key(0), images)
        >>> variables["params"]["head"]["kernel"].shape
        (512, 100)
    """

    num_classes: int
    depth: int = 34
    stem: Literal["cifar", "imagenet"] = "cifar"
    width: int = 64
    image_size: int | None = None
    dtype: jax.typing.DTypeLike | None = None

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array:
        if self.depth not in BLOCKS or self.stem not in ("cifar", "imagenet"):
            raise ValueError(
                f"depth must be one of {sorted(BLOCKS)} and stem 'cifar' or 'imagenet', "
                f"got {self.depth!r} and {self.stem!r}."
            )
        x = self._normalize_pixels(images)
        size, stride = (3, 1) if self.stem == "cifar" else (7, 2)
        x = _apply_conv_and_norm(x, "1", self.width, size=size, stride=stride, train=train)
        x = nn.relu(x)
        if self.stem == "imagenet":
            x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for stage, name in enumerate(("stage1", "stage2", "stage3", "features")):
            for block in range(BLOCKS[self.depth][stage]):
                stride = 2 if stage > 0 and block == 0 else 1
                x = ResidualBlock(self.width * 2**stage, stride, name=f"layer{stage + 1}_{block}")(
                    x, train
                )
            pooled = x.mean((1, 2), dtype=jnp.float32)
            if not self.is_initializing():
                self.sow("activations", name, pooled)
        return nn.Dense(self.num_classes, precision="highest", name="head")(pooled)

    @nn.nowrap
    def _normalize_pixels(self, images: jax.Array) -> jax.Array:
        if images.dtype != jnp.uint8 or images.ndim != 4 or images.shape[-1] not in (1, 3):
            raise ValueError(
                "ResNet takes uint8 pixels of shape [n, height, width, 3 or 1] and normalises them "
                f"itself, got {images.dtype} of shape {images.shape}."
            )
        x = (jnp.asarray(images, jnp.float32) - _MEAN) / _DEVIATION
        if self.image_size is not None:
            x = jax.image.resize(x, (len(x), self.image_size, self.image_size, 3), "bilinear")
        default = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        return x.astype(default if self.dtype is None else self.dtype)
