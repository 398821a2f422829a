"""The cost benchmark, on generated traffic."""

import json

import genai_prices
import pytest

from benchmarks.cost.__main__ import main
from benchmarks.cost.provider import MODELS


def test_a_replay_shows_what_caching_saves_and_what_compaction_forgets(tmp_path):
    path = tmp_path / "cost.json"
    common = ["--quick", "--provider", "anthropic", "--save", "--results", str(path)]
    main([*common, "--side", "no-compaction"])
    main([*common, "--side", "ours", "--policy", "cache_prompts=False", "trigger_tokens=30_000"])

    saved = json.loads(path.read_text())
    whole, compacted = (side["anthropic"]["generated"] for side in saved.values())
    assert whole["steps"] == compacted["steps"] == 20
    assert whole["step_input_read"] > 0.7 * whole["step_input"]
    assert "short_steps" not in whole
    assert compacted["short_steps"] > 0
    assert compacted["step_input"] < whole["step_input"]
    # Without the cache, nearly all of the bill is input, at the price that the table now has.
    thousand, model = genai_prices.Usage(input_tokens=1_000), MODELS["anthropic"]
    price = genai_prices.calc_price(thousand, model, provider_id="anthropic").total_price / 1_000
    steps_dollars = compacted["dollars"] - compacted["summary_dollars"]
    assert 0 < steps_dollars == pytest.approx(compacted["step_input"] * float(price), rel=0.02)
    assert f"| no-compaction | {model} |" in path.with_suffix(".md").read_text()
