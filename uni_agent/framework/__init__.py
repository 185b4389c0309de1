"""All that imports verl. See docs/verl.md and docs/training.md."""
