"""The training loop and its parts: batches, loss, schedules, optimizers, scoring and executors."""
