"""The public functions: they check arguments, fit operators to arrays and bind a primitive."""
