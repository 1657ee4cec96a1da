"""Tables of past decisions: reading them, measuring a policy's gain on them, and giving advice in the table's own terms."""
