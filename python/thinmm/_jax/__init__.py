"""thinmm inside JAX's transformations. Imported only once JAX has been."""
