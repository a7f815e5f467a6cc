"""Measurements of a counting model: its region code, attention, bias tokens and values."""
