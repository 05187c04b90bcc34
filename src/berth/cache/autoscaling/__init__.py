"""What autoscalers must be told: which nodes to add, and which to keep."""
