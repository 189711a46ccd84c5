"""Read datasets in place. `boxes` and `masks` share the modules here. None imports torch."""
