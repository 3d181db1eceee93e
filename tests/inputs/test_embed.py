"""Texts and images, on tiny models that are made here, with transformers as the judge."""

import hashlib
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

from svdjax import embed, files, fit_head, load_head
from svdjax.inputs import images, networks
from svdjax.inputs.descriptions import embed_descriptions
from svdjax.inputs.encoders import is_english, resolve_encoder
from svdjax.sklearn import RobustClassifier

RNG = np.random.default_rng(0)
NAMES = np.array(["cat", "dog", "owl"], object)
TRUTH = np.arange(150) % 3
GIVEN = np.where(np.arange(150) % 10 == 0, (TRUTH + 1) % 3, TRUTH)
WORDS = [f"w{number}" for number in range(100)]
TEXTS = [" ".join(WORDS[i] for i in [k] * 5 + [*RNG.integers(3, 100, 2 + k)]) for k in TRUTH]
PIXELS = np.uint8(150 * np.eye(3)[TRUTH][:, None, None] + RNG.integers(100, size=(150, 16, 16, 3)))
SMALL = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = transformers.BertConfig(vocab_size=105, max_position_embeddings=16, **SMALL)
    transformers.BertModel(config).save_pretrained(directory / "bert")
    transformers.BertTokenizer({w: k for k, w in enumerate(words)}).save_pretrained(
        directory / "bert"
    )
    config = transformers.ViTConfig(image_size=16, patch_size=4, **SMALL)
    transformers.ViTModel(config).save_pretrained(directory / "vit")
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(
        directory / "vit"
    )
    return directory


@pytest.fixture(autouse=True)
def copy_models(svdjax, models):
    shutil.copytree(models, ".", dirs_exist_ok=True)


@pytest.fixture
def embedded(monkeypatch):
    """Every item that reaches a model."""
    observed, original = [], networks.embed_batches
    monkeypatch.setattr(
        networks,
        "embed_batches",
        lambda model, items: observed.extend(items) or original(model, items),
    )
    return observed


def compute_hidden_states(text):
    tokens = transformers.AutoTokenizer.from_pretrained("bert")(
        text, truncation=True, max_length=16
    )
    model = transformers.AutoModel.from_pretrained("bert")
    return model(torch.tensor([tokens.input_ids])).last_hidden_state[0].detach().numpy()


def test_texts_get_their_tokens_mean_and_are_truncated():
    texts = [*TEXTS[:3], "w1 " * 99]
    np.testing.assert_allclose(
        embed(texts, "bert"), [compute_hidden_states(t).mean(0) for t in texts], atol=1e-5
    )


def save_sentence_model(pooling):
    modules = [Transformer("bert"), Pooling(24, pooling), Dense(24, 5), Normalize()]
    model = SentenceTransformer(modules=modules, prompts={"q": "w7 "}, default_prompt_name="q")
    model.save("model")
    return model


def test_every_module_and_prompt_of_a_sentence_transformers_model_applies():
    expected = save_sentence_model("max").encode(TEXTS[:40])
    np.testing.assert_allclose(embed(pd.Series(TEXTS[:40]), "model"), expected, atol=1e-5)
    Path("model/2_Dense/model.safetensors").rename("model/2_Dense/pytorch_model.bin")
    with pytest.raises(ValueError, match="is a pickle"):
        embed(TEXTS, "model")


@pytest.mark.parametrize("pooling", ["cls", "max"])
def test_a_head_of_encoder_version_1_keeps_its_features(pooling):
    """That version applied no prompt and no dense layer, and took the mean in place of the max."""
    save_sentence_model(pooling)
    total = hashlib.sha256()
    for path in sorted([*Path("model").glob("*.*"), Path("model/1_Pooling/config.json")]):
        if path.suffix in (".json", ".safetensors"):
            total.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    encoder = [str(Path("model").resolve()), None, total.hexdigest()[:32], False]
    arrays = {"kernel": np.eye(24), "bias": np.zeros(24), "class_names": np.array(WORDS[:24])}
    encoding = json.dumps([["embedded", "input", encoder]])
    np.savez("head.npz", format_version=3, encoding=encoding, **arrays)
    vectors = np.array(
        [
            compute_hidden_states(t)[0] if pooling == "cls" else compute_hidden_states(t).mean(0)
            for t in TEXTS[:3]
        ]
    )
    expected = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    np.testing.assert_allclose(load_head("head.npz").logits(TEXTS[:3]), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["T5EncoderModel", "GPT2Model", "RobertaModel"])
def test_other_text_architectures_do_not_depend_on_their_batch(kind):
    model_class = getattr(transformers, kind)
    options = (
        {"num_layers": 1, "d_ff": 8} if kind.startswith("T5") else {"max_position_embeddings": 18}
    )
    model = model_class(model_class.config_class(vocab_size=105, **SMALL, **options)).eval()
    model.save_pretrained("other")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "bert", padding_side="left", model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.save_pretrained("other")
    result = embed([*TEXTS[:3], "w1 " * 99], "other")
    expected = model(torch.tensor([tokenizer(TEXTS[0]).input_ids])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(result[0], expected.detach(), atol=1e-4)


def test_missing_weights_are_refused():
    path = Path("bert/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 2}))
    with pytest.raises(ValueError, match="would be random"):
        embed(TEXTS, "bert")


def test_clip_gives_its_projected_features_for_images_and_their_descriptions():
    vision = SMALL | {"image_size": 16, "patch_size": 4}
    config = transformers.CLIPConfig(text_config=SMALL, vision_config=vision, projection_dim=7)
    (model := transformers.CLIPModel(config)).save_pretrained("clip")
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    transformers.CLIPProcessor(processor, tokenizer).save_pretrained("clip")
    pooled = model.vision_model(**processor(list(PIXELS[:2]), return_tensors="pt")).pooler_output
    expected = model.visual_projection(pooled).detach()
    np.testing.assert_allclose(embed(PIXELS[:2], "clip"), expected, atol=1e-4)
    captions = embed(TEXTS[:3], "clip")
    actual = embed_descriptions(TEXTS[:3], resolve_encoder("clip", list(PIXELS[:2])))
    assert captions.shape == (3, 7)
    np.testing.assert_allclose(
        actual * np.linalg.norm(captions, axis=1)[:, None], captions, atol=1e-4
    )
    with pytest.raises(ValueError, match="need a model that embeds texts too"):
        fit_head(list(PIXELS), GIVEN, embed="vit", class_descriptions=dict(enumerate(TEXTS[:3])))


def test_class_descriptions_correct_a_shifted_boundary():
    phrases, rng = {"cat": "w0", "dog": "w1"}, np.random.default_rng(0)
    cat, dog = embed(list(phrases.values()), "bert")
    across, along = (v / np.linalg.norm(v) for v in (dog - cat, np.linalg.svd([cat, dog])[2][2]))
    a, b = rng.normal(size=(2, 1000, 1))
    x = cat + dog + a * across + b * along
    truth, given = (np.where(score[:, 0] > 0, "dog", "cat") for score in (a, a + b))
    options = {"embed": "bert", "class_descriptions": phrases}
    plain, described = (np.mean(fit_head(x, given, **o).predict(x) == truth) for o in ({}, options))
    assert described > plain + 0.02


def test_class_descriptions_come_from_a_file(svdjax):
    pd.DataFrame({"text": TEXTS, "label": NAMES[GIVEN]}).to_csv("t.csv", index=False)
    phrases = pd.DataFrame({"class": NAMES, "description": WORDS[:3]})
    phrases[::-1].to_csv("d.csv", index=False)
    command = "fit t.csv:text t.csv:label --embed bert --describe-classes d.csv"
    svdjax.json(f"{command} -o h.npz")
    fit = fit_head(TEXTS, NAMES[GIVEN], embed="bert", class_descriptions=dict(phrases.to_numpy()))
    np.testing.assert_allclose(load_head("h.npz").logits(TEXTS), fit.logits(TEXTS), atol=1e-2)
    phrases[:2].to_csv("d.csv", index=False)
    assert "owl" in svdjax.error(command)


def test_a_masked_autoencoder_sees_every_patch():
    config = transformers.ViTMAEConfig(image_size=16, patch_size=4, **SMALL)
    shutil.copytree("vit", "mae")
    transformers.ViTMAEModel(config).save_pretrained("mae")
    inputs = transformers.AutoImageProcessor.from_pretrained("vit")(PIXELS[0], return_tensors="pt")
    model = transformers.AutoModel.from_pretrained("mae", mask_ratio=0.0)
    expected = model(**inputs).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(embed(PIXELS[:1], "mae"), expected, atol=1e-4)


def test_a_timm_model_gives_its_pooled_features():
    settings = timm.create_model("test_resnet").pretrained_cfg
    config = transformers.TimmWrapperConfig(architecture="test_resnet", pretrained_cfg=settings)
    (model := transformers.TimmWrapperForImageClassification(config).eval()).save_pretrained("timm")
    pixels = transformers.AutoImageProcessor.from_pretrained("timm")(Image.fromarray(PIXELS[0]))
    expected = model.timm_model.forward_features(pixels["pixel_values"]).mean((2, 3)).detach()
    np.testing.assert_allclose(embed(PIXELS[:1], "timm"), expected, atol=1e-4)


def test_16_bit_images_keep_their_brightness():
    for value in 0, 100 * 257, 65_535:
        image = Image.fromarray(np.full((2, 2), value, np.uint16))
        assert images.convert_to_rgb(image).getpixel((0, 0)) == (value // 257,) * 3


def test_the_estimator_takes_texts_and_gives_an_empty_one_the_prior():
    model = RobustClassifier(embed="bert").fit(TEXTS, NAMES[GIVEN])
    assert model.score(TEXTS, NAMES[TRUTH]) > 0.97
    with pytest.warns(match="texts are empty"):
        np.testing.assert_allclose(model.predict_proba([TEXTS[0], ""])[1], 1 / 3, atol=0.02)


def test_a_dataset_of_images_from_memory_and_from_disk(svdjax):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=[*NAMES[::-1]])}
    columns = {"image": list(map(Image.fromarray, PIXELS)), "label": 2 - GIVEN}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    fit = fit_head(dataset["image"], dataset["label"], embed="vit")
    assert fit.classes.tolist() == [*NAMES[::-1]]
    assert fit.predict(PIXELS).tolist() == NAMES[TRUTH].tolist()
    dataset.save_to_disk("saved")
    result = svdjax.json("fit saved --embed vit --review r.csv --report r.html -o h.npz")
    assert (result["issues"], result["class_names"]) == (15, [*NAMES[::-1]])
    assert load_head("h.npz").predict(dataset).tolist() == NAMES[TRUTH].tolist()


def test_a_directory_of_images_with_metadata(svdjax):
    Path("photos").mkdir()
    names = [f"{row}.png" for row in range(150)]
    for name, pixels in zip(names, PIXELS, strict=True):
        Image.fromarray(pixels).save(f"photos/{name}")
    table = pd.DataFrame({"file_name": names, "note": TEXTS, "kind": NAMES[GIVEN]})
    table.to_csv("photos/metadata.csv", index=False)
    svdjax.text("fit photos photos:kind --embed vit --issues i.csv -o h.npz")
    assert set(pd.read_csv("i.csv").file_name) == set(names[::10])
    svdjax.text("predict h.npz photos -o p.csv")
    assert pd.read_csv("p.csv").label.tolist() == NAMES[TRUTH].tolist()


def test_pictures_in_every_form_get_the_class_token():
    inputs = transformers.AutoImageProcessor.from_pretrained("vit")(
        list(PIXELS[:5]), return_tensors="pt"
    )
    expected = (
        transformers.AutoModel.from_pretrained("vit")(**inputs).last_hidden_state[:, 0].detach()
    )
    for number, pixels in enumerate(PIXELS[:5]):
        Image.fromarray(pixels).save(f"{number}.png")
    for form in PIXELS[:5], map(Image.fromarray, PIXELS[:5]), [f"{k}.png" for k in range(5)]:
        np.testing.assert_allclose(embed(form, "vit", cache=False), expected, atol=1e-5)


def test_transparent_and_deep_pictures_look_as_in_a_viewer():
    grey = np.uint8(PIXELS[0, :, :, 0] > 200) * 255
    Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save("clear.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    result = embed(["clear.png", "deep.png", grey], "vit")
    np.testing.assert_allclose(result[:2], result[[2, 2]], atol=1e-5)


def test_content_is_embedded_once_for_each_model(embedded):
    first = embed(TEXTS[:4] + TEXTS[:1], "bert")
    np.testing.assert_array_equal(embed(TEXTS[:6][::-1], "bert")[2:], first[:4][::-1])
    assert sorted(embedded) == sorted(TEXTS[:6])
    model = transformers.AutoModel.from_pretrained("bert")
    torch.nn.init.normal_(model.embeddings.word_embeddings.weight)
    model.save_pretrained("bert")
    assert not np.allclose(embed(TEXTS[:4], "bert"), first[:4], atol=1e-3)


def test_a_picture_that_has_become_readable_is_embedded(monkeypatch):
    for name, pixels in zip(["a.png", "b.bmp"], PIXELS, strict=False):
        Image.fromarray(pixels).save(name)
    with monkeypatch.context() as patch, pytest.warns(match=r"cannot be read: b\.bmp"):
        patch.setattr(images, "FORMATS", ("PNG",))
        embed(["a.png", "b.bmp"], "vit")
    np.testing.assert_allclose(
        embed(["a.png", "b.bmp"], "vit"), embed(PIXELS[:2], "vit"), atol=1e-5
    )


def test_a_gap_is_named_and_costs_nothing():
    with pytest.warns(UserWarning, match="3 of 4 texts are empty: row 0, row 2, row 3"):
        result = embed([None, TEXTS[0], "  ", np.nan], "bert")
    np.testing.assert_allclose(
        result, [[0] * 24, compute_hidden_states(TEXTS[0]).mean(0), *[[0] * 24] * 2], atol=1e-5
    )


@pytest.mark.parametrize(
    "items, model, cause",
    [
        ("one text", "bert", "Give a list"),
        ([], "bert", "no text or image"),
        (["", None], "bert", "2 of 2 texts are empty"),
        (["a", 3], "bert", "holds '3'"),
        (PIXELS[:2], "bert", "no image processor"),
        (list(PIXELS[:2] / 255), "vit", "must be uint8"),
        (["a"], ".", "Pickled weights are never read"),
    ],
)
def test_bad_input_is_named(items, model, cause):
    with pytest.raises(ValueError, match=cause):
        embed(items, model)


def test_a_models_own_code_is_never_run():
    path = Path("bert/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": {"AutoModel": "a.B"}}))
    with pytest.raises(ValueError, match="code of its own"):
        embed(TEXTS, "bert")


@pytest.mark.parametrize(
    "texts, expected",
    [
        (["Where is my card?", "refund", "the café was closed"], True),
        (["red shoes", "usb cable 2m"], True),
        (["¿Dónde está mi tarjeta?"], False),
        (["Ich habe die Karte nicht bekommen"], False),
        (["我的卡在哪里"], False),
        (["gwamnati ta bude sabuwar makaranta a kano"] * 20, False),
        (["Where is my card?"] * 3 + ["je ne trouve pas la carte"], False),
    ],
)
def test_the_language_decides_the_default(texts, expected):
    assert is_english(texts) == expected


def test_a_head_takes_texts_beside_other_columns():
    frame = pd.DataFrame({"text": TEXTS, "shop": ["a", "b"] * 75})
    files.write_head("head.npz", fit_head(frame, NAMES[GIVEN], embed="bert", linear=True))
    head, x = files.read_head("head.npz").head, np.c_[embed(TEXTS, "bert"), [[1, 0], [0, 1]] * 75]
    np.testing.assert_allclose(head.logits(frame), x @ head.kernel + head.bias, atol=1e-3)
    assert head.predict(frame).tolist() == NAMES[TRUTH].tolist()


def test_from_texts_through_a_review_to_predictions(svdjax, embedded):
    table = pd.DataFrame(
        {"part": ["new"] * 30 + ["old"] * 120, "text": TEXTS, "label": NAMES[GIVEN]}
    )
    table.loc[41, "text"] = " "
    table.to_json("t.jsonl", orient="records", lines=True)
    assert "--embed" in svdjax.error("fit t.jsonl:text t.jsonl:label")
    fit = "fit t.jsonl:text --where part=old --embed bert"
    result = svdjax.json(f"{fit} --review r.csv --review-rows 20 --issues i.csv --report r.html")
    issues = pd.read_csv("i.csv").query("is_issue").sort_values("row")
    assert issues.row.tolist() == [*range(30, 150, 10)] and result["blank_rows"] == [41]
    assert issues.text.tolist() == TEXTS[30::10] and TEXTS[30] in Path("r.html").read_text("utf-8")

    review, count = pd.read_csv("r.csv"), len(embedded)
    review.assign(true_label=NAMES[TRUTH[review.row]]).to_csv("r.csv", index=False)
    svdjax.text(f"{fit} --verified r.csv --relabelled c.csv -o head.npz")
    assert pd.read_csv("c.csv").cleaned_label[30:].tolist() == NAMES[TRUTH[30:]].tolist()
    assert len(embedded) == count

    pd.DataFrame({"question": [*TEXTS[:3], ""], "y": [*NAMES, "cat"]}).to_csv("n.csv", index=False)
    Path("bert").rename("moved")
    predict = "predict head.npz n.csv:question -o p.csv --labels n.csv:y"
    assert "is missing" in svdjax.error(predict)
    assert "is not the model" in svdjax.error(f"{predict} --embed vit")
    assert svdjax.json(f"{predict} --embed moved")["accuracy"] == 1
    assert pd.read_csv("p.csv").label.fillna("").tolist() == [*NAMES, ""]


def test_from_a_directory_of_pictures(svdjax, capsys):
    for row, pixels in enumerate(PIXELS):
        Path("photos", NAMES[GIVEN[row]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"photos/{NAMES[GIVEN[row]]}/{row}.PNG")
    Path("photos/dog/broken.jpg").write_bytes(b"\xff\xd8")
    Path("photos/dog/._1.PNG").write_bytes(b"")
    assert "--embed" in svdjax.error("fit photos")

    result = svdjax.json("fit photos --embed vit --issues i.csv --report r.html -o head.npz")
    assert (result["rows"], len(result["blank_rows"])) == (151, 1)
    wrong = {f"{NAMES[GIVEN[row]]}/{row}.PNG" for row in range(0, 150, 10)}
    assert set(pd.read_csv("i.csv").id) == wrong
    page = Path("r.html").read_text("utf-8")
    assert page.count("data:image/jpeg") >= 15 and "dog/broken.jpg" in page
    assert str(Path.cwd()) not in page

    pd.DataFrame({"file": ["cat/3.PNG", "dog/0.PNG"]}).to_csv("photos/new.csv", index=False)
    assert svdjax.json("predict head.npz photos/new.csv -o p.csv")["counts"]["cat"] == 2
    Path("all").mkdir()
    Path("photos").rename("all/train")
    Path("all/train/new.csv").unlink()
    assert "splits, not classes" in svdjax.error("fit all --embed vit")
