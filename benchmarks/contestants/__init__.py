"""A `Contestant` for each library. `train` takes some steps, waits, and returns their number."""
