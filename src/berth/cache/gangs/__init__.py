"""Gangs over time: as they gather, lose members, and gain optional ones."""
