"""From readings of memory to leaks and advice."""
