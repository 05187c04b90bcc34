"""What the scheduler does for the Jobs that `berth submit` makes."""
