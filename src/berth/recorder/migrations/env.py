"""Alembic runs this file, inside the transaction that `database.migrate` has begun."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="berth_schema_version")
context.run_migrations()
