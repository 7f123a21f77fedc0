"""The jnp lowerings: what runs wherever the kernels do not."""
