"""Files on disk: hashing, atomic writes, output path checks and the cache's record store."""
