"""Linear probes: the data they see, their fits, their scores and controls, and a scikit-learn face."""
