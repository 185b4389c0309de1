"""Harbor task folders: Terminal-Bench 2 and its kin."""
