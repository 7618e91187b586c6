"""In-memory records of searches, trainings and their results. No torch."""
