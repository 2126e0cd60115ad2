"""The `adaroll` command. Each subcommand is a module, whose docstring is its help.

Each imports what it needs inside `run`, so that --help does not wait for JAX.
"""
