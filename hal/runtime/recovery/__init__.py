"""Recovery from the loss of a device: a circuit breaker, and the supervisor that applies it."""
