"""Every comparison of how fast methods learn, each made by `adaroll_jax.compare`."""
