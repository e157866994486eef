"""Resolution, download and conversion of model files."""
