"""Trained networks in the formats that users deploy."""
