"""Whether LIP helps anywhere: a sweep over sample sizes, noises, heads, penalties and ranks.

    python -m experiments.lip_sweep cpu --sources digits data/cifar100-resnet34.npz data/lost.mat

For each data set and size, `jax.vmap` sweeps the noises, seeds, penalties and ranks. Ranks and
penalties are chosen on validation rows whose labels are as noisy. docs/study.md has the results.
"""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import svdjax
from experiments.common import harness, models, noises
from svdjax import datasets, losses, training
from svdjax.arrays.types import Array
from svdjax.training.checkpoints import compute_digest


@dataclasses.dataclass(frozen=True)
class Config:
    sources: tuple[str, ...] = ("digits",)
    """digits; an .npz file with x_train and y_train; or a .mat file of real partial labels."""
    rows_per_class: tuple[int, ...] = (5, 20, 80)
    """Mean training rows a class under generated noise. Real labels train on 60% of their rows."""
    max_rows: int = 2000
    """Larger training sets are skipped."""
    noises: tuple[str, ...] = ("symmetric40", "flip10", "partial20")
    penalties: tuple[float, ...] = (1e-4, 1e-2, 1.0)
    """Of the linear heads, on features of unit variance against a mean loss."""
    rank_fractions: tuple[float, ...] = (0.3, 0.6, 0.8)
    """Of the full rank. The last is the fixed choice, and the others are for validation."""
    hidden: int = 128
    """The width of the network, which has no penalty."""
    steps: int = 150
    """Of full-batch Adam, for the softmax heads and the network."""
    seeds: tuple[int, ...] = (0, 1, 2)


PRESETS = {
    "quick": Config(rows_per_class=(6,), noises=("symmetric40",), hidden=64, seeds=(0, 1)),
    "cpu": Config(),
}
EDITS = ("truncation", "LIP", "LIP, own loss")


class Split(NamedTuple):
    """Features [m, d] and boolean labels [m, c] of the training, validation and test rows."""

    features: tuple[Array, ...]
    labels: tuple[Array, ...]


def _split_rows(x: np.ndarray, truth: np.ndarray, given: np.ndarray, size: int, seed: int) -> Split:
    """Validation takes up to a third as many rows as training, and testing up to 2,000."""
    order = np.random.default_rng(seed).permutation(len(x))
    train, validation, test = np.split(order, [size, size + size // 3])
    parts = train, validation, test[:2000]
    mean, scale = x[train].mean(axis=0), np.sqrt(x[train].var(axis=0).mean())
    one_hot = np.eye(truth.max() + 1 if given.ndim == 1 else given.shape[1], dtype=bool)
    sets = one_hot[given] if given.ndim == 1 else given
    features = tuple(((x[rows] - mean) / scale).astype(np.float32) for rows in parts)
    return Split(features, (sets[train], sets[validation], one_hot[truth[parts[2]]]))


def _load_splits(source: str, config: Config) -> dict[int, dict[str, list[Split]]]:
    """Returns a split for each training size, noise and seed."""
    if source.endswith(".mat"):
        x, candidates, truth = datasets.load_partial_labels(source)
        x, size = x / (x.std(axis=0) + 1e-12), round(0.6 * len(x))
        return {size: {"real": [_split_rows(x, truth, candidates, size, s) for s in config.seeds]}}
    data = datasets.load_digits()._asdict() if source == "digits" else np.load(source)
    truth = data["y_train"].astype(np.int32)
    x = data["x_train"].reshape(len(truth), -1).astype(np.float32)
    sizes = (count * (int(truth.max()) + 1) for count in config.rows_per_class)
    return {
        size: {
            name: [
                _split_rows(x, truth, noises.draw_by_name(name, truth, x, seed), size, seed)
                for seed in config.seeds
            ]
            for name in config.noises
        }
        for size in sizes
        if size <= min(config.max_rows, 0.6 * len(x))
    }


def _minimize(objective: Any, params: Any, rate: float, steps: int) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def run_step(_: int, carry: Any) -> Any:
        updates, state = optimizer.update(jax.grad(objective)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, run_step, (params, optimizer.init(params)))[0]


def _compute_loss(logits: jax.Array, candidates: Array) -> jax.Array:
    """PRODEN's loss with the current weights; for one candidate, the cross-entropy."""
    return losses.cross_entropy(logits, losses.candidate_weights(logits, candidates))


def _score_edits(kernel: jax.Array, split: Split, config: Config, is_ridge: bool) -> Any:
    """Returns the % of predictions among the labels, [part], as trained and [edit, rank, part]."""
    x, y = split.features[0], split.labels[0]
    ranks = np.array([max(round(f * min(kernel.shape)), 1) for f in config.rank_fractions])

    def score_head(head: jax.Array) -> jax.Array:
        hits = (
            jnp.take_along_axis(labels, (features @ head).argmax(axis=1)[:, None], axis=1).mean()
            for features, labels in zip(*split, strict=True)
        )
        return 100 * jnp.stack(list(hits))

    def refit_head(rank: Array) -> jax.Array:
        return training.refit_singular_values(kernel, x, y, rank=rank)

    path = svdjax.lip_path(kernel, x, y)
    edits = path.truncated().head, path.head, path.head if is_ridge else refit_head
    heads = jnp.stack([jax.vmap(edit)(ranks) for edit in edits])
    return score_head(kernel), jax.vmap(jax.vmap(score_head))(heads)


def _score_models(split: Split, key: jax.Array, config: Config) -> Any:
    """`_score_edits` of ridge and softmax at each penalty and of the network, on a leading axis."""
    x, y, penalties = split.features[0], split.labels[0], np.array(config.penalties, np.float32)
    (n, d), c = x.shape, y.shape[1]

    def fit_softmax(penalty: Array) -> jax.Array:
        def compute_objective(kernel: jax.Array) -> jax.Array:
            return _compute_loss(x @ kernel, y).mean() + penalty * jnp.square(kernel).sum() / 2

        return _minimize(compute_objective, jnp.zeros((d, c)), d**-0.5, config.steps)

    def compute_network_loss(params: Any) -> jax.Array:
        return _compute_loss(jax.nn.relu(x @ params[0]) @ params[1], y).mean()

    start = jax.random.normal(key, (d, config.hidden)) / d**0.5, jnp.zeros((config.hidden, c))
    first, head = _minimize(compute_network_loss, start, 0.02, config.steps)
    hidden = split._replace(features=tuple(jax.nn.relu(part @ first) for part in split.features))
    groups = (
        (svdjax.ridge_path(x, y, penalties=n * penalties), split, True),
        (jax.vmap(fit_softmax)(penalties), split, False),
        (head[None], hidden, False),
    )
    scores = [
        jax.vmap(functools.partial(_score_edits, split=data, config=config, is_ridge=is_ridge))(w)
        for w, data, is_ridge in groups
    ]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *scores)


def _sweep_splits(splits: dict[str, list[Split]], config: Config) -> Any:
    """`_score_models` with two more leading axes, for the noise and the seed."""
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *itertools.chain(*splits.values()))
    keys = jax.vmap(jax.random.key)(np.tile(config.seeds, len(splits)))
    scores = jax.jit(jax.vmap(functools.partial(_score_models, config=config)))(stacked, keys)
    return jax.tree.map(lambda part: part.reshape(len(splits), -1, *part.shape[1:]), scores)


def run(config: Config, out: Path) -> dict[str, Any]:
    settings = {}
    for source in config.sources:
        for size, splits in _load_splits(source, config).items():
            inputs = [dataclasses.replace(config, sources=()), compute_digest(splits)]
            sweep = functools.partial(_sweep_splits, splits, config)
            scores = harness.load_or_compute(out, inputs, sweep)
            for noise, trained, edited in zip(splits, *scores, strict=True):
                name = f"{Path(source).stem}, {size} rows, {noise}"
                settings[name] = {"as trained": trained, "edited": edited}
    if not settings:
        raise SystemExit("no source has enough rows for any of --rows-per-class")
    linear = [f"{head}, {p:g}" for head in ("ridge", "softmax") for p in config.penalties]
    return {"models": [*linear, "network"], "settings": settings}


def _select_by_validation(scores: np.ndarray) -> np.ndarray:
    """Returns the scores [..., part] of the first best of the options in [..., option, part]."""
    best = scores[..., 1].argmax(axis=-1)
    return np.take_along_axis(scores, best[..., None, None], axis=-2)[..., 0, :]


def compute_gains(results: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns each edit's gain in test accuracy, [setting, seed, model, edit], for both protocols.

    A last model is added: the one whose head, as trained, agrees best with the validation labels.
    """
    trained, edited = (
        np.array([setting[key] for setting in results["settings"].values()])
        for key in ("as trained", "edited")
    )
    unedited = np.broadcast_to(trained[..., None, None, :], (*edited.shape[:-2], 1, 3))
    protocols = {
        "fixed rank": edited[..., -1, :],
        "rank chosen on validation rows": _select_by_validation(
            np.concatenate([unedited, edited], axis=-2)
        ),
    }
    best = trained[..., 1].argmax(axis=2)[..., None, None]
    gains = {name: scores[..., 2] - trained[..., 2, None] for name, scores in protocols.items()}
    return {
        name: np.concatenate([gain, np.take_along_axis(gain, best, axis=2)], axis=2)
        for name, gain in gains.items()
    }


def render_results(results: dict[str, Any], out: Path) -> str:
    names, gains = [*results["models"], "best on validation"], compute_gains(results)
    is_real = np.array([name.endswith("real") for name in results["settings"]])
    figure, axes = models.create_panels(len(gains), 1, (10.0, 3.4))
    tables = []
    for ax, (protocol, gain) in zip(axes, gains.items(), strict=True):
        by_setting, by_seed = gain.mean(axis=1), gain.mean(axis=0)
        for index, edit in enumerate(EDITS):
            x, colour = np.arange(len(names)) + 0.27 * (index - 1), f"C{index}"
            ax.plot(x, by_setting[~is_real, :, index].T, ".", color=colour, alpha=0.3)
            ax.plot(x, by_setting[is_real, :, index].T, "x", color=colour)
            mean, spread = by_seed[..., index].mean(axis=0), by_seed[..., index].std(axis=0)
            ax.errorbar(x + 0.08, mean, spread, fmt="D", color=colour, mec="k", ms=5, label=edit)
        ax.axhline(0, color="k", linewidth=0.6)
        ax.set_xticks(range(len(names)), names, fontsize="small")
        ax.set(title=protocol, ylabel="gain over the head as trained, points")
        rows = [
            [
                name,
                *map(harness.format_mean_and_std, by_seed[:, model].T),
                f"{by_setting[:, model, 1].max():.1f}",
            ]
            for model, name in enumerate(names)
        ]
        tables.append(harness.format_table([protocol, *EDITS, "LIP's best setting"], rows))
    axes[0].legend(fontsize="small", ncols=3, title="mean; a dot is a setting, a cross real labels")
    harness.save_figure(figure, out / "lip_sweep")
    fits = np.array([setting["as trained"] for setting in results["settings"].values()])[..., -1, 0]
    note = f"The networks fit {fits.mean():.1f}% of their labels, and at least {fits.min():.1f}%.\n"
    return "\n".join([*tables, note])


if __name__ == "__main__":
    harness.main("lip_sweep", PRESETS, run, render_results)
