"""The slow imports, done once in the server that `tests.command` forks from.

Leave out any module that registers a metric, or every program would serve it.
"""

import gc
from importlib import import_module

for name in (
    "aiohttp.web",
    "berth.cli",
    "berth.kube.api",
    "berth.plan.planner",
    "berth.serving.certificates",
    "charset_normalizer",
    "prometheus_client",
    "pydantic",  # Typer imports it as it reads the options.
    "pytest",  # Each fork imports the parent's main script.
    "rich.table",
    "tests.command",
):
    import_module(name)

# Otherwise each fork's collector would write to all these objects, and so copy their pages.
gc.freeze()
