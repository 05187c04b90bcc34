"""SQLite or PostgreSQL, and the little in which they differ."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Table, create_engine, event, exc, make_url
from sqlalchemy.dialects import postgresql, sqlite

from berth.model.errors import BadInput

_CONNECT_SECONDS = 10


class DatabaseError(Exception):
    """In the database's own words, on one line."""


class Database:
    """Making one connects to nothing."""

    def __init__(self, where: str) -> None:
        url = _read_url(where)
        self._is_sqlite = url.drivername == "sqlite"
        self.title = url.database if self._is_sqlite else f"PostgreSQL at {url.host or 'its socket'}"
        # A server that has gone from the network would otherwise be waited for without end.
        patience = {"connect_timeout": _CONNECT_SECONDS, "tcp_user_timeout": 3000 * _CONNECT_SECONDS}
        self._engine = create_engine(url, pool_pre_ping=True, connect_args={} if self._is_sqlite else patience)
        if self._is_sqlite:
            event.listen(self._engine, "connect", _set_up_sqlite)

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        with self.writing() as connection:
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise DatabaseError(f"{self.title} was written by a later release; upgrade Berth again") from None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._transaction("BEGIN IMMEDIATE" if self._is_sqlite else None) as connection:
            yield connection

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """From one snapshot, or a run that ends between two statements would be counted by both or by neither."""
        with self._transaction(
            "BEGIN" if self._is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
        ) as connection:
            yield connection

    def insert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        """One that can say what to do on a conflict."""
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, first: str | None) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                if first:
                    connection.exec_driver_sql(first)
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            raise DatabaseError(f"{self.title}: {cause}") from None


def _read_url(where: str) -> URL:
    where = where.strip()  # A Secret that was made from a file often ends with a newline.
    if where and "://" not in where and "=" not in where:
        return URL.create("sqlite", database=where)
    try:
        url = make_url(where)
    except (exc.ArgumentError, ValueError):
        url = None
    if not url or url.get_backend_name() not in ("postgresql", "postgres"):
        # It is not quoted, since it may hold a password.
        raise BadInput("give an SQLite file's path, or a URL like postgresql://user:password@host/database")
    return url.set(drivername="postgresql+psycopg")


def _set_up_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver's own transactions begin only at the first write.
    connection.execute("PRAGMA journal_mode=WAL")  # Then a long report holds up no write.
    connection.execute("PRAGMA journal_size_limit=67108864")
