"""A static proof that a graph computes each row of a batch independently of the other rows."""
