"""One module per subcommand. Each defines `run_command`, and is imported only when invoked."""
