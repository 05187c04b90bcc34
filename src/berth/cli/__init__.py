"""The `berth` command.

Each command imports what it needs when it runs, so that `berth --help` stays quick.
"""

import gc
import sys

import typer

from berth.cli import (
    agent,
    dashboard,
    doctor,
    history,
    importing,
    install,
    plan,
    ray,
    recorder,
    sandbox,
    scheduler,
    simulate,
    status,
    topo,
    webhook,
)
from berth.cli.jobs import manage, submit, terminal
from berth.cli.jobs.options import WithProgram
from berth.cli.output import escaping_controls
from berth.model.errors import BadInput

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(plan.plan)
app.command()(simulate.simulate)
app.command()(topo.topo)
app.command(cls=WithProgram)(submit.submit)
app.command(cls=WithProgram)(terminal.shell)
app.command("list")(manage.list_jobs)
app.command()(manage.explain)
app.command()(manage.logs)
app.command("exec", cls=WithProgram)(terminal.exec_in_job)
app.command()(manage.wait)
app.command()(manage.delete)
app.command()(history.history)
app.command()(history.usage)
app.command()(status.status)
app.command()(dashboard.dashboard)
app.command()(doctor.doctor)
app.command()(install.install)
app.command()(install.uninstall)
app.command()(scheduler.scheduler)
app.command()(webhook.webhook)
app.command()(recorder.recorder)
app.command()(agent.agent)
app.add_typer(ray.app, name="ray")
app.add_typer(importing.app, name="import")
app.add_typer(sandbox.app, name="sandbox")


@app.callback()
def berth() -> None:
    """Place whole jobs on GPUs that are close together."""


def main() -> None:
    gc.set_threshold(20_000)  # By default Python would go through all of a large cluster's objects again and again.
    with escaping_controls():
        try:
            app(prog_name="berth")
        except BadInput as error:
            print(f"berth: {error}", file=sys.stderr)
            sys.exit(2)
        finally:
            gc.freeze()  # Or collecting what was imported takes a sixth of a short command's time.
