"""Counts the FLOPs of a program that knows nothing of us."""
