"""Makes a model ready for an engine once, in a process of its own, and keeps the result."""
