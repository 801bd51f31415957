"""Remote procedure calls to an object in a child process, with arrays in shared memory."""
