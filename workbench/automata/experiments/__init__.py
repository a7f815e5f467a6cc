"""Models of known mechanism, and the calibration of the diagnosis on them."""
