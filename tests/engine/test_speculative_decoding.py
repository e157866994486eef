"""Draft proposals and draft lengths under simulated hardware costs."""

import json
import pickle
import random
import weakref

import pytest

import constrain
from constrain.backends.drivers import settings_registry
from constrain.engine.cost_model import MeasuredCostModel
from support.scripted_model import (
    LENIENT_OPTIONS,
    ScriptedModel,
    create_logits_function,
    get_last_user_text,
)

NO_DRAFT = constrain.PromptLookup(max_tokens=0)
VENUE_TYPES = ["pub", "coffee shop", "restaurant"]
FIELDS = {
    "name": {"type": "string"},
    "kind": {"enum": VENUE_TYPES},
    "is_open": {"type": ["boolean", "null"]},
    "area": {"enum": ["riverside", "centre", None]},
}
VENUE_SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
GPU_COSTS = (0.001, 0.000002)
CPU_COSTS = (0.015, 0.007)


def create_extraction_model():
    def generate_answer(prompt):
        name, _, venue_type = get_last_user_text(prompt).removesuffix(".").partition(" is a ")
        return json.dumps({"name": name, "kind": venue_type, "is_open": None, "area": None})

    return ScriptedModel(create_logits_function(generate_answer))


def create_chats(count):
    rng = random.Random(0)
    names = ("".join(rng.choices("bcdfghjklm", k=8)).title() for _ in range(count))
    texts = (f"{name} Arms is a {rng.choice(VENUE_TYPES)}." for name in names)
    return [[{"role": "user", "content": text}] for text in texts]


class SlowProposalCostModel(MeasuredCostModel):
    """The measuring cost model, with `proposal_seconds` added to each proposal."""

    def __init__(self, proposal_seconds):
        super().__init__()
        self._added_seconds = proposal_seconds

    def record_proposal_duration(self, proposal_count, seconds):
        super().record_proposal_duration(proposal_count, seconds + self._added_seconds)


def simulate_hardware(llm, forward_pass_seconds, token_seconds, proposal_seconds=0.0):
    """Make `llm` measure its costs on a simulated clock, and return that clock."""
    settings = settings_registry.get_settings(llm)
    settings.cost_model = SlowProposalCostModel(proposal_seconds)
    model = weakref.proxy(llm)
    settings.clock = lambda: (
        forward_pass_seconds * model.forward_pass_count + token_seconds * model.computed_token_count
    )
    return settings.clock


def generate_venues(llm, prompts, **options):
    return [
        constrain.generate(llm, VENUE_SCHEMA, prompt, temperature=0, **options)
        for prompt in prompts
    ]


def test_likely_values_reduces_forward_passes_without_changing_output():
    llm = create_extraction_model()
    baseline_results = generate_venues(create_extraction_model(), create_chats(12), draft=NO_DRAFT)
    generate_venues(llm, create_chats(12)[:6], draft=constrain.LikelyValues())
    llm.forward_pass_count = 0
    drafted_results = generate_venues(llm, create_chats(12)[6:], draft=constrain.LikelyValues())
    assert [result.text for result in drafted_results] == [
        result.text for result in baseline_results[6:]
    ]
    # One forward pass yields the name's first letter, and one verifies the remaining draft.
    assert llm.forward_pass_count <= 6 * 3


@pytest.mark.parametrize("seed", range(8))
def test_seeded_output_is_independent_of_draft(seed):
    llm = ScriptedModel()
    options = {"seed": seed, "max_tokens": 90, **LENIENT_OPTIONS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("constrain.engine.output_processor.warn_closed_early", lambda: None)
        texts = {
            constrain.generate(llm, VENUE_SCHEMA, create_chats(1)[0], draft=draft, **options).text
            for draft in (NO_DRAFT, constrain.LikelyValues(), constrain.LikelyValues())
        }
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("costs", "max_ratio"), [(GPU_COSTS, 0.35), (CPU_COSTS, 0.9)], ids=["gpu", "cpu"]
)
def test_default_drafting_reduces_latency(costs, max_ratio):
    def measure_seconds(**options):
        llm = create_extraction_model()
        clock = simulate_hardware(llm, *costs)
        generate_venues(llm, create_chats(12), **options)
        return clock()

    assert measure_seconds() < max_ratio * measure_seconds(draft=NO_DRAFT)


def test_drafts_are_longer_when_tokens_are_cheaper():
    def count_rejected_tokens(costs):
        llm = ScriptedModel()
        simulate_hardware(llm, *costs)
        letters = constrain.regex("[a-h]{200}")
        result = constrain.generate(llm, letters, "Go.", temperature=0, on_spoiled="keep")
        return result.drafted_token_count - result.accepted_token_count

    assert count_rejected_tokens(GPU_COSTS) > 10 * max(count_rejected_tokens(CPU_COSTS), 1)


def test_drafting_stops_when_proposal_is_slower_than_forward_pass():
    llm = create_extraction_model()
    simulate_hardware(llm, forward_pass_seconds=0.0002, token_seconds=0, proposal_seconds=0.1)
    *_, last_result = generate_venues(llm, create_chats(12))
    assert last_result.drafted_token_count == 0


def test_acceptance_statistics_store_no_free_text():
    llm = create_extraction_model()
    generate_venues(
        llm, [[{"role": "user", "content": "QXZ is a pub."}]] * 3, draft=constrain.LikelyValues()
    )
    statistics = settings_registry.get_settings(llm).acceptance_statistics
    outcomes = {outcome for weights in statistics._weights.values() for outcome in weights}
    assert outcomes and outcomes.isdisjoint(b"QXZ")
    assert b"QXZ" not in pickle.dumps(statistics)
