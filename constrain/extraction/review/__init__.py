"""Review, correction and export of an extraction output. This package never loads a model."""
