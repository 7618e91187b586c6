"""Retraining, baselines and the audit, as resumable tasks. No MLflow."""
