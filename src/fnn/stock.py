"""The switch behind `fnn.ops.plain`, which the losses obey too."""

import jax

# JAX adds it to the key of each of its caches, so that no trace is reused across a change.
only_stock_primitives = jax.make_user_context(False)
