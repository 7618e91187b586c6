"""Statistics on results: accuracy, bootstrap comparison and rank correlation."""
