"""The kinds of kernel body."""
