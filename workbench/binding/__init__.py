"""Symbol binding."""
