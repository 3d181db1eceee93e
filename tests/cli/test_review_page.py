"""The review page in Chromium, from the command that writes it to the one that reads answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from svdjax import report

NAMES = np.array(["owl", "cat", "</script><b>dog"])
FIT = "fit x.npy t.csv:label --linear"
TEXT = '<img src=x onerror="document.title=1"> =row {}'


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 375, "height": 700}) as context:
        page, events = context.new_page(), []
        page.on("pageerror", events.append)
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r.url))
        yield page
        assert events == []


def download_answers(page, path):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path)
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def test_fifty_keys_lead_to_corrected_labels(svdjax, data, page):
    columns = {"id": [f"t{k}" for k in range(300)], "text": map(TEXT.format, range(300))}
    table = pd.DataFrame(columns | {"label": NAMES[data.given]})
    table.to_csv("t.csv", index=False)
    svdjax.text(f"{FIT} --review review.html")
    page.goto(Path("review.html").resolve().as_uri())
    for count in range(50):
        row = int(page.inner_text("#content div:last-child bdi").rpartition(" ")[2])
        assert page.inner_text("#content div:last-child bdi") == TEXT.format(row)
        page.keyboard.press("Enter" if data.given[row] == data.truth[row] else "Space")
        if count == 20:
            page.reload()
    assert page.is_visible("#finished") and page.title() == "Label review by svdjax"
    answers = download_answers(page, "answers.jsonl")
    assert [a["true_label"] for a in answers] == [
        NAMES[data.truth[int(a["id"][1:])]] for a in answers
    ]

    table[::-1].to_csv("t.csv", index=False)
    np.save("x.npy", data.x[::-1])
    assert svdjax.json(f"{FIT} --verified answers.jsonl --relabelled out.csv")["verified"] == 50
    assert np.mean(pd.read_csv("out.csv").cleaned_label == NAMES[data.truth][::-1]) > 0.99


def test_search_undo_skip_no_class_and_a_new_class(page, tmp_path):
    table = {"row": [5, 6, 7, 8, 9], "label": ["class 0"] * 5, "alternative_label": [""] * 5}
    classes, pixels = [f"class {k}" for k in range(1000)], np.zeros((5, 600, 900, 3), np.uint8)
    report.render_review(table, classes, images=pixels).save(tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    assert page.evaluate("document.querySelector('img').naturalWidth") == 512
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    for keys in ("Space", "Enter", "ArrowLeft"), ("9", "8", "7", "Enter"), ("ArrowRight", "Delete"):
        for key in keys:
            page.keyboard.press(key)
    page.keyboard.type("Fox\n")
    assert page.inner_text("#status") == "2 of 5 answered"
    page.keyboard.press("ArrowDown")
    page.keyboard.type("\nfo\n")
    page.click("#resume")
    page.click("#confirm")
    answers = {a["row"]: a["true_label"] for a in download_answers(page, tmp_path / "a.jsonl")}
    expected = ["class 987", "class 0", "none of these", "new: Fox", "new: Fox"]
    assert answers == dict(zip("56789", expected, strict=True))


@pytest.mark.parametrize(
    "task, label, typed, expected",
    [
        ("multilabel", "cat|owl", "d|ow", "dog|owl"),
        ("regression", "1|2|3", "1.50|2|-3", "1.5|2|-3"),
    ],
)
def test_tags_and_numbers_are_typed(page, tmp_path, task, label, typed, expected):
    table = {"row": [0, 1], "label": [label] * 2, "alternative_label": [""] * 2}
    report.render_review(table, ["cat", "dog", "owl"], task=task).save(tmp_path / "r.html")
    page.goto((tmp_path / "r.html").as_uri())
    page.keyboard.type("\nxyz\n")  # The second answer is invalid, and is not recorded.
    page.keyboard.press("Escape")
    page.keyboard.type(f"{typed}\n")
    answers = download_answers(page, tmp_path / "a.jsonl")
    assert [answer["true_label"] for answer in answers] == [label, expected]
