import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time

import psycopg
import pytest

from berth.recorder.database import Database
from berth.sandbox.binaries import fetch_programs
from berth.sandbox.errors import SandboxUnavailable

_serial = itertools.count()


@pytest.fixture(scope="session")
def postgresql():
    """Makes an empty database on a real server, which listens only on a socket of its own, and returns the URL."""
    is_root = os.geteuid() == 0
    with pytest.MonkeyPatch.context() as patch:
        if is_root:  # PostgreSQL does not run as root, and no other user can read root's own cache.
            patch.setenv("XDG_CACHE_HOME", "/var/cache")
        try:
            programs = fetch_programs("postgresql-17", ["postgresql=17"], ["initdb", "postgres"], "PostgreSQL 17")
        except SandboxUnavailable as error:
            pytest.skip(str(error))
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory, "env": {}, "user": "nobody" if is_root else None}
        if is_root:
            shutil.chown(directory, "nobody")
        init = [programs / "initdb", "--pgdata=data", "--username=berth", "--auth=trust", "--no-sync", "-EUTF8"]
        done = subprocess.run(init, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        command = [programs / "postgres", "-Ddata", "-F", "--listen_addresses=", f"-k{directory}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
            try:
                with _connect(directory) as connection:

                    def create():
                        connection.execute(f"CREATE DATABASE {(name := f'history_{next(_serial)}')}")
                        return f"postgresql://berth@/{name}?host={directory}"

                    yield create
            finally:
                server.send_signal(signal.SIGQUIT)


def _connect(directory):
    deadline = time.monotonic() + 60
    while True:
        try:
            return psycopg.connect(host=directory, user="berth", dbname="postgres", autocommit=True)
        except psycopg.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.live)])
def database(request, tmp_path):
    where = str(tmp_path / "history.db") if request.param == "sqlite" else request.getfixturevalue("postgresql")()
    database = Database(where)
    database.migrate()
    yield database
    database.close()
