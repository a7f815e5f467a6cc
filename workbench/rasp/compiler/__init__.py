"""From a program to a transformer: tables, then a head per selector and an MLP lookup per variable."""
