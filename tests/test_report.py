import base64
import collections
import dataclasses
import io
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from svdjax import Votes, fit_head, report

NAMES = ["<script>alert(1)</script>", '"><img src=x> $\\frac$', "{{ 7 * 7 }} & 猫"]


class Parsed(HTMLParser):
    """A page's tags, and the text of each row below the header of each table."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.tables, self.in_cell = [], collections.defaultdict(list), False
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "table":
            self.rows = self.tables[dict(attrs)["id"].removesuffix("-more")]
        if tag == "tr":
            self.row = []
        if tag == "td":
            self.rows += [self.row] * (not self.row)
            self.row.append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        if self.in_cell:
            self.row[-1] += data


@pytest.fixture(scope="module")
def fitted():
    truth = np.arange(300) % 3
    x = 6 * np.eye(3, 4)[truth] + np.random.default_rng(0).normal(size=(300, 4))
    given = np.where(np.arange(300) < 60, (truth + 1) % 3, truth)
    return fit_head(np.float32(x), given), given


@pytest.fixture(scope="module")
def page(fitted):
    details = {"<b>text</b>": [f"<i>{row}</i>" for row in range(300)]}
    return report.render(*fitted, class_names=NAMES, details=details)


def test_the_wrong_rows_and_confusions_are_listed_as_text(page):
    tables = Parsed(page.html).tables
    expected = [[str(i), f"<i>{i}</i>", NAMES[(i + 1) % 3], NAMES[i % 3]] for i in range(60)]
    assert sorted(row[:4] for row in tables["suspects"]) == sorted(expected)
    pairs = [[NAMES[k], NAMES[k - 1], "20", "20%"] for k in range(3)]
    assert sorted(tables["confusions"]) == sorted(pairs)
    classes = [[NAMES[k], "100", "20", "0", "20%", NAMES[k - 1]] for k in range(3)]
    assert sorted(tables["classes"]) == sorted(classes)
    assert "at least 20%" in page.html
    assert "60 of 300 rows need a review" in page.html


def test_the_page_runs_and_loads_nothing(page):
    tags = Parsed(page.html).tags
    assert not {tag for tag, _ in tags} & {"script", "link", "a", "b", "i"}
    assert not any("src" in attributes or "href" in attributes for _, attributes in tags)
    assert "url(" not in page.html and "default-src 'none'" in page.html


def test_annotators_outliers_duplicates_and_thumbnails():
    rng, truth = np.random.default_rng(0), np.arange(300) % 3
    x = 6 * np.eye(3, 20)[truth] + rng.normal(size=(300, 20))
    x[7], x[200] = 4 * rng.normal(size=20) - 9 * np.eye(20)[1], x[10]
    names = np.array(NAMES, object)
    noisy_votes = np.where(rng.random(300) < 0.6, rng.integers(3, size=300), truth)
    columns = {"<u>sloppy</u>": noisy_votes, "b": truth, "c": truth}
    votes = Votes.from_columns(pd.DataFrame({who: names[y] for who, y in columns.items()}))
    fit = fit_head(x, votes)
    fit = dataclasses.replace(fit, is_outlier=np.arange(300) == 7)
    pixels = np.full((300, 8, 8, 3), np.arange(300)[:, None, None, None] % 256, np.uint8)
    page = Parsed(report.render(fit, votes, pictures=pixels).html)

    who, count, accuracy = page.tables["annotators"][0]
    assert (who, count) == ("<u>sloppy</u>", "300")
    assert int(accuracy[:-1]) == pytest.approx(100 * np.mean(noisy_votes == truth), abs=3)
    assert [row[1] for row in page.tables["outliers"]] == ["7"]
    assert [row[1:] for row in page.tables["copies"]] == [
        ["10", "200", ", ".join(sorted(NAMES[1:]))]
    ]
    source = next(a["src"] for tag, a in page.tags if a.get("alt") == "row 7")
    displayed = Image.open(
        io.BytesIO(base64.b64decode(source.removeprefix("data:image/jpeg;base64,")))
    )
    np.testing.assert_allclose(displayed, pixels[7], atol=1)


def test_nothing_is_a_probability_or_called_clean_until_rows_are_verified():
    truth = np.arange(300) % 3
    x = 9 * np.eye(3, 4)[truth] + np.random.default_rng(0).normal(size=(300, 4))
    fit = fit_head(x, truth)
    text = report.render(fit, truth).html
    assert "Review 50 rows" in text and len(Parsed(text).tables["suspects"]) == 10
    assert "probability" not in text and "%" not in str(fit)
    fit = fit_head(x, truth, verified=np.where(np.arange(300) < 40, truth, -1))
    text = report.render(fit, truth).html
    assert "probability correct" in text and "narrow the range" in text


def test_a_notebook_gets_the_page_in_a_frame_of_its_own(page):
    ((tag, attributes),) = Parsed(page._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", page.html) and attributes["sandbox"] == ""


def test_saving_replaces_nothing_unasked(page, tmp_path):
    page.save(tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text(encoding="utf-8") == page.html
    with pytest.raises(FileExistsError):
        page.save(tmp_path / "r.html")


def test_a_fit_without_signal_says_so(fitted):
    fit, given = fitted
    issues = fit.issues._replace(is_issue=np.zeros(300, bool), is_suspect=np.zeros(300, bool))
    text = report.render(dataclasses.replace(fit, has_signal=False, issues=issues), given).html
    assert "No signal in the labels" in text and "No row can be ranked" in text


def test_labels_and_names_must_match_the_result(fitted):
    fit, given = fitted
    with pytest.raises(ValueError, match="labels has 299 rows"):
        report.render(fit, given[1:])
    with pytest.raises(ValueError, match="2 names for 3 classes"):
        report.render(fit, given, class_names=NAMES[:2])
