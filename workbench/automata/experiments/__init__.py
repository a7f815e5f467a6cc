"""The experiments on trained models: calibration of the diagnosis, and the four questions of the paper."""
