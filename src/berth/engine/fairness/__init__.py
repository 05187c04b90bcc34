"""Who goes first among those who borrow: departments, their limits, and fair share over time."""
