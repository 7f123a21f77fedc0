"""What each operator computes: its algebra and, for the built-in ones, its backward rule.

Nothing here knows where it runs. The kernels, the jnp lowering and the merge across devices all
call the same methods.
"""
