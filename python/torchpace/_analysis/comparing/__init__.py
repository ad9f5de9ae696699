"""The parts of a comparison: the runs' pace and noise, and whether they did the same work."""
