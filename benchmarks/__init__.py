"""Our speed beside a peer, as a ratio measured in one process."""
