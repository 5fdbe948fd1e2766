//! When recurring captures run.
