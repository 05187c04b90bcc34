"""The commands that only read a cluster start without the scheduler's heavy parts."""

from tests.build import job
from tests.command import berth


def test_list_imports_neither_numpy_nor_the_engine(stub_api, monkeypatch):
    stub_api.objects = [job("train", 2)]
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    done = berth("list")

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "train" in done.stdout
    assert "berth.client.jobs" in imported
    assert not imported & {"numpy", "berth.engine", "sqlalchemy", "kubernetes_asyncio", "charset_normalizer"}
