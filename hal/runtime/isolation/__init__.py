"""`isolate=True`: an engine whose drivers run in a child process."""
