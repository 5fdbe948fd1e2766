//! When a slowdown is worth a capture.
