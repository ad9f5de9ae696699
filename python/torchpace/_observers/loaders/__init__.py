"""Sees inside every DataLoader, in this process and in its workers."""
