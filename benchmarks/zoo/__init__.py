"""Public models that no test uses, run through every feature on every backend."""
