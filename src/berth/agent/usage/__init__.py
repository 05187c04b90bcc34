"""What each pod does with its GPUs: the watchdog of shares, the report of idle pods, and the metrics."""
