import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from svdjax import files
from svdjax.files.outputs import check_disjoint, write_atomically

OLD = np.arange(6).reshape(2, 3).astype(jnp.bfloat16)
NEW = np.asfortranarray(OLD[::-1] + OLD[::-1])


def rewrite_checkpoint(source, target, name, **options):
    checkpoint = files.read_checkpoint(source)
    np.testing.assert_array_equal(checkpoint.params[name], OLD, strict=True)
    files.write_checkpoint(target, checkpoint.params | {name: NEW}, like=checkpoint, **options)


def test_safetensors_changes_in_the_one_tensor_alone():
    tensors = {"fc.weight": OLD, "steps": np.array(7), "none": np.zeros((0, 2), "f2")}
    safetensors.numpy.save_file(tensors, "a.safetensors", {"format": "pt"})
    rewrite_checkpoint("a.safetensors", "b.safetensors", "fc.weight")
    expected = safetensors.numpy.save(tensors | {"fc.weight": NEW.copy("C")}, {"format": "pt"})
    assert Path("b.safetensors").read_bytes() == expected


def test_npz_keeps_its_order_compression_and_other_members():
    np.savez_compressed("a.npz", **{"z": np.array("note"), "head/kernel": OLD})
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("config.json", "{}")
    rewrite_checkpoint("a.npz", "b.npz", "head/kernel")
    with np.load("b.npz") as copy:
        assert copy.files == ["z", "head/kernel", "config.json"]
        assert (copy["z"], copy["config.json"]) == ("note", b"{}")
        np.testing.assert_array_equal(copy["head/kernel"].view(jnp.bfloat16), NEW)
        assert copy.zip.getinfo("head/kernel.npy").compress_type == zipfile.ZIP_DEFLATED


@pytest.mark.filterwarnings("ignore:.*[Ss]harding info")
@pytest.mark.parametrize("ocdbt, zarr3", [(True, False), (True, True), (False, False)])
def test_orbax_restores_into_the_users_own_state(tmp_path, ocdbt, zarr3):
    params = {"net/~/head": {"w": jnp.asarray(OLD), "b": jnp.ones(3)}}
    state = {"params": params, "adam": optax.adam(1.0).init(params), "step": 3, "note": "hi"}
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(tmp_path / "a", state, custom_metadata={"run": 1})
        rewrite_checkpoint("a", "b", "params.net/~/head.w")
        before, after = (checkpointer.restore(tmp_path / name, item=state) for name in "ab")
    assert json.loads(Path("b/_CHECKPOINT_METADATA").read_text())["custom_metadata"] == {"run": 1}
    assert isinstance(after["params"]["net/~/head"]["w"], jax.Array)
    jax.tree.map(np.testing.assert_array_equal, before, state)
    params["net/~/head"]["w"] = NEW
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_a_managers_step_is_copied_whole_and_replaced_only_if_asked(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(5, args=ocp.args.StandardSave({"kernel": OLD}))
    with pytest.raises(ValueError, match=r"Name one of those inside it: run.5.default"):
        files.read_checkpoint("run")
    rewrite_checkpoint("run/5", "run/6", "kernel")
    with pytest.raises(FileExistsError):
        rewrite_checkpoint("run/5", "run/6", "kernel")
    rewrite_checkpoint("run/5", "run/6", "kernel", overwrite=True)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        restored = manager.restore(6, args=ocp.args.StandardRestore({"kernel": OLD}))
    np.testing.assert_array_equal(restored["kernel"], NEW)
    Path("photos").mkdir()
    with pytest.raises(FileExistsError, match="existing directory"):
        rewrite_checkpoint("run/5", "photos", "kernel", overwrite=True)


@pytest.mark.parametrize(
    "target, change, cause",
    [
        ("a.npz", {}, "would change the input"),
        ("b.safetensors", {}, "must end in .npz"),
        ("b.npz", {"w": OLD.T}, "must stay"),
        ("b.npz", {"other": OLD}, "differ in the names"),
    ],
)
def test_a_copy_must_match_its_original(target, change, cause):
    np.savez("a.npz", w=OLD)
    like = files.read_checkpoint("a.npz")
    with pytest.raises(ValueError, match=cause):
        files.write_checkpoint(target, like.params | change, like=like, overwrite=True)


@pytest.mark.parametrize("name, cause", [("a.pt", "save_file"), ("a.safetensors", "truncated")])
def test_unreadable_checkpoints(name, cause):
    Path(name).write_bytes(safetensors.numpy.save({"w": np.ones(3)})[:-1])
    with pytest.raises(ValueError, match=cause):
        files.read_checkpoint(name)


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("a.csv").write_text("old")
    with (
        pytest.raises(KeyboardInterrupt),
        write_atomically("a.csv", [".csv"], overwrite=True) as partial,
    ):
        partial.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"a.csv": "old"}


def test_a_link_to_an_input_is_that_input():
    Path("a.csv").touch()
    Path("link.csv").hardlink_to("a.csv")
    with pytest.raises(ValueError, match="would change the input"):
        check_disjoint([Path("link.csv")], [Path("a.csv")])
