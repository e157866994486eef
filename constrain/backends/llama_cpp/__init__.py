"""The llama.cpp backend, based on llama-cpp-python."""
