"""The shipped rules and dashboard, under a real Prometheus and Alertmanager on loopback."""

import contextlib
import getpass
import http.client
import json
import re
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

import forks
import pytest
import yaml
from daemons import CKPTD, Daemon, until
from jobs import Job, arguments_of
from saves import cut, save, weights

TOP = Path(__file__).parents[2]
SHIPPED = TOP / "deploy/prometheus"
CLUSTER_GROUP, CLUSTER_ROW = "ckptd-cluster", "Cluster"


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, which .ci/install-tools installs")


def shipped(name):
    return yaml.safe_load((SHIPPED / name).read_text())


def promtool(*arguments):
    result = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def get(address, route):
    """The status and the body; no status while nothing listens."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as connection:
        try:
            connection.request("GET", route)
        except ConnectionRefusedError:
            return None, b""
        response = connection.getresponse()
        return response.status, response.read()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.alerts.extend(json.loads(body)["alerts"])
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


class Monitoring:
    """The shipped configuration, with only its addresses and intervals changed."""

    def __init__(self, stack, top):
        prometheus, alertmanager = tool("prometheus"), tool("prometheus-alertmanager")
        self._stack, self._top = stack, top
        self.daemon, self.sidecar = self._daemon("daemon"), self._daemon("sidecar", "--grace", 20)

        receiver = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Receiver))
        receiver.alerts = self._alerts = []
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        stack.callback(receiver.shutdown)

        config = shipped("alertmanager.yml")
        config["route"] |= {"group_wait": "100ms", "group_interval": "500ms"}
        config["receivers"][0]["webhook_configs"] = [
            {"url": f"http://127.0.0.1:{receiver.server_port}/"}
        ]
        flags = [f"--storage.path={top}/alerts", "--cluster.listen-address="]
        alertmanager_at = self._start(alertmanager, config, flags)

        config = shipped("prometheus.yml")
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(SHIPPED / name) for name in config["rule_files"]]
        targets = [self.daemon.http, self.sidecar.http]
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        self.discovery_at, self.homes = free_address(), top / "homes"
        flags = "--discovery", self.discovery_at, "--state-home", self.homes / "*/state"
        discovery = stack.enter_context(forks.popen([*CKPTD, "jobs", *map(str, flags)]))
        stack.callback(discovery.kill)
        config["scrape_configs"][0]["http_sd_configs"] = [
            {"url": f"http://{self.discovery_at}/", "refresh_interval": "500ms"}
        ]
        config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alertmanager_at]}]
        flags = [f"--storage.tsdb.path={top}/samples", "--rules.alert.resend-delay=1s"]
        self._prometheus_at = self._start(prometheus, config, flags)
        until(lambda: len(self.query('up{job="ckptd"} == 1')) == len(targets) + 1)

    def _daemon(self, name, *flags):
        (self._top / name / "runs").mkdir(parents=True)
        return self._stack.enter_context(Daemon(self._top / name, *flags))

    def _start(self, program, config, flags):
        address, path = free_address(), self._top / f"{Path(program).name}.yml"
        path.write_text(yaml.safe_dump(config))
        command = [program, f"--config.file={path}", f"--web.listen-address={address}", *flags]
        process = self._stack.enter_context(subprocess.Popen(command))
        self._stack.callback(process.kill)
        until(lambda: process.poll() is not None or get(address, "/-/ready")[0] == 200)
        assert process.poll() is None
        return address

    def query(self, expression):
        status, body = get(self._prometheus_at, "/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200, (expression, body)
        return json.loads(body)["data"]["result"]

    def received(self, run, status):
        about = (alert for alert in list(self._alerts) if alert["labels"].get("run") == run.name)
        return [alert for alert in about if alert["status"] == status]


@pytest.fixture(scope="module")
def monitoring(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Monitoring(stack, tmp_path_factory.mktemp("monitoring"))


def save_truncated(path, tmp_path):
    """No whole file is ever at `path`, so the truncated one is the first that is judged."""
    path.write_bytes(cut(save(weights(), tmp_path / "whole.pt")).read_bytes())


def test_promtool_passes_the_configuration_and_the_rule_tests():
    promtool("check", "config", SHIPPED / "prometheus.yml")
    promtool("test", "rules", SHIPPED / "rules_test.yml")


def test_each_alert_has_a_runbook_and_is_tested_both_firing_and_quiet():
    alerts = [rule["alert"] for group in shipped("rules.yml")["groups"] for rule in group["rules"]]
    assert re.findall(r"^### (\w+)$", (TOP / "docs/alerts.md").read_text(), re.M) == alerts
    checks = (c for test in shipped("rules_test.yml")["tests"] for c in test["alert_rule_test"])
    tested = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert tested == {(alert, fires) for alert in alerts for fires in (True, False)}


def test_a_new_runs_first_bad_save_is_announced_and_a_good_one_resolves_it(monitoring, tmp_path):
    run = monitoring.daemon.new_run()
    save_truncated(run / "step-1.pt", tmp_path)
    alert, *_ = until(lambda: monitoring.received(run, "firing"))
    assert alert["labels"]["alertname"] == "CkptdSaveInvalid"
    assert run.name in alert["annotations"]["summary"]
    status, page = run.daemon.get(alert["annotations"]["page"].partition(run.daemon.http)[2])
    assert status == 200 and "First bad save" in page and f"<h1>{run.name}" in page
    assert not monitoring.received(run, "resolved")

    save(weights(), run / "step-2.pt")
    resolved, *_ = until(lambda: monitoring.received(run, "resolved"), 20)
    assert resolved["labels"] == alert["labels"]


def test_a_jobs_bad_last_save_keeps_firing_after_its_sidecar_has_exited(monitoring, tmp_path):
    run = monitoring.sidecar.new_run()
    save_truncated(run / "step-1.pt", tmp_path)
    monitoring.sidecar.stop()
    # Several failed scrapes, and as many evaluations.
    until(lambda: monitoring.query(f'max_over_time(up{{instance="{run.daemon.http}"}}[2s]) == 0'))
    assert not monitoring.query(f'ckptd_alarm{{run="{run.name}"}}')
    assert monitoring.query(f'ALERTS{{alertname="CkptdSaveInvalid",run="{run.name}"}}')
    assert until(lambda: monitoring.received(run, "firing"))


@pytest.mark.slow
def test_jobs_are_found_and_told_apart_and_leave_no_target_however_they_end(monitoring, tmp_path):
    script = "shutil.copyfile(sys.argv[1], 'out/step-1.pt'); hold()"
    sources = {
        "a": save(weights(), tmp_path / "a.pt"),
        "b": cut(save(weights(), tmp_path / "b.pt")),
    }
    panel = json.loads((TOP / "deploy/grafana/dashboard.json").read_text())["panels"][1]
    newest = panel["targets"][0]["expr"].replace("$instance", ".*")

    def rows():
        found = (row for row in monitoring.query(newest) if row["metric"]["run"] == "out")
        return {(r["metric"]["job_id"], r["metric"]["user"], r["value"][1]) for r in found}

    with contextlib.ExitStack() as stack:
        jobs, user = [], getpass.getuser()
        for name, source in sources.items():
            ((home := monitoring.homes / name) / "out").mkdir(parents=True)
            command = arguments_of("out", script, "--job", name, arguments=[source])
            jobs.append(stack.enter_context(Job(home, command)))
        until(lambda: rows() == {("a", user, "1"), ("b", user, "0")})
        until(lambda: monitoring.query('ALERTS{alertname="CkptdSaveInvalid",job_id="b"}'))
        jobs[0].release()
        assert jobs[0].status() == 0
    # The other has been killed, with all of its processes.
    until(lambda: not monitoring.query('up{job_id!=""}'))
    until(lambda: not monitoring.query('ALERTS{alertname="CkptdDown",job_id!=""}'))
    assert monitoring.query('ALERTS{alertname="CkptdSaveInvalid",job_id="b"}')


def test_each_query_of_the_dashboard_and_each_metric_of_the_rules_has_data(monitoring, tmp_path):
    run = monitoring.daemon.new_run()
    save(weights(), run / "step-1.pt")
    run.becomes("step-1.pt", "valid")
    save_truncated(run / "step-2.pt", tmp_path)
    run.becomes("step-2.pt", "invalid")

    needed, row = [], None
    for panel in json.loads((TOP / "deploy/grafana/dashboard.json").read_text())["panels"]:
        row = panel["title"] if panel["type"] == "row" else row
        for target in panel.get("targets", []):
            expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
            if row == CLUSTER_ROW:
                assert monitoring.query(expression) == []
            else:
                needed.append(expression)
    for group in shipped("rules.yml")["groups"]:
        for rule in group["rules"] if group["name"] != CLUSTER_GROUP else []:
            needed += re.findall(r"\b(?:ckptd|process)_\w+", rule["expr"])

    def empty():
        return [expression for expression in needed if not monitoring.query(expression)]

    with contextlib.suppress(AssertionError):  # the next line says which
        until(lambda: not empty(), 20)
    assert needed and empty() == []
