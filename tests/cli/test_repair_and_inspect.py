from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from svdjax.cli import repair, runtime

ROWS = "--labels y.npy --validation-features x_valid.npy --validation-labels y_valid.npy"
REPAIR = f"repair m.safetensors --features x.npy {ROWS} -o out.safetensors"
GOOD = np.eye(3, 4)
POOR = GOOD + np.array([0, 0, 0, 6])[None] * np.array([1, 0, -1])[:, None]


def save(weight, path="m.safetensors", **others):
    tensors = {"fc.weight": weight, "fc.bias": np.zeros(len(weight)), **others}
    tensors = {name: array.astype(jnp.bfloat16) for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})


@pytest.fixture
def calls(monkeypatch):
    """What the command passes to `repair`, which then stops it."""
    observed = []

    def record(params, features, labels, **options):
        observed.append({"features": features, "labels": labels, **options})
        raise ValueError("Stopped.")

    monkeypatch.setattr(repair, "repair", record)
    return observed


def test_a_pytorch_checkpoint_is_repaired_from_named_labels(svdjax, data):
    save(POOR, **{"body.weight": np.ones((4, 5))})
    np.save("early.npy", data.x[:, ::-1] + 1)
    for name in ("y.npy", "y_valid.npy"):
        np.save(name, np.array(["owl", "cat", "dog"])[np.load(name)])
    assert "Pass --classes" in svdjax.error(REPAIR)
    Path("c.txt").write_text("owl\ncat\ndog\n")
    line = REPAIR.replace("x.npy", "early.npy x.npy")
    result = svdjax.json(f"{line} --classes c.txt --issues i.parquet --report r.html")

    def accuracy(path):
        tensors = safetensors.numpy.load_file(path)
        weight, bias = (np.float32(tensors[name]) for name in ("fc.weight", "fc.bias"))
        return np.mean((data.x_valid @ weight.T + bias[None]).argmax(axis=1) == data.truth_held)

    assert accuracy("m.safetensors") < 0.75 and accuracy("out.safetensors") > 0.98
    assert (result["head"], result["changed"]) == ("fc", True)
    assert "relabelled from layer 0" in [trial["name"] for trial in result["trials"]]
    flagged = pd.read_parquet("i.parquet").row
    assert sorted(flagged) == np.flatnonzero(data.given != data.truth).tolist()
    page = Path("r.html").read_text(encoding="utf-8")
    assert "The model was repaired" in page and page.count("<img") == 3


def test_a_good_model_comes_back_byte_for_byte(svdjax, data):
    save(GOOD)
    Path("out.safetensors").write_text("old")
    assert "exists" in svdjax.error(REPAIR)
    assert "Kept the model as it is" in svdjax.text(f"{REPAIR} --overwrite")
    assert Path("out.safetensors").read_bytes() == Path("m.safetensors").read_bytes()


@pytest.mark.parametrize(
    "order, cause",
    [([1, 2, 0], "output 0 looks like '1'"), ([0, 2, 1], "classes are reordered")],
)
def test_another_order_of_classes_stops_the_repair(svdjax, data, order, cause):
    save(GOOD[order])
    error = svdjax.error(REPAIR)
    assert cause in error and "--trust-classes" not in error
    assert svdjax.json(f"{REPAIR} --trust-classes")["changed"]


def test_features_are_checked_against_the_logits(svdjax, data):
    save(GOOD)
    np.save("z.npy", data.x @ GOOD.T)
    assert not svdjax.json(f"{REPAIR} --logits z.npy --clean-validation")["changed"]
    np.save("x.npy", np.tanh(data.x))
    assert "not its inputs" in svdjax.error(f"{REPAIR} --logits z.npy --overwrite")


def test_without_validation_rows_the_report_says_so(svdjax, data):
    save(GOOD)
    line = "repair m.safetensors --features x.npy --labels y.npy -o out.safetensors"
    assert "--no-validation" in svdjax.error(line)
    assert "rules out" in svdjax.error(f"{line} --no-validation --validation-labels y_valid.npy")
    np.save("y.npy", data.truth)
    result = svdjax.json(f"{line} --no-validation --report r.html")
    assert (result["changed"], result["noise_rate"], result["trials"]) == (False, None, [])
    page = Path("r.html").read_text(encoding="utf-8")
    assert "cannot be measured" in page and "nan%" not in page


def test_one_logit_and_candidate_sets_pass_the_check_and_stay_mapped(
    svdjax, data, calls, monkeypatch
):
    monkeypatch.setattr(runtime, "MAX_LOADED_BYTES", 100)
    save(np.array([[-1.0, 1, -1, 0]]))
    sets = np.eye(2, dtype=bool)[1 * (data.truth == 1)]
    sets[::4] = True
    np.save("y.npy", sets)
    np.save("y_valid.npy", data.truth_held == 1)
    assert "Stopped" in svdjax.error(REPAIR)
    np.testing.assert_array_equal(calls[0]["labels"], sets)
    assert isinstance(calls[0]["features"][0], np.memmap)


def test_faults_are_found_before_the_work(svdjax, data, calls):
    save(GOOD, **{"aux.weight": GOOD})
    assert "Pass --head as one of 'aux'" in svdjax.error(REPAIR)
    line = f"{REPAIR} --head fc"
    assert "never trained on" in svdjax.error(line.replace("--validation-labels y_valid.npy", ""))
    assert "change the input" in svdjax.error(f"{line} -o m.safetensors --overwrite")
    assert "must end in .safetensors" in svdjax.error(f"{line} -o out.npz")
    Path("c.txt").write_text("name\na\nb\nc\n")
    assert "names 4 classes" in svdjax.error(f"{line} --classes c.txt")
    np.save("y_valid.npy", data.truth_held + 1)
    assert "run from 1 to 3" in svdjax.error(line)
    assert not calls


def test_inspect_gives_spectra_and_similarity(svdjax):
    save(np.diag([4.0, 2, 1]) @ GOOD, **{"body.weight": np.ones((4, 5))})
    np.savez("other.npz", **{"fc/kernel": GOOD.T @ np.diag([1.0, 2, 4])})
    layers = svdjax.json("inspect m.safetensors --figure one.svg")["layers"]
    np.testing.assert_allclose(layers["fc"]["spectrum"], [4, 2, 1], rtol=1e-5)
    assert (layers["fc"]["rank_for_90_percent"], layers["body"]["inputs"]) == (2, 5)
    assert "Only one checkpoint has 'body'" in svdjax.error("inspect m.safetensors other.npz")
    text = svdjax.text("inspect m.safetensors other.npz --layer fc --rank 2 --figure two.png")
    assert text.splitlines()[1].split() == ["fc", "4", "3", "4", "4", "2", "0.500", "0.667"]
    assert Path("two.png").read_bytes().startswith(b"\x89PNG")
