"""Decides which backend runs each operator, and cuts the graph into partitions."""
