"""`berth doctor`."""

import typer

from berth.cli.cluster import on_cluster
from berth.cli.hints import Hints
from berth.cli.output import Output, OutputOption, console, print_json
from berth.cli.settings import ContextOption, KubeconfigOption


def doctor(
    output: OutputOption = Output.TEXT, kubeconfig: KubeconfigOption = None, context: ContextOption = None
) -> None:
    """Check Berth and its cluster, and say how to fix what is wrong. It changes nothing.

    Exits with 1 if it finds an error, and with 0 if it finds only warnings.
    """
    from berth.install.doctor import examine
    from berth.model.finding import Severity
    from berth.views.doctor import draw_findings

    findings = on_cluster(kubeconfig, context, examine)
    if output is Output.JSON:
        print_json({"findings": findings})
    else:
        screen = console()
        for line in draw_findings(findings, Hints(kubeconfig, context).complete):
            screen.print(line, soft_wrap=True)
    raise typer.Exit(int(any(finding.severity is Severity.ERROR for finding in findings)))
