"""Real multi-process JAX jobs on CPU whose step time and faults are known. See README.md."""
