"""Checks of what users pass: options, values in arrays, and labels."""
