"""Identify the version of the code that produced a result."""

import functools
import hashlib
from pathlib import Path


@functools.cache
def code_stamp() -> str:
    """Return a hash of the package's source. Unlike a commit hash, it also identifies an installed or an edited copy."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in files).encode()).hexdigest()[:10]
