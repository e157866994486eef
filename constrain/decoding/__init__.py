"""Per-request decoding: the cursor, logit masking, sampling and speculative drafts."""
