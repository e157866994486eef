"""The mlx-lm backend."""
