"""From what probes saw inside a loader to its stages, and to what other settings would give."""
