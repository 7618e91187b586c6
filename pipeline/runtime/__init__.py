"""Process-level utilities: console output, signals, seeds, the cache directory, the launcher, start and exit."""
