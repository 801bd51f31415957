"""`submit` and `run_async`: one queue for each device, with priorities, deadlines and batching."""
