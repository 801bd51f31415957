"""The host's side of plugins: discovery, loading, health and hints."""
