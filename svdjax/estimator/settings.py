"""The estimator's settings. `experiments.ablations` measures what each is worth."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are meant for any data. The first five also apply to `fit_linear_head`."""

    iterations: int = 6
    """The number of EM iterations. Large candidate sets need more, which `fit_head` adds itself."""
    solver_steps: int = 3
    """The L-BFGS steps of each softmax regression in one iteration."""
    noise_penalty: float = 0.6
    """In nats for a noise rate of 1, per square root of the row count. A rate that the labels
    determine shrinks by a fraction of its standard error; one that they leave open goes to 0."""
    geometry: float = 1.0
    """Scales how far the features' cluster structure may overrule the labels. 0 turns that off."""
    clip: float = 4.0
    """Cells are clipped at this many times their column's 95% deviation, so none can dominate."""
    prototypes: int = 3072
    """The most prototypes of the RBF learner. 0 leaves out that, the vote and the subspaces."""
    knots: int = 48
    """The most linear pieces that the spline learner has along one column. 0 leaves it out."""
    duplicate_distance: float = 0.5
    """A row duplicates another if their distance is below this fraction of that to its 32nd
    neighbour. 0 looks for no duplicates."""
    outlier_distance: float = 1.5
    """An outlier's distance to its neighbours is this many interquartile ranges past the upper
    quartile, as in a box plot."""
    on_device: bool | None = None
    """Whether JAX runs the fit. By default it does for sharded rows, and on an accelerator unless
    the rows are a small NumPy array."""
