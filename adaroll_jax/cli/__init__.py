"""The `adaroll` command, one file a subcommand."""
