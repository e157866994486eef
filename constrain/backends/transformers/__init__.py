"""The Hugging Face transformers backend."""
