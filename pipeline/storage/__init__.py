"""Every stored format, with its version and its migrations."""
