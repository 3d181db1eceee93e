"""Array support: validation, row blocks, batches, sharding, and the NumPy or JAX namespace."""
