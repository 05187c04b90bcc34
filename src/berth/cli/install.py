"""`berth install` and `berth uninstall`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from berth.cli.cluster import check_namespace, on_cluster
from berth.cli.hints import Hints
from berth.cli.output import console
from berth.cli.settings import ContextOption, KubeconfigOption, read_settings
from berth.model.errors import BadInput, located

if TYPE_CHECKING:
    from berth.kube.api import Api
    from berth.translate.objects.core import Pod
    from berth.translate.objects.settings import Settings

_NO_IMAGE = "no image of Berth is published; build one from its Dockerfile, push it, and name it with --image"


def install(
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="Berth's image. None is published, so build one first.")
    ] = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NAME", help="A namespace for Berth alone.")
    ] = "berth-system",
    values: Annotated[
        list[Path] | None,
        typer.Option("--values", "-f", metavar="FILE", help="The chart's values, as YAML. Can be repeated."),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One value, as for Helm. Can be repeated.")
    ] = None,
    reset_values: Annotated[
        bool, typer.Option("--reset-values", help="Drop the values that earlier runs gave. By default they are kept.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the manifests. It needs no cluster.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until a scheduler leads and the webhook answers.")] = True,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait.")] = "5m",
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Check the cluster, then install or upgrade Berth on it."""
    from berth.install.readiness import wait_until_ready
    from berth.install.release import NO_IMAGE, Release, earlier_values, installed_in, installed_without_helm, preview
    from berth.model.quantity import parse_duration

    with located("--timeout"):
        patience = parse_duration(timeout)
    with located("--namespace"):
        if check_namespace(namespace) == "default":
            raise BadInput("the webhook passes over Berth's own namespace, so choose one that has no jobs")

    hints = Hints(kubeconfig, context)

    async def run(api: "Api") -> None:
        if await installed_without_helm(api):
            _fail("this cluster has a Berth that Helm did not install, as a sandbox does; use it, or remove it first")
        if (current := await installed_in(api)) not in (None, namespace):
            fix = hints.complete(f"give --namespace {current}, or run `berth uninstall` first")
            _fail(f"Berth is installed in {current}; {fix}")
        if earlier is None:
            _fail(f"cannot read the earlier values, so nothing was changed; see helm get values berth -n {namespace}")
        await _check_cluster(api, settings, hints)
        if current:
            await _check_agents_stay(api, manifests)
        await Release(api, kubeconfig, context, namespace).apply(earlier, flags)
        _say(f"Berth is installed in {namespace}." + (f" Waiting up to {timeout} for it to start." if wait else ""))
        if wait and (obstacle := await wait_until_ready(api, namespace, patience)):
            _fail(hints.complete(f"not ready after {timeout}: {obstacle}; see `kubectl -n {namespace} describe pods`"))

    with _value_flags(values or [], assignments or [], image) as flags, _helms_failure_reported():
        earlier = {} if dry_run or reset_values else earlier_values(kubeconfig, context, namespace)
        manifests = preview(namespace, earlier or {}, flags)
        settings = _settings_in(manifests)
        if dry_run:
            if NO_IMAGE in manifests:
                _say(f"berth: {_NO_IMAGE}. {NO_IMAGE} stands in for it")
            console().out(manifests, end="")
        elif NO_IMAGE in manifests:
            raise BadInput(_NO_IMAGE)
        else:
            on_cluster(kubeconfig, context, run)
            if wait:
                _say("Berth is ready.")


def uninstall(
    force: Annotated[bool, typer.Option("--force", help="Go ahead though workloads still name Berth.")] = False,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Remove Berth from the cluster. Running jobs and VirtualClusters stay."""
    from berth.install.dependents import dependents
    from berth.install.release import Release, installed_in
    from berth.install.removal import remove
    from berth.translate.objects.names import SCHEDULER

    async def run(api: "Api") -> None:
        if not (namespace := await installed_in(api)):
            return _say("Berth has no Helm release on this cluster, so there is nothing to remove.")
        release = Release(api, kubeconfig, context, namespace)
        values = await release.values()
        if left := await dependents(api, {SCHEDULER, *values["schedulerNames"]}, values["gkeGate"]):
            _say("These still name Berth. Their running pods would go on, but no new one would be scheduled:")
            console().out("\n".join(left))
            if not force:
                _fail("nothing was removed; end those or give them another scheduler, or add --force")
        if needy := await remove(release, values["agent"]["enabled"] and not values["agent"]["guardOnly"]):
            return _say(
                f"Berth has stopped scheduling, but its agent stays, or these pods could never end: {_named(needy)}. "
                "Run berth uninstall again once they have gone."
            )
        return _say(
            f"Berth is removed. Its VirtualClusters, their definition, its history and the namespace {namespace} stay. "
            f"So does the policy berth-term-{namespace}; keep it if you may install Berth again."
        )

    with _helms_failure_reported():
        on_cluster(kubeconfig, context, run)


def _settings_in(manifests: str) -> "Settings":
    """The scheduler's settings in these manifests. A bad value is better reported now than in its pod's log."""
    from berth.install.release import scheduler_flags

    flags = scheduler_flags(manifests)
    with located("the scheduler's flags"):
        return read_settings(
            dict(flags).get("--levels"),
            dict(flags).get("--node-selector", ""),
            [value for flag, value in flags if flag == "--scheduler-name"],
        )


async def _check_cluster(api: "Api", settings: "Settings", hints: Hints) -> None:
    from berth.install.doctor import preflight
    from berth.model.finding import Severity
    from berth.views.doctor import draw_findings

    findings, screen = await preflight(api, settings), console()
    for line in draw_findings(findings, hints.complete):
        screen.print(line, soft_wrap=True)
    if any(each.severity is Severity.ERROR for each in findings):
        _fail("nothing was installed; fix the errors above, and run this again")


async def _check_agents_stay(api: "Api", manifests: str) -> None:
    from berth.install.dependents import stranded_by
    from berth.install.release import agents_nodes

    if pods := await stranded_by(api, agents_nodes(manifests)):
        _fail(
            f"these values take the agent from pods that cannot end without it: {_named(pods)}; "
            "nothing was changed, so end those first"
        )


def _named(pods: "list[Pod]") -> str:
    from berth.install.checks.survey import some, title

    return some(map(title, pods))


@contextmanager
def _value_flags(files: list[Path], assignments: list[str], image: str | None) -> Iterator[list[str]]:
    """Helm's flags for the values. Helm runs twice, so it gets copies of the files: one may be a pipe."""
    from tempfile import TemporaryDirectory

    from berth.cli.files import read_text

    with TemporaryDirectory() as directory:
        copies = [Path(directory, f"values-{number}.yaml") for number, _ in enumerate(files, 1)]
        for file, copy in zip(files, copies, strict=True):
            copy.write_text(read_text(str(file), 2**20), encoding="utf-8")
        yield [
            *(f"--values={each}" for each in copies),
            *(f"--set={each}" for each in assignments),
            *([f"--set-literal=image={image}"] if image else []),
        ]


@contextmanager
def _helms_failure_reported() -> Iterator[None]:
    from berth.sandbox.chart import HelmError
    from berth.sandbox.errors import SandboxError

    try:
        yield
    except (HelmError, SandboxError) as error:
        _fail(str(error))


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _fail(text: str) -> NoReturn:
    _say(f"berth: {text}")
    raise typer.Exit(1)
