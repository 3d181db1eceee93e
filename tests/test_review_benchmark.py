import json

from experiments import review
from experiments.common import harness


def test_verified_rows_are_measured_beside_their_baselines(tmp_path):
    harness.main(
        "review", review.PRESETS, review.run, review.render_results, ["quick", f"--out={tmp_path}"]
    )
    results = json.loads((tmp_path / "review.json").read_text())["results"]
    (scores,) = results["curves"]["digits"]["30"]
    assert scores["svdjax"] > max(scores[name] for name in review.BASELINES) + 5
    assert results["intervals"][0]["random"][1] < results["intervals"][0]["random, by counting"][1]
    assert results["selections"]["digits"][0]["20 offered"][0] > 90
    assert (tmp_path / "verified-rows.png").exists()
