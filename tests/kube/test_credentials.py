"""A kubeconfig means what it does to kubectl."""

import asyncio
import json
import os

import pytest

from berth.kube.credentials import default_namespace, load_credentials
from berth.model.errors import BadInput

SERVER = "https://127.0.0.1:1"


def load(tmp_path, user):
    entries = {"context": {"cluster": "x", "user": "x"}, "cluster": {"server": SERVER}, "user": user}
    document = {f"{kind}s": [{"name": "x", kind: entry}] for kind, entry in entries.items()}
    (tmp_path / "config").write_text(json.dumps(document))
    return asyncio.run(load_credentials(tmp_path / "config", "x"))


def test_a_users_entry_cannot_name_the_server(tmp_path):
    assert load(tmp_path, {"token": "t", "server": "https://127.0.0.1:2"}).server == SERVER


def test_a_missing_key_file_is_named_even_with_no_certificate(tmp_path):
    with pytest.raises(BadInput, match=r"absent\.pem"):
        load(tmp_path, {"client-key": "absent.pem"})


def test_the_first_of_several_files_chooses_the_context_and_its_namespace(tmp_path, monkeypatch):
    for name, port in ("first", 1), ("second", 2):
        document = {
            "clusters": [{"name": name, "cluster": {"server": f"https://127.0.0.1:{port}"}}],
            "contexts": [{"name": name, "context": {"cluster": name, "namespace": f"of-{name}"}}],
            "current-context": name,
        }
        (tmp_path / name).write_text(json.dumps(document))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("absent", "first", "second")))
    assert asyncio.run(load_credentials(None, None)).server == SERVER
    assert (default_namespace(None, None), default_namespace(None, "second")) == ("of-first", "of-second")


def test_a_utf16_file_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "config").write_text("kind: Config", encoding="utf-16")
    with pytest.raises(BadInput, match="save it as UTF-8"):
        asyncio.run(load_credentials(tmp_path / "config", None))
