"""What a submitted program receives and prints, with a real kubelet in between."""

import json

from tests.command import berth
from tests.node.image import IMAGE

SCRIPT = 'echo "rank $RANK"; echo "$0" "$1" "$A"; stat -f -c %T /dev/shm; sleep 1; printf unfinished; exit $RANK'


def test_arguments_arrive_as_typed_and_each_ranks_log_can_be_read(node):
    def run(*words):
        return berth(*words, "--kubeconfig", node.kubeconfig, "-n", node.namespace)

    options = "--nodes", 2, "--env", "A=$(RANK)", "--scheduler", "berth", "--dry-run", "--show-secrets", "-o", "json"
    printed = berth("submit", "t", "--image", IMAGE, *options, "--", "sh", "-c", SCRIPT, "$(RANK)", "$$(RANK) $$")
    job, _service, secret = json.loads(printed.stdout)["items"]
    job["spec"] |= {"backoffLimit": 2, "backoffLimitPerIndex": 0}  # So that rank 1's failure lets rank 0 finish.
    del job["spec"]["template"]["metadata"]["annotations"]["berth.dev/restart"]
    node.start_berth()
    node.apply(secret, job)

    followed = run("logs", "t", "-f")
    assert followed.stdout == "rank 0\n$(RANK) $$(RANK) $$ $(RANK)\ntmpfs\nunfinished\n", followed.stderr
    ended = run("wait", "t", "--timeout", "60")
    assert ended.returncode == 125
    assert "Rank 1: exit status 1" in ended.stdout
    assert run("logs", "t", "--rank", 1).stdout.startswith("rank 1\n")
    assert run("logs", "t", "--all-ranks", "--tail", 1).stdout == "[0] unfinished\n[1] unfinished\n"
    assert "choose from 0 to 1" in run("logs", "t", "--rank", 2).stderr
