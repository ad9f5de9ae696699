"""Why the GPU waits. `sampler` gathers a recording, and the rest is arithmetic on it."""
