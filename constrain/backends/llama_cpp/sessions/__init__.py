"""Sessions on llama.cpp contexts, and the per-model resources that they use."""
