"""Alembic's scripts, which bring any earlier release's database up to date."""
