"""`svdjax repair --inputs`, on tiny models that are made here, with transformers as the judge."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image

NAMES = np.array(["owl", "cat", "dog"])
RNG = np.random.default_rng(0)
TRUTH = np.arange(750) % 3
GIVEN = np.where(RNG.random(750) < 0.5, RNG.integers(3, size=750), TRUTH)
WORDS = [f"w{number}" for number in range(300)]
TEXTS = [
    " ".join(WORDS[i] for i in [k, k, *RNG.integers(3, 300, RNG.integers(3, 7))]) for k in TRUTH
]
ROWS = "--inputs train.csv:input --labels train.csv:label -o out"
VALIDATION = "--validation-inputs valid.csv:input --validation-labels valid.csv:label"
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 64, "id2label": dict(enumerate(NAMES.tolist()))}


def train_and_save(directory, model, prepare, batch, inputs, **saving):
    """Trains until the wrong labels are memorised, and saves all that a user would have."""
    next(model.base_model.children()).requires_grad_(False)  # Fine-tuning hardly moves embeddings.
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(150):
        optimizer.zero_grad()
        model.eval()(**batch, labels=torch.tensor(GIVEN[:300])).loss.backward()
        optimizer.step()
    model.save_pretrained(directory / "model", **saving)
    prepare.save_pretrained(directory / "model")
    table = pd.DataFrame({"input": inputs, "label": NAMES[GIVEN]})
    table[:300].to_csv(directory / "train.csv", index=False)
    table[300:550].to_csv(directory / "valid.csv", index=False)
    return directory


def build_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({word: number for number, word in enumerate(words)})


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=305, max_position_embeddings=16, **SMALL)
    model = transformers.BertForSequenceClassification(config)
    batch = build_tokenizer()(TEXTS[:300], padding=True, return_tensors="pt")
    directory = tmp_path_factory.mktemp("texts")
    return train_and_save(directory, model, build_tokenizer(), batch, TEXTS, max_shard_size="40KB")


@pytest.fixture
def config(svdjax, texts):
    """Copies the text model here, and gives a function that changes its configuration."""
    shutil.copytree(texts, ".", dirs_exist_ok=True)
    path = Path("model/config.json")
    return lambda **new: path.write_text(json.dumps(json.loads(path.read_text()) | new))


def predict_classes(directory, task, inputs):
    result = transformers.pipeline(task, directory)(inputs, batch_size=50, top_k=1)
    return np.array([item[0]["label"] for item in result])


def assert_improved(result, task, inputs):
    before, after = (
        predict_classes(directory, task, inputs[300:]) for directory in ("model", "out")
    )
    assert result["agreement_after"] == pytest.approx(np.mean(after[:250] == NAMES[GIVEN[300:550]]))
    right = NAMES[TRUTH[550:]]
    assert np.mean(after[250:] == right) > np.mean(before[250:] == right) + 0.03


def test_a_sharded_text_model(svdjax, config):
    Path("model/pytorch_model.bin").write_bytes(b"stale")
    result = svdjax.json(f"repair model {ROWS} {VALIDATION} --issues i.csv")
    assert_improved(result, "text-classification", TEXTS)
    names = {path.name for path in Path("model").iterdir()} - {"pytorch_model.bin"}
    assert {path.name for path in Path("out").iterdir()} == names
    assert "model.safetensors.index.json" in names
    issues = pd.read_csv("i.csv").query("is_issue")
    assert issues.input.tolist() == [TEXTS[row] for row in issues.row]
    assert np.mean((GIVEN != TRUTH)[issues.row]) > 0.8
    Path("out/notes.txt").write_text("mine")
    assert "'notes.txt', which would be lost" in svdjax.error(
        f"repair model {ROWS} {VALIDATION} --overwrite"
    )


def test_evaluate_runs_a_directory(svdjax, config):
    predicted = predict_classes("model", "text-classification", TEXTS[300:550])
    command = "evaluate model valid.csv:label --inputs valid.csv:input"
    result = svdjax.json(f"{command} --review r.csv --review-rows 250")
    assert result["agreement"] == pytest.approx(np.mean(predicted == NAMES[GIVEN[300:550]]))
    review, truth = pd.read_csv("r.csv"), NAMES[TRUTH[300:550]]
    review.assign(true_label=truth[review.row]).to_csv("r.csv", index=False)
    accuracy = svdjax.json(f"{command} --verified r.csv")["accuracy"]
    assert list(accuracy.values()) == pytest.approx([np.mean(predicted == truth)] * 3)


def test_the_order_of_unnamed_outputs_is_read_from_the_model(svdjax, config):
    config(id2label={k: f"LABEL_{k}" for k in range(3)}, label2id=None)
    result = svdjax.json(f"repair model {ROWS} --no-validation")
    assert (result["class_names"], result["changed"]) == (NAMES.tolist(), True)
    right = [f"LABEL_{k}" for k in TRUTH[300:]]
    before, after = (
        predict_classes(name, "text-classification", TEXTS[300:]) for name in ("model", "out")
    )
    assert np.mean(after == right) > np.mean(before == right) + 0.03


def test_pictures(svdjax):
    torch.manual_seed(0)
    pixels = (
        128
        + 30 * np.random.default_rng(1).normal(size=(750, 8, 8, 3))
        + 40 * np.eye(3)[TRUTH, None, None]
    )
    images = [Image.fromarray(np.uint8(item.clip(0, 255))) for item in pixels]
    Path("data").mkdir()
    for number, image in enumerate(images):
        image.save(f"data/{number}.png")
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SMALL)
    prepare = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    model, paths = transformers.ViTForImageClassification(config), [f"{k}.png" for k in range(750)]
    train_and_save(Path("data"), model, prepare, prepare(images[:300], return_tensors="pt"), paths)
    Path("data/model").rename("model")
    line = f"repair model {ROWS} {VALIDATION}".replace("train.", "data/train.").replace(
        "valid.", "data/valid."
    )
    assert_improved(svdjax.json(line), "image-classification", images)
    config = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[16],
        depths=[1],
        layer_type="basic",
        id2label=SMALL["id2label"],
    )
    model = transformers.ResNetForImageClassification(config)
    train_and_save(Path("data"), model, prepare, prepare(images[:300], return_tensors="pt"), paths)
    trials = svdjax.json(line.replace("model", "data/model") + " -o other")["trials"]
    assert trials[-1]["name"].startswith("kernels filtered")
    Path("data/7.png").write_text("no picture")
    assert "7.png cannot be read" in svdjax.error(f"{line} --overwrite")
    Path("data/7.png").unlink()
    assert "'7.png', in data row 8" in svdjax.error(f"{line} --overwrite")


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
        ({"_attn_implementation_internal": "someone/kernel"}, "code of its own"),
        ({"problem_type": "multi_label_classification"}, "one true class"),
        ({"architectures": ["BertModel"]}, "use svdjax fit"),
        ({"num_hidden_layers": 3}, "would be random"),
        ({"id2label": dict(enumerate(sorted(NAMES)))}, "classes are reordered"),
    ],
)
def test_a_directory_that_cannot_be_trusted_is_refused(svdjax, config, settings, cause):
    config(**settings)
    assert cause in svdjax.error(f"repair model {ROWS} {VALIDATION}")


def test_a_pickle_is_never_opened(svdjax, config):
    index = Path("model/model.safetensors.index.json")
    Path("model/pytorch_model.bin").write_bytes(b"any")
    index.write_text(json.dumps({"weight_map": {"classifier.weight": "pytorch_model.bin"}}))
    assert "pickle" in svdjax.error(f"repair model {ROWS} {VALIDATION}")
    index.unlink()
    assert "pickle" in svdjax.error(f"repair model {ROWS} {VALIDATION}")


@pytest.mark.parametrize("options", [{"padding_side": "left"}, {"pad_token": "[SEP]"}])
def test_a_decoder_is_judged_at_the_token_where_transformers_classifies(svdjax, options):
    torch.manual_seed(0)
    names = ["input_ids", "attention_mask"]
    prepare = transformers.BertTokenizer(
        build_tokenizer().get_vocab(), model_input_names=names, **options
    )
    sizes = {"vocab_size": 305, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = transformers.GPT2Config(
        pad_token_id=prepare.pad_token_id, id2label=SMALL["id2label"], **sizes
    )
    transformers.GPT2ForSequenceClassification(config).save_pretrained("model")
    prepare.save_pretrained("model")
    table = pd.DataFrame({"input": TEXTS, "label": NAMES[TRUTH]})
    table[:300].to_csv("train.csv", index=False)
    table[300:400].to_csv("valid.csv", index=False)
    result = svdjax.json(f"repair model {ROWS} {VALIDATION} --trust-classes --head-only")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    predicted = [model(**prepare(t, return_tensors="pt")).logits.argmax() for t in TEXTS[300:400]]
    assert result["agreement_after"] == pytest.approx(
        np.mean(np.array(predicted) == TRUTH[300:400])
    )
