"""The sections of the report on algebra and on constructions."""
