"""A reply as a chain of segments: unconstrained text, markers and constrained parts."""
