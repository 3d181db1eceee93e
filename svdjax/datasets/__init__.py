"""Loaders for public data sets. They return NumPy arrays and never unpickle a file."""

from svdjax.datasets.cifar import load_cifar10, load_cifar100
from svdjax.datasets.cifar_n import load_cifar_n
from svdjax.datasets.dataset import Dataset
from svdjax.datasets.digits import load_digits
from svdjax.datasets.fashion_mnist import load_fashion_mnist
from svdjax.datasets.partial_labels import PartialLabels, load_partial_labels
from svdjax.datasets.tfds import load_tfds

__all__ = [
    "Dataset",
    "PartialLabels",
    "load_cifar10",
    "load_cifar100",
    "load_cifar_n",
    "load_digits",
    "load_fashion_mnist",
    "load_partial_labels",
    "load_tfds",
]
