"""Dynamic Resource Allocation: which devices there are, which are in use, and what pods that wait ask of them."""
