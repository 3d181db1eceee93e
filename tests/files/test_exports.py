"""The same votes, as each annotation tool exports them."""

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from svdjax import files

VOTES = [[("ann", "cat"), ("bob", "dog")], [("bob", "dog")], [("ann", "cat"), ("cy", "cat")]]
SIZES = [0.5, 1.5, 2.5]
LONG = pd.DataFrame(
    {"id": 7 - row, "size": SIZES[row], "annotator": who, "label": label}
    for row, votes in enumerate(VOTES)
    for who, label in votes
)


def check_votes(features, labels, **options):
    rows = files.read_examples(features, labels, **options)
    given = rows.labels
    entries = zip(given.rows, given.annotators, (given.names[k] for k in given.codes), strict=True)
    assert sorted(entries) == [(row, *vote) for row, votes in enumerate(VOTES) for vote in votes]
    assert rows.features[:, 0].tolist() == SIZES and rows.feature_names[0].endswith("size")
    return rows


def make_annotation(who, *labels, **extra):
    result = [{"from_name": "animal", "type": "choices", "value": {"choices": labels}}]
    return {"completed_by": {"id": 1, "email": who}, "result": result, **extra}


def test_a_row_for_each_vote_with_the_features_repeated():
    LONG.sort_values("annotator").sort_values("id", ascending=False).to_csv("t.csv", index=False)
    assert check_votes("t.csv", "t.csv").details["id"].tolist() == ["7", "6", "5"]
    LONG.drop(columns="id").rename(columns={"annotator": "who"}).to_csv("t.csv", index=False)
    check_votes("t.csv", "t.csv", annotator="who")
    LONG.assign(seconds=[0.1, 0.2, 0.3, 0.4, 0.5]).to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match="id '7' differ in their features"):
        files.read_examples("t.csv", "t.csv")


def test_mechanical_turk_with_a_rejected_assignment():
    rejected = LONG[:1].assign(annotator="spammer", AssignmentStatus="Rejected")
    table = pd.concat([rejected, LONG.assign(AssignmentStatus="Approved")])
    names = {"id": "HITId", "size": "Input.size", "annotator": "WorkerId", "label": "Answer.label"}
    header, body = table.rename(columns=names).to_csv(index=False).split("\n", 1)
    Path("t.csv").write_text(f"{header},Approve,Reject\n{body}")
    check_votes("t.csv:Input.*", "t.csv:Answer.label", where=["AssignmentStatus=Approved"])


@pytest.mark.parametrize(
    "features, labels", [("t.json", "t.json"), ("t.json:data.size", "t.json:animal")]
)
def test_label_studio_json(features, labels):
    cancelled = make_annotation("dee", "owl", was_cancelled=True)
    tasks = [
        {
            "id": row,
            "data": {"size": size},
            "annotations": [*(make_annotation(*v) for v in votes), cancelled],
        }
        for row, (size, votes) in enumerate(zip(SIZES, VOTES, strict=True))
    ]
    Path("t.json").write_text(json.dumps(tasks))
    check_votes(features, labels)


def test_several_choices_of_one_annotator_are_candidates():
    choices = [["cat", "dog"], ["dog"], []]
    tasks = [
        {"data": {"size": size}, "annotations": [make_annotation("ann", *item)]}
        for size, item in zip(SIZES, choices, strict=True)
    ]
    Path("full.json").write_text(json.dumps(tasks))
    flat = pd.DataFrame({"size": SIZES, "label": [{"choices": choices[0]}, "dog", None]})
    flat.to_json("min.json", orient="records")
    flat.assign(label=[json.dumps(flat.label[0]), "dog", None]).to_csv("t.csv", index=False)
    for name in "full.json", "min.json", "t.csv":
        labels = files.read_examples(name, name).labels
        assert labels.annotators is None
        assert labels.encoded(labels.classes()).tolist() == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize("layout", ["structs", "suffixes", "lists", "nested"])
def test_argilla_responses_without_those_discarded(layout):
    discarded = {"user_id": "dee", "value": "owl", "status": "discarded"}
    responses = [
        [
            *({"user_id": who, "value": label, "status": "submitted"} for who, label in votes),
            discarded,
        ]
        for votes in VOTES
    ]
    lists = {key: [[item[key] for item in row] for row in responses] for key in discarded}
    columns = {
        "structs": {"label": responses},
        "suffixes": {
            "label.responses": lists["value"],
            "label.responses.users": lists["user_id"],
            "label.responses.status": lists["status"],
            "label.suggestion": ["cat"] * 3,
        },
        "lists": {"label": pa.table(lists).to_struct_array()},
        "nested": {"responses": [{"label": row} for row in responses]},
    }
    pq.write_table(pa.table({"size": SIZES, **columns[layout]}), "t.parquet")
    check_votes("t.parquet", "t.parquet")


def test_minus_one_is_an_abstention_unless_annotators_agree_on_it():
    rows = range(90)
    shifted = {
        name: [(row + k * (row // 3)) % 3 - 1 for row in rows] for k, name in enumerate("ab")
    }
    pd.DataFrame({"size": 0.5, **shifted}).to_csv("t.csv", index=False)
    assert files.read_examples("t.csv:size", "t.csv:a,b").labels.classes() == ("0", "1")
    pd.DataFrame({"size": 0.5, "a": shifted["a"], "b": shifted["a"]}).to_csv("t.csv", index=False)
    labels = files.read_examples("t.csv:size", "t.csv:a,b").labels
    with pytest.raises(ValueError, match="agree on -1"):
        labels.classes()
    assert len(labels.match_classes(["-1", "0", "1"]).rows) == 180
    assert len(labels.match_classes(["0", "1"]).rows) == 120
