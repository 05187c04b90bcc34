"""What every server of Berth has: probes, metrics, logs and certificates."""
