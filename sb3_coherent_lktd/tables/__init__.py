"""Tables of past decisions: reading them, measuring what a policy gains on them, and advice in their own words."""
