"""The `fnn` command: configs, run folders, and the commands on them."""
