"""One training loop for every study, run folders, and sweeps."""
