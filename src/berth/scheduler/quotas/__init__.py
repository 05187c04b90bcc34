"""Keeps gangs from splitting a ResourceQuota so that none of them has all its pods."""
