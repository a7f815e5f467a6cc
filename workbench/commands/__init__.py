"""The commands that serve every study."""
