"""The inputs that a model gets wrong: how common they are, what they share, and what it answers there."""
