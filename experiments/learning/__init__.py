"""The comparisons of docs/strategies.md, each made by `adaroll_jax.compare`."""
