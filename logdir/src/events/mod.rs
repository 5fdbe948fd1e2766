//! Reads the events of an XSpace file.
