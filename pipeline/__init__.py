"""Neural architecture search that evolves blocks over a shared weight bank."""

import os

# An OpenMP thread spins while it waits for the others. With GNU's 300,000 spins it takes the core that they need,
# whenever another program is busy. The count is read once, when PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
