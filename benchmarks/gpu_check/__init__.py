"""The tests and the benchmark on a machine with a GPU and no network, in resumable parts."""
