import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import svdjax
from tests import reference
from tests.reference import error, problem

W, X, Y = problem(d=5, c=5)  # Square, so that only the name can tell the orientation.
B = np.arange(5.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Boxed:
    value: np.ndarray


TREES = {
    "linen": (
        {"params": {"head": {"kernel": W, "bias": B}}},
        lambda t: t["params"]["head"]["kernel"],
    ),
    "nnx": ({"head": {"kernel": Boxed(W), "bias": Boxed(B)}}, lambda t: t["head"]["kernel"].value),
    "haiku": ({"mlp/~/head": {"w": W, "b": B}}, lambda t: t["mlp/~/head"]["w"]),
    "torch": ({"head.weight": W.T, "head.bias": B, "bn.weight": B}, lambda t: t["head.weight"].T),
    "flat": ({"head/kernel": W, "step": 7}, lambda t: t["head/kernel"]),
}


@pytest.mark.parametrize("name", TREES)
def test_lip_head_reads_the_orientation_from_the_name(name):
    tree, kernel = TREES[name]
    for result in (
        svdjax.lip_head(tree, X, Y, rank=2),
        svdjax.lip_head(tree, X, Y, rank=2, head="head"),
    ):
        assert error(kernel(result), reference.lip(W, X, np.eye(5)[Y], 2)) < 1e-5
        assert kernel(result).dtype == np.float64
        assert jax.tree.structure(result) == jax.tree.structure(tree)
        same = [a is b for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(tree), strict=True)]
        assert same.count(False) == 1


def test_works_under_jit_and_keeps_bfloat16():
    tree = {"head": {"kernel": jnp.asarray(W, jnp.bfloat16)}}
    expected = reference.lip(np.float64(tree["head"]["kernel"]), X, np.eye(5)[Y], 2)
    edit = lambda tree, x, y: svdjax.lip_head(tree, x, y, rank=2)  # noqa: E731
    for result in (edit(tree, X, Y), jax.jit(edit)(tree, X, Y)):
        assert result["head"]["kernel"].dtype == jnp.bfloat16
        assert error(result["head"]["kernel"], expected) < 1e-2


def test_convolutions_in_both_layouts():
    flax = nn.Conv(4, (3, 3)).init(jax.random.key(0), jnp.ones((1, 5, 5, 2)))
    kernel = np.asarray(flax["params"]["kernel"])
    torch = {"params.weight": kernel.transpose(3, 2, 0, 1)}
    u, s, vt = np.linalg.svd(kernel.reshape(18, 4), full_matrices=False)
    expected = (u[:, :2] * s[:2] @ vt[:2]).reshape(kernel.shape)
    assert error(svdjax.layer_spectra(torch)["params"], s) < 1e-5
    assert (
        error(svdjax.truncate_layers(flax, ranks={"params": 2})["params"]["kernel"], expected)
        < 1e-5
    )
    cut = svdjax.truncate_layers(torch, ranks={"params.weight": 2})["params.weight"]
    assert error(cut.transpose(2, 3, 1, 0), expected) < 1e-5
    np.testing.assert_allclose(svdjax.compare_layers(flax, torch)["params"].grid, 1, atol=1e-4)


def test_finding_the_head():
    tree = {"a": {"out": {"kernel": W}}, "b": {"out": {"kernel": W}}, "c": {"kernel": W[:, :3]}}
    assert svdjax.find_head(tree, inputs=5, outputs=3).path == "c"
    assert svdjax.find_head(tree, "b/out/kernel").path == "b/out"
    for options, message in [
        ({"inputs": 5, "outputs": 5}, "ambiguous.*'a/out'.*'b/out'"),
        ({"head": "out"}, "ambiguous.*'a/out'.*'b/out'"),
        ({"head": "fc"}, "No layer.*'a/out'.*'c'"),
        ({"inputs": 9}, "9 columns.*'a/out'"),
    ]:
        with pytest.raises(ValueError, match=message):
            svdjax.find_head(tree, **options)


def test_bad_trees():
    with pytest.raises(ValueError, match="dequantise"):
        svdjax.truncate_layers({"fc": {"kernel": np.int8(W * 9)}}, ranks={"fc": 1})
    with pytest.raises(ValueError, match="rank of 'fc'"):
        svdjax.truncate_layers({"fc": {"kernel": W}}, ranks={"fc": 6})
    with pytest.raises(ValueError, match="differ at"):
        svdjax.compare_layers({"fc": {"kernel": W}}, {"other": {"kernel": W}})


@pytest.mark.parametrize("use_bias", [True, False])
def test_attention_kernels_map_the_width_to_all_heads(use_bias):
    module = nn.MultiHeadDotProductAttention(num_heads=2, qkv_features=8, use_bias=use_bias)
    params = module.init(jax.random.key(0), np.ones((1, 2, 6)))["params"]
    spectra = svdjax.layer_spectra(params)
    for name, shape in {"query": (6, 8), "value": (6, 8), "out": (8, 6)}.items():
        matrix = np.reshape(params[name]["kernel"], shape)
        np.testing.assert_allclose(spectra[name], np.linalg.svdvals(matrix), rtol=1e-4)
    kernel = svdjax.truncate_layers(params, ranks={"key": 2})["key"]["kernel"]
    assert np.linalg.matrix_rank(np.reshape(kernel, (6, 8)), tol=1e-4) == 2


@pytest.mark.parametrize("conv1d", [True, False])
def test_gpt2_layers_are_read_either_way_round(conv1d):
    rng = np.random.default_rng(0)
    shapes = {
        "attn.c_attn": (4, 12),
        "attn.c_proj": (4, 4),
        "mlp.c_fc": (4, 16),
        "mlp.c_proj": (16, 4),
    }
    kernels = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    params = {f"h.0.{name}.weight": k if conv1d else k.T for name, k in kernels.items()}
    for name, kernel in kernels.items():
        np.testing.assert_array_equal(svdjax.find_layer(params, name).kernel(params), kernel)


def test_fused_and_recurrent_weights_are_layers_and_the_rest_is_listed():
    shapes = {
        "attn.in_proj_weight": (12, 4),
        "attn.in_proj_bias": (12,),
        "rnn.weight_ih_l0": (16, 3),
    }
    shapes |= {"rnn.weight_hh_l0": (16, 4), "fc.weight": (2, 4), "position": (5, 4)}
    shapes |= {
        "stack.kernel": (3, 4, 5),
        "stack.bias": (3, 5),
        "up.weight": (4, 2, 3, 3),
        "up.bias": (2,),
    }
    params = {name: np.ones(shape) for name, shape in shapes.items()}
    assert {item.path: (item.inputs, item.outputs) for item in svdjax.list_layers(params)} == {
        "attn/in_proj_weight": (4, 12),
        "rnn/weight_ih_l0": (3, 16),
        "rnn/weight_hh_l0": (4, 16),
        "fc": (4, 2),
    }
    assert set(svdjax.skipped_leaves(params)) == {"position", "stack/kernel", "up/weight"}
    assert svdjax.find_head(params, inputs=4).path == "fc"
    with pytest.raises(ValueError, match="'stack/kernel' is not read as a layer"):
        svdjax.truncate_layers(params, ranks={"stack": 1})
