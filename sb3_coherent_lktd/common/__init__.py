"""Argument checks and the file format, shared by all algorithms."""
