"""Repair classifiers trained on wrong or ambiguous labels, without retraining the network.

The public names are listed in `__init__.pyi` and load on first use, so that importing the package,
and with it `svdjax --help`, does not wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
