"""The reduce, scan and top-k primitives, and everything that JAX's transformations need of them."""
