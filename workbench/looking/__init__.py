"""A model on one input: as a result, and as a notebook widget."""
