"""The handwritten digits that come with scikit-learn (Alpaydin and Kaynak, 1998)."""

import numpy as np

from svdjax.datasets.dataset import Dataset


def load_digits() -> Dataset:
    """Loads 1,797 images of 8 x 8 pixels with no download, every fourth one as a test image.

    Examples:
        >>> load_digits().x_train.shape
        (1347, 8, 8, 1)
    """
    import sklearn.datasets  # Takes a second, which the other loaders need not pay.

    digits = sklearn.datasets.load_digits()
    x = np.round(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    y = digits.target.astype(np.int32)
    test = np.arange(len(y)) % 4 == 0
    return Dataset(x[~test], y[~test], x[test], y[test], tuple("0123456789"))
