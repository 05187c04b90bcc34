"""Every decision, as a pure function of the facts that it has been given."""
