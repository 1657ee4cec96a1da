"""Argument checks, the file format and the handling of replay buffers, shared by all algorithms."""
