"""The LIP paper's mathematics (arXiv 2505.16159), as pure functions of arrays.

Read `ridge`, then `lip`, `bounds` and `subspace`. `noise` generates label noise, and `moments` and
`normal_equations` hold the sufficient statistics that the others share. `logits` validates the
arguments of `svdjax.losses` and `svdjax.dynamics`.
"""
