"""A differential test of seeded random graphs. Run many with `python -m tests.random_graphs`."""
