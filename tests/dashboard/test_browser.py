"""Each view in a real browser, on a real control plane. The tests are steps, in order."""

import csv
import http.client
import json
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from berth.model.quantity import format_time
from berth.sandbox.control_plane import free_ports
from tests.accounts import account
from tests.build import SUBBLOCK, cell, job, pod, team, window
from tests.live import bound

VIEWS = "/", "/nodes/a100-0", "/teams", "/jobs", "/calendar", "/usage", "/usage?period=last-month", "/fit"
SCRIPT = "<img src=x onerror=alert(1)>"
H100 = {"gpu_type": "H100", "max_runtime": "3h"}


@pytest.fixture(scope="module")
def admin(site, dashboard):
    """Its tab is open before Berth starts."""
    return dashboard(site.kubeconfig)


@pytest.fixture(scope="module")
def busy(site, admin):
    """Vision uses half of its 32 GPUs. Speech borrows all the other H100s, in its namespace, which this returns."""
    other, tomorrow = site.new_namespace(), time.time() + 86400
    booking = cell(8, **{"from": format_time(tomorrow), "until": format_time(tomorrow + 7200)})
    site.start_webhook(with_reports=True)
    site.start_recorder()
    site.start_berth()
    site.apply(
        team("research", namespaces=[other + "-none"], borrowing={"limits": {"H100": 500}}),
        team("vision", cell(32, "subblock"), booking, namespaces=[site.namespace], parent="research"),
        team("speech", cell(8, gpuType="MI300X"), namespaces=[other]),
        window("firmware", format_time(tomorrow), every="7d", **{SUBBLOCK: "b2"}),
        job("train", 2, 8, **H100),
    )
    site.wait(lambda: len(bound(site)) == 2)
    site.apply(job("moonshot", 14, 8, namespace=other, **H100), pod("share", gpu_memory="10Gi", gpu_type="A100"))
    site.wait(lambda: len(bound(site, namespace=other)) == 14)
    site.apply(job("wide", 8, 8, **H100))
    return other


@pytest.fixture(scope="module")
def tenant(site, busy, dashboard, tmp_path_factory):
    return dashboard(account(site, tmp_path_factory.mktemp("account"), "ada", "view"))


@pytest.fixture(params=["admin", "tenant"])
def user(request, busy):
    return request.getfixturevalue(request.param)


def test_an_empty_cluster_says_what_to_do_and_fills_in_by_itself(admin, request):
    main = admin.open("/jobs")
    expect(main).to_contain_text("Berth is not running in this cluster")
    expect(main).to_contain_text("There are no jobs")
    expect(main.locator(".empty code")).to_contain_text("berth submit")
    request.getfixturevalue("busy")
    expect(admin.job("train")).to_contain_text("Running")
    expect(main).not_to_contain_text("not running")


def test_the_map_shows_every_gpu_by_team_and_by_standing(user):
    main = user.open("/")
    gpus = main.locator(".node .gpu")
    expect(gpus.and_(main.get_by_title("speech, borrowing"))).to_have_count(112)
    expect(gpus.and_(main.get_by_title("vision, guaranteed"))).to_have_text(["V"] * 16)
    expect(gpus).to_have_count(132)
    expect(main.locator("h3")).to_contain_text(["block a", "subblock a1", "subblock a2", "block b"])
    expect(user.row("A100")).to_contain_text(re.compile(r"3 of 4.*1 . 3 in one node", re.DOTALL))
    main.get_by_role("link", name="By standing").click()
    expect(main.locator(".node .gpu.borrowing.striped")).to_have_count(113)  # With the share.
    main.get_by_role("link", name="a100-0").click()
    expect(user.row("vision")).to_contain_text("10 GiB of 40 GiB")
    expect(main.locator(".links tbody tr").first.locator("td")).to_have_text(["", "PHB", "NV12", "PHB"])
    expect(main.get_by_role("link", name="share")).to_be_visible()


def test_teams_show_what_is_guaranteed_used_lent_and_borrowed(user):
    main = user.open("/teams")

    def amounts(name):
        own = main.locator("tbody", has=user.page.locator("th", has_text=name))
        return own.locator("tr:has(.type:has-text('H100'))").locator("td.n:not([rowspan])")

    expect(amounts("vision")).to_have_text(["32", "16", "16", "0"])
    expect(amounts("research")).to_have_text(["32", "16", "16", "0"])
    expect(amounts("speech")).to_have_text(["0", "0", "0", "112"])
    # Once 64 GPUs are held for the job that waits, the department is 48 beyond its guarantees.
    limit = re.compile(r"research\s+Borrowing limit: 500 H100, (0|48) used or held")
    expect(main.locator("th:has(.limit)")).to_have_text([limit])
    expect(main.get_by_role("status")).to_contain_text(re.compile(r"speech:\s+8 MI300X is short of 8 GPUs"))


def test_jobs_are_searched_filtered_and_sorted(user, tenant):
    main, others = user.open("/jobs?sort=devices"), ["moonshot"] * (user is not tenant)
    names = main.locator("tbody th a")
    expect(names).to_have_text([*others, "wide", "train", "share"])
    main.get_by_role("link", name="Name").click()
    expect(names).to_have_text([*others, "share", "train", "wide"])
    main.get_by_role("link", name="Waiting").click()
    expect(names).to_have_text(["wide"])
    user.open("/jobs?team=research&sort=name")
    expect(names).to_have_text(["share", "train", "wide"])
    user.open("/jobs")
    user.page.keyboard.press("/")
    user.page.keyboard.type("A100")
    user.page.keyboard.press("Enter")
    expect(names).to_have_text(["share"])


def test_a_waiting_job_says_why_and_until_when(user, site):
    main = user.open(f"/jobs/{site.namespace}/job/wide")
    expect(main).to_contain_text("Needs 8 pods of 8 GPUs")
    expect(main).to_contain_text(re.compile("It is expected to start in [23]h"))


def test_a_running_job_shows_its_attempt_place_link_and_log(user, site):
    main = user.open(f"/jobs/{site.namespace}/job/train")
    expect(main.locator(".timeline")).to_contain_text("Attempt 1: running")
    expect(main.locator(".stat", has_text="Weakest link")).to_contain_text("NV18")
    expect(main.locator(".node .name")).to_have_text(sorted(each["spec"]["nodeName"] for each in bound(site, "train")))
    main.get_by_role("link", name="Log of rank 1").click()
    expect(main.locator("pre")).to_contain_text(f"{site.namespace}/train-1-")
    main.locator(".command", has_text="berth delete").get_by_role("button").click()
    copied = user.page.evaluate("navigator.clipboard.readText()")
    assert copied.startswith(f"berth delete job/train -n {site.namespace} --kubeconfig=/")


def test_the_calendar_has_bookings_maintenance_and_starts(user):
    rows = user.open("/calendar?period=30d").locator(".row")
    expect(rows.filter(has_text="vision 8 H100").locator("rect")).to_have_count(1)
    expect(rows.filter(has_text="firmware 4 nodes, for 4h, every 7d").locator("rect")).to_have_count(5)
    expect(rows.filter(has_text="wide")).to_contain_text(re.compile("64 devices, in [23]h"))


def test_usage_is_drawn_and_downloads_as_csv(user, tenant):
    main, teams = user.open("/usage?period=24h"), {"vision", "speech"} - ({"speech"} if user is tenant else set())
    expect(main.locator("tbody tr")).to_have_count(len(teams))
    expect(main.locator(".bars rect").first).to_be_attached()
    with user.page.expect_download() as download:
        main.get_by_role("link", name="Download CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert {row["team"] for row in rows if float(row["deviceHours"])} == teams
    with user.page.expect_download() as by_its_url:
        user.open("/usage.csv?period=24h")
    assert by_its_url.value.suggested_filename == download.value.suggested_filename == "berth-usage.csv"
    assert by_its_url.value.path().read_text().splitlines()[0] == ",".join(rows[0])


@pytest.mark.parametrize(
    ("pods", "shape", "answer"),
    [
        (2, "subblock", "Yes, in a few minutes"),
        (4, "subblock", "Not now: expected in"),
        (5, "subblock", "No, not even"),
    ],
)
def test_a_size_and_a_shape_give_a_place_or_a_time(user, pods, shape, answer):
    main = user.open("/fit")
    main.get_by_label("Pods").fill(str(pods))
    main.get_by_label("Shape").select_option(shape)
    main.get_by_label("Team").select_option("vision")
    main.get_by_role("button", name="Check").click()
    expect(main.locator("#answer")).to_contain_text(answer)
    expect(main.locator(".node")).to_have_count(pods if pods < 5 else 0)


@pytest.mark.parametrize(
    ("path", "first", "second"),
    [
        ("/fit", {"pods": "2", "each": "4", "team": "vision"}, {"pods": "1", "each": "2", "team": "speech"}),
        ("/jobs", {"q": "train", "team": "vision"}, {"q": "moonshot", "team": "speech"}),
    ],
)
def test_after_back_a_form_shows_the_question_that_is_answered(admin, busy, path, first, second):
    page, form = admin.page, admin.open(path).locator("form")

    def enter(values):
        for name, value in values.items():
            field = form.locator(f"[name={name}]")
            (field.select_option if name == "team" else field.fill)(value)

    def shown():
        return {name: form.locator(f"[name={name}]").input_value() for name in first}

    for values in (first, second):
        enter(values)
        with page.expect_navigation():
            form.get_by_role("button").click()
    page.go_back()
    page.evaluate("new Promise(requestAnimationFrame)")  # A browser fills in forms just after it has loaded the page.
    assert shown() == first
    # Playwright turns the back/forward cache off. A page that comes from it is as it was left, and gets this event.
    enter(second)
    page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', {persisted: true}))")
    assert shown() == first
    expect(page.locator(".edited")).to_have_count(0)


def test_a_tenant_is_shown_no_other_namespace_nor_its_jobs(tenant, site, busy):
    node = bound(site, namespace=busy)[0]["spec"]["nodeName"]
    for path in (*VIEWS, f"/nodes/{node}", f"/jobs/{site.namespace}/job/wide", "/usage?by=namespace"):
        expect(tenant.open(path).locator("h1")).to_be_visible()
        assert not re.search(rf"moonshot|{busy}\b", tenant.page.content())
    expect(tenant.open(f"/jobs/{busy}/job/moonshot")).to_contain_text("Not found")


def test_every_view_fits_a_phone_and_loads_nothing_from_elsewhere(user, site):
    user.page.set_viewport_size({"width": 360, "height": 700})
    for path in (*VIEWS, f"/jobs/{site.namespace}/job/train"):
        user.open(path)
        assert user.page.evaluate("document.documentElement.scrollWidth") == 360, path
    user.page.set_viewport_size({"width": 1280, "height": 720})
    assert [url for url in user.requests if not url.startswith(user.root)] == user.complaints == []


def test_users_text_stays_text_and_typing_survives_an_update(tenant, site):
    main = tenant.open("/jobs")
    main.get_by_role("searchbox").fill("half typed")
    site.apply(pod("odd", 1, spec={"nodeSelector": {"kubernetes.io/hostname": "a100-0"}}))
    site.wait(lambda: bound(site, "odd"))
    status = json.dumps({"status": {"phase": "Failed", "message": SCRIPT}})
    site.kubectl("patch", "pod", "odd", "--subresource=status", "-p", status)
    expect(tenant.job("odd")).to_contain_text(SCRIPT)
    expect(main.get_by_role("searchbox")).to_have_value("half typed")
    expect(main.get_by_role("searchbox")).to_be_focused()
    for path in (f"/jobs/{site.namespace}/pod/odd", f"/nodes/{SCRIPT}", f"/fit?pods={SCRIPT}", f"/{SCRIPT}"):
        expect(tenant.open(path)).to_contain_text(SCRIPT)
        expect(main.locator("img")).to_have_count(0)


def test_a_deleted_job_is_shown_from_history(tenant, site):
    main = tenant.open(f"/jobs/{site.namespace}/pod/share")
    site.kubectl("delete", "pod", "share")
    expect(main.locator("h1")).to_contain_text("Deleted")
    expect(main.locator(".timeline")).to_contain_text("Attempt 1: deleted")
    expect(main.locator(".stat", has_text="Type")).to_contain_text("A100")


def test_only_a_reader_with_the_token_and_a_loopback_host_is_answered(admin):
    address = urlsplit(admin.address)

    def status(path, method="GET", **headers):
        connection = http.client.HTTPConnection(address.netloc, timeout=30)
        connection.request(method, path, headers=headers)
        return connection.getresponse().status

    for path in (*VIEWS, "/usage.csv"):
        start = f"{path}{'&' if '?' in path else '?'}"
        assert (status(path), status(f"{start}token=%C3%A9"), status(path, Authorization="Bearer null")) == (403,) * 3
        assert status(start + address.query) == status(path, Authorization=f"Bearer {admin.token}") == 200
    assert (status("/ping"), status(f"/ping?{address.query}")) == (403, 204)
    assert status(f"/?{address.query}", Host=f"example.com:{address.port}") == 403
    assert status("/static/../guard.py") in (403, 404)
    assert status(f"/jobs?{address.query}", "POST") == 405
    assert "token" not in admin.page.url


def test_another_server_on_loopback_is_not_given_the_token(admin):
    received = []

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(f"{self.path}\n{self.headers}")
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        admin.page.goto(admin.address)
        admin.page.evaluate("url => location.assign(url)", other := f"http://127.0.0.1:{server.server_port}/jobs")
        admin.page.wait_for_url(other)
        readable = admin.page.evaluate("JSON.stringify([document.cookie, document.referrer, localStorage, name])")
        server.shutdown()
    assert received[0].startswith("/jobs")
    assert admin.token not in "".join([*received, readable])
    assert admin.page.context.cookies() == []


def test_a_url_opens_again_in_the_same_browser_and_in_no_other(admin, browser, site, busy):
    url = f"{admin.root}/jobs/{site.namespace}/job/train?rank=1#log"
    with admin.page.context.new_page() as tab:
        tab.set_viewport_size({"width": 800, "height": 300})
        tab.goto(f"{admin.root}/?token=stale")  # It must not replace the one that works.
        tab.goto(url)
        expect(tab.locator("#log")).to_be_in_viewport()
        expect(attempts := tab.locator(".timeline")).not_to_be_in_viewport()
        attempts.evaluate("each => each.scrollIntoView()")
        tab.reload()
        expect(tab).to_have_title("train · Berth")
        expect(attempts).to_be_in_viewport()
    with browser.new_page() as elsewhere:
        elsewhere.goto(url)
        expect(elsewhere.locator("body")).to_contain_text("Open the address that berth dashboard printed")
        assert "train" not in elsewhere.content()


def test_a_stranger_is_told_which_right_to_ask_for_and_needs_no_restart(site, busy, dashboard, tmp_path):
    stranger = dashboard(account(site, tmp_path, "bob"))
    for path in VIEWS:
        expect(stranger.open(path)).to_contain_text(f"for the view role in namespace {site.namespace}")
    stranger.open("/jobs")
    site.kubectl("create", "rolebinding", "bob", "--clusterrole=view", f"--serviceaccount={site.namespace}:bob")
    expect(stranger.job("train")).to_be_visible()


def test_it_recovers_when_the_recorder_comes_back(tenant, site):
    site.stop_recorder()
    expect(tenant.open(f"/jobs/{site.namespace}/job/train")).to_contain_text("History cannot be read")
    main = tenant.open("/usage")
    expect(main).to_contain_text("History cannot be read")
    site.start_recorder()
    expect(tenant.row("vision")).to_be_visible()


def test_a_page_that_is_seldom_fetched_soon_says_that_the_dashboard_has_stopped(site, busy, dashboard):
    own = dashboard(site.kubeconfig)
    main, age, clock = own.open("/usage"), own.page.locator("#age"), own.page.clock
    expect(own.row("vision")).to_be_visible()
    clock.install(time=0)
    clock.pause_at(3600)
    own.open("/usage")
    expect(age).to_contain_text("Live")
    own.process.terminate()
    own.process.wait(60)
    clock.run_for(3000)
    expect(age).to_contain_text("Out of date")
    expect(main).to_contain_text("The dashboard does not answer")


def test_a_cordon_takes_no_room_from_the_name_of_its_node(admin, site, busy):
    site.kubectl("cordon", "a100-0")
    name = admin.open("/").locator(".node.closed .name")
    expect(name).to_have_text("a100-0 cordoned")
    text, label = name.locator("bdi").bounding_box(), name.locator("small").bounding_box()
    assert label["y"] >= text["y"] + text["height"]
    site.kubectl("uncordon", "a100-0")


@contextmanager
def forwarding(port, target):
    """Until it ends, and then every connection is cut."""
    sockets = [listener := socket.create_server(("127.0.0.1", port))]

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while pair := (listener.accept()[0], socket.create_connection(("127.0.0.1", target))):
                sockets.extend(pair)
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    yield
    for each in sockets:
        with each, suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def test_it_says_how_old_its_data_is_and_recovers_when_the_cluster_comes_back(site, busy, dashboard, tmp_path):
    config, (port,) = json.loads(site.kubeconfig.read_text()), free_ports(1)
    target = urlsplit(config["clusters"][0]["cluster"]["server"]).port
    (kubeconfig := tmp_path / "kubeconfig").write_text(json.dumps(config).replace(f':{target}"', f':{port}"'))
    remote = dashboard(kubeconfig)
    main, age = remote.open("/jobs"), remote.page.locator("#age")
    expect(main).to_contain_text("Check your connection")
    with forwarding(port, target):
        expect(remote.job("moonshot")).to_be_visible()
    expect(age).to_contain_text(re.compile(r"Out of date, read [0-9]+s ago"))
    expect(remote.job("wide")).to_be_visible()
    site.kubectl("delete", "job", "wide")
    with forwarding(port, target):
        expect(remote.job("wide")).to_have_count(0)
        expect(age).to_contain_text("Live")
        remote.process.terminate()
        assert (remote.process.wait(10), remote.errors.read_text()) == (0, "Press Ctrl-C to stop.\n")
    expect(main).to_contain_text("The dashboard does not answer")
