"""Answer resolution, and detection of values that the mask has distorted."""
