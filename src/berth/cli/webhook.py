"""`berth webhook`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import check_namespace
from berth.cli.serving import HttpOption, LogFormat, LogFormatOption, start_serving
from berth.cli.settings import (
    AgentNodesOption,
    ContextOption,
    KubeconfigOption,
    LevelsOption,
    NodeSelectorOption,
    SchedulerNamesOption,
    read_settings,
)
from berth.model.errors import BadInput, located

if TYPE_CHECKING:
    from berth.webhook.certificate import CertificateFiles
    from berth.webhook.renewal import SecretName


def webhook(
    cert_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The server's certificate, as PEM.")] = None,
    key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its key. Both are read again when they change.")
    ] = None,
    cert_secret: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE/NAME", help="In place of the files: make and renew a certificate in this Secret."
        ),
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    levels: LevelsOption = None,
    node_selector: NodeSelectorOption = "",
    agent_nodes: AgentNodesOption = "",
    scheduler_names: SchedulerNamesOption = None,
    gke_gate: Annotated[bool, typer.Option("--gke-gate", help="The scheduler has this flag.")] = False,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen. Empty is everywhere.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="NUMBER", min=1, max=65535, help="The port to listen on.")] = 8443,
    api_port: Annotated[
        int | None, typer.Option(metavar="NUMBER", min=1, max=65535, help="Serve the aggregated API on this port.")
    ] = None,
    recorder_namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Write history's journal there, and call its recorder.")
    ] = None,
    # The API server gives up on a create after 34 seconds. The rest is for clocks that differ.
    reserve_for: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, help="How long a TPU worker ID waits for its pod to appear.")
    ] = 45,
    http: HttpOption = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Give pods their SKUs and TPU identities as they are created, and refuse mistakes, until stopped."""
    import asyncio

    from berth.serving.telemetry import Address
    from berth.webhook.server import Options, serve

    settings = replace(
        read_settings(levels, node_selector, scheduler_names, agent_nodes=agent_nodes), gke_gate=gke_gate
    )
    tls = _certificate(cert_file, key_file, cert_secret)
    namespace = recorder_namespace and check_namespace(recorder_namespace)
    options = Options(Address(host, port), api_port, tls, reserve_for, namespace, start_serving(http, log_format))
    asyncio.run(serve(kubeconfig, context, settings, options))


def _certificate(cert_file: Path | None, key_file: Path | None, secret: str | None) -> "CertificateFiles | SecretName":
    from berth.webhook.certificate import CertificateFiles, reloading_context
    from berth.webhook.renewal import parse_secret_name

    if cert_file and key_file and not secret:
        reloading_context(files := CertificateFiles(cert_file, key_file))  # To report a bad one before connecting.
        return files
    if secret and not (cert_file or key_file):
        with located("--cert-secret"):
            return parse_secret_name(secret)
    raise BadInput("the webhook needs one certificate; give either --cert-file and --key-file, or --cert-secret")
