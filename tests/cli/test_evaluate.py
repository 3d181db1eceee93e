from pathlib import Path

import numpy as np
import pandas as pd
import pytest

NAMES = np.array(["cat", "dog", "owl"])


@pytest.mark.parametrize("source", ["p.csv:label", "p.npy"])
def test_a_review_gives_the_true_accuracy(svdjax, data, source):
    predicted = np.where(np.arange(300) % 7 == 0, (data.truth + 2) % 3, data.truth)
    texts = [f"text {row}" for row in range(300)]
    pd.DataFrame({"text": texts, "label": NAMES[data.given]}).to_csv("t.csv", index=False)
    pd.DataFrame({"label": NAMES[predicted]}).to_csv("p.csv", index=False)
    np.save("p.npy", 0.1 + 0.7 * np.eye(3)[predicted])
    first = svdjax.json(f"evaluate {source} t.csv:label --review r.csv")
    assert first["accuracy"] is None
    assert first["agreement"] == pytest.approx(np.mean(predicted == data.given))

    review = pd.read_csv("r.csv")
    assert review.text.tolist() == [texts[row] for row in review.row] and len(review) == 100
    review.assign(true_label=NAMES[data.truth[review.row]]).to_csv("r.csv", index=False)
    result = svdjax.json(f"evaluate {source} t.csv:label --verified r.csv --review next.html")
    low, high = result["accuracy"]["low"], result["accuracy"]["high"]
    assert first["agreement"] < low < np.mean(predicted == data.truth) < high
    assert result["verified"] == 100 and Path("next.html").exists()


def test_several_columns_are_no_predictions(svdjax, data):
    pd.DataFrame({"a": data.truth, "b": data.truth, "y": data.given}).to_csv("t.csv", index=False)
    assert "one column of classes" in svdjax.error("evaluate t.csv:a,b t.csv:y")
