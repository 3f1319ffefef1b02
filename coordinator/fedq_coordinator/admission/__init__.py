"""Asking the sites, and deciding whether a run may start."""
