"""Writes ResourceClaims: Berth's own, and those that pods have on any other DRA driver's devices."""
