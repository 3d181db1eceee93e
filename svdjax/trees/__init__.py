"""Parameter trees: find a layer by its path, apply the mathematics, return the same structure."""
