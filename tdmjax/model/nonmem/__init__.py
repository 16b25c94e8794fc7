"""NONMEM control streams, read into model files."""
