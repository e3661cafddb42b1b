"""Modules, contexts, paths and errors: what every other package builds on."""
