"""Run constrained beam search.  Usage: python transformers_model.py [REPOSITORY]"""

import sys

import constrain

pipeline = constrain.load(*sys.argv[1:], backend="transformers")
messages = [{"role": "user", "content": "What colour is a ripe banana? Answer in one word."}]

# Beam search does not support answer resolution.
with constrain.activate(pipeline, constrain.choice(["Red", "Yellow", "Blue"]), answer_first=False):
    outputs = pipeline(messages, max_new_tokens=8, num_beams=2, do_sample=False)
print(outputs[0]["generated_text"][-1]["content"])
