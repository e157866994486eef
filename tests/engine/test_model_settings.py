"""Per-model settings that persist across calls."""

import asyncio

import pytest

import constrain
from support.scripted_model import VOCABULARY, ScriptedModel


@pytest.mark.parametrize("batch_size", [3, 24])
async def test_batch_size_limits_concurrent_calls_per_forward_pass(batch_size):
    model = ScriptedModel()
    constrain.set_batch_size(model, batch_size)
    calls = [
        constrain.agenerate(
            model, None, f"{index}", max_tokens=200, banned_tokens=VOCABULARY.end_tokens
        )
        for index in range(30)
    ]
    await asyncio.gather(*calls)
    assert model.peak_batch_size == batch_size
