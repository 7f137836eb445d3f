"""The Helm chart, under Helm itself and a real API server. test_pods.py runs its commands."""

import contextlib
import json
import secrets
import shutil
import ssl
import subprocess
from http.client import HTTPSConnection

import pytest
import yaml
from daemons import until
from pods import CHART, NAMESPACE, TOP, helm, render
from services import Etcd, free_ports, program

from ckptd.cli.serve import serve

OPERATORS = ["PodMonitor", "PrometheusRule"]
MONITORED = {"monitoring": {"scrape": True, "rules": True}}
EVERYTHING = MONITORED | {
    "remote": "s3://bucket/prefix",
    "etcd": "etcd:2379",
    "envSecret": "keys",
    "secret": "own",  # making keys takes longer than all the rest
    "settings": {"CKPTD_KEEP_EVERY": 1000000, "CKPTD_POLL": True, "CKPTD_EXCLUDE": 'a: "b" #c'},
    "training": {"nodes": 4, "pod": {"nodeSelector": {"pool": "gpu"}}},
    "inference": {"enabled": True},
}


def operators_kind(kind):
    """The name of a kind of the Prometheus Operator's, without its schema."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


class Api:
    """A real API server, which warns of any Pod that is not `restricted`."""

    def __init__(self, top, stack):
        self._top, token, (port,) = top, secrets.token_hex(), free_ports(1)
        etcd = stack.enter_context(Etcd(top / "etcd"))
        key = ["ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", top / "key"]
        subprocess.run([program("openssl"), *key], check=True)
        (top / "tokens").write_text(f"{token},tester,1,system:masters\n")
        flags = f"""--etcd-servers={etcd.url} --bind-address=127.0.0.1 --secure-port={port}
            --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=.
            --token-auth-file=tokens --service-cluster-ip-range=10.0.0.0/24
            --service-account-issuer=test --service-account-key-file=key
            --service-account-signing-key-file=key"""
        command = [program("kube-apiserver"), *flags.split()]
        server = stack.enter_context(subprocess.Popen(command, cwd=top))
        stack.callback(server.kill)
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        config = {"current-context": "t", "clusters": [{"name": "t", "cluster": cluster}]}
        config["users"] = [{"name": "t", "user": {"token": token}}]
        config["contexts"] = [{"name": "t", "context": {"cluster": "t", "user": "t"}}]
        (top / "config").write_text(json.dumps(config))

        def is_ready():
            assert server.poll() is None
            with contextlib.suppress(OSError):
                trust = ssl.create_default_context(cafile=top / "apiserver.crt")
                with contextlib.closing(HTTPSConnection("127.0.0.1", port, context=trust)) as to:
                    to.request("GET", "/readyz", headers={"Authorization": f"Bearer {token}"})
                    return to.getresponse().status == 200

        until(is_ready)
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        space = {"apiVersion": "v1", "kind": "Namespace"}
        space["metadata"] = {"name": NAMESPACE, "labels": labels}
        self.create([space])

    def create(self, objects):
        flags = ["--validate=strict", "--warnings-as-errors", "--filename=-"]
        made = self._kubectl("create", *flags, input=yaml.safe_dump_all(objects))
        assert made.returncode == 0, made.stderr

    def _kubectl(self, *arguments, **options):
        command = [program("kubectl"), f"--kubeconfig={self._top}/config", *arguments]
        command += [f"--cache-dir={self._top}/cache", f"--namespace={NAMESPACE}"]
        return subprocess.run(command, capture_output=True, text=True, **options)

    def helm(self, *arguments, values=None):
        return helm(*arguments, values=values, kubeconfig=self._top / "config")

    def install(self, release, values):
        result = self.helm("upgrade", "--install", release, CHART, values=values)
        assert result.returncode == 0 and "PodSecurity" not in result.stderr, result.stderr

    def get(self, kinds):
        return by_name(json.loads(self._kubectl("get", kinds, "--output=json").stdout)["items"])


def by_name(objects):
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


@pytest.fixture
def api(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Api(tmp_path, stack)


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def variables_of(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_two_releases_stand_side_by_side_and_share_one_set_of_rules(api):
    one = render("one", secret="own", monitoring={"scrape": True})
    objects = [*one.values(), *render("many", **EVERYTHING).values()]
    api.create(each for each in objects if each["kind"] not in OPERATORS)
    found = by_name(objects) | api.get("jobs")
    for release in ("one", "many"):
        (trainer,) = pod_of(found[f"Job/{release}"])["containers"]
        assert {f"--name=team_{release}", f"--job={release}-$(JOB_UID)"} < {*trainer["args"]}
        job = found[f"Job/{release}"]["metadata"]["uid"]
        labels = found[f"Job/{release}"]["spec"]["template"]["metadata"]["labels"]
        assert labels["batch.kubernetes.io/controller-uid"] == job

    def selected_by(selector):
        pods = {name: each["spec"].get("template") for name, each in found.items()}
        labels = {name: pod["metadata"]["labels"] for name, pod in pods.items() if pod}
        return {name for name in labels if selector.items() <= labels[name].items()}

    daemons = {"one": {"Job/one"}, "many": {"Job/many", "StatefulSet/many-server"}}
    for release, own in daemons.items():
        assert selected_by(found[f"Service/{release}"]["spec"]["selector"]) == own
        assert selected_by(found[f"PodMonitor/{release}"]["spec"]["selector"]["matchLabels"]) == own
    assert selected_by(found["Service/many-engine"]["spec"]["selector"]) == {
        "Deployment/many-engine"
    }

    (endpoint,) = found["PodMonitor/many"]["spec"]["podMetricsEndpoints"]
    settings = {param.envvar: param for param in serve.params}
    for name in daemons["many"]:
        (container,) = (pod := pod_of(found[name]))["containers"]
        variables, ports = variables_of(container), container["ports"]
        ours = {name for name in variables if name.startswith("CKPTD_")}
        assert ours - settings.keys() == {"CKPTD_TLS_CA"}  # for the clients in the container
        (port,) = [each["containerPort"] for each in ports if each["name"] == endpoint["port"]]
        assert variables["CKPTD_HTTP"] == f"0.0.0.0:{port}"
        grace_seconds = int(variables.get("CKPTD_GRACE", settings["CKPTD_GRACE"].default))
        assert int(endpoint["interval"].removesuffix("s")) < grace_seconds
        # The last writes take 2 s more, and Kubernetes gives 30 s by default.
        assert grace_seconds + 2 < pod.get("terminationGracePeriodSeconds", 30)
        given = [variables[name] for name in EVERYTHING["settings"]]
        assert given == ["1000000", "true", 'a: "b" #c']
    (trainer,) = pod_of(found["Job/many"])["containers"]
    assert variables_of(trainer)["CKPTD_ETCD_PREFIX"] == "/ckptd.team.many"
    assert pod_of(found["Job/many"])["nodeSelector"] == {"pool": "gpu"}

    rules = (TOP / "deploy/prometheus/rules.yml").read_text().replace("http://{{", "https://{{")
    assert [name for name in found if "Rule/" in name] == ["PrometheusRule/ckptd"]
    assert found["PrometheusRule/ckptd"]["spec"] == yaml.safe_load(rules)


def test_helm_finds_nothing_to_lint_in_a_copy_of_the_chart_alone(tmp_path):
    copy = shutil.copytree(CHART, tmp_path / "ckptd", symlinks=True)
    result = helm("lint", "--strict", copy, values=EVERYTHING)
    assert result.returncode == 0, result.stdout
    assert (copy / "rules.yml").read_text() == (TOP / "deploy/prometheus/rules.yml").read_text()


def test_a_trainers_own_tmp_takes_the_place_of_the_charts():
    own = {"name": "scratch", "mountPath": "/tmp"}
    job = render("a", secret="own", training={"volumeMounts": [own]})["Job"]
    (trainer,) = pod_of(job)["containers"]
    assert [each for each in trainer["volumeMounts"] if each["mountPath"] == "/tmp"] == [own]


@pytest.mark.slow
def test_an_upgrade_keeps_the_tokens_and_an_uninstall_keeps_the_saves(api):
    api.create(map(operators_kind, OPERATORS))
    api.install("gpt", {})
    api.install("many", EVERYTHING | {"secret": "", "monitoring": {"scrape": True}})
    secret = api.get("secrets")["Secret/gpt-ckptd"]["data"]
    api.install("gpt", MONITORED)
    assert api.get("secrets")["Secret/gpt-ckptd"]["data"] == secret
    second = api.helm("install", "other", CHART, values=MONITORED)
    assert second.returncode and 'PrometheusRule "ckptd"' in second.stderr

    (claim,) = api.get("persistentvolumeclaims").values()
    assert api.helm("uninstall", "gpt").returncode == 0
    api.install("gpt", {})
    (kept,) = api.get("persistentvolumeclaims").values()
    assert kept["metadata"]["uid"] == claim["metadata"]["uid"]
    assert "deletionTimestamp" not in kept["metadata"]


@pytest.mark.slow
def test_the_other_shapes_are_accepted_and_a_pod_can_be_overruled(api):
    api.create(map(operators_kind, OPERATORS))
    data = {"volumes": [{"name": "data", "emptyDir": {}}]}
    data["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    shared = {"nodes": 2, "claim": "nfs", "env": [{"name": "A", "value": "1"}]} | data
    api.install("true", {"training": shared, "monitoring": {"scrape": True}})
    alone = {"enabled": True, "server": "host:7420", "ref": "runs/a@prod"} | data
    api.install("chat", {"training": {"enabled": False}, "inference": alone, "secret": "s"})
    api.install("alerts", {"training": {"enabled": False}, "monitoring": {"rules": True}})
    assert api.get("jobs,deployments,statefulsets,persistentvolumeclaims").keys() == {
        "Job/true",
        "Deployment/chat-engine",
    }
    as_root = {"training": {"pod": {"securityContext": {"runAsUser": 0, "runAsNonRoot": False}}}}
    result = api.helm("install", "root", CHART, values=as_root)
    assert result.returncode == 0 and "PodSecurity" in result.stderr
    context = pod_of(api.get("jobs")["Job/root"])["securityContext"]
    assert (context["runAsUser"], context["runAsNonRoot"], context["fsGroup"]) == (0, False, 1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "values", "complaint"),
    [
        ("a", {"trainig": {}}, "trainig"),
        ("a", {"run": "runs/gpt"}, "/run"),
        ("a", {"remote": "bucket"}, "/remote"),
        ("a", {"settings": {"CKPTD_GRACE": 5}}, "CKPTD_GRACE"),
        ("a", {"training": {"nodes": 0}}, "/training/nodes"),
        ("a", {"training": {"command": "python train.py"}}, "/training/command"),
        ("a", {"training": {"nodes": 2}}, "Several nodes need"),
        ("a", {"training": {"nodes": 2}, "etcd": "etcd:2379"}, "Several nodes need"),
        ("a", {"inference": {"enabled": True}}, "needs remote"),
        ("a", {"inference": {"enabled": True, "server": "host:7420"}}, "set secret"),
        ("llama3.1", {}, "use no dot"),
    ],
)
def test_values_that_cannot_work_are_refused(release, values, complaint):
    result = helm("template", release, CHART, values=values)
    assert result.returncode and complaint in result.stderr


def test_the_engine_starts_after_the_first_model_and_sees_no_secret():
    pod = pod_of(render("a", **EVERYTHING)["Deployment"])
    (first,), (engine, follower) = pod["initContainers"], pod["containers"]
    assert "restartPolicy" not in first and first["args"] == [*follower["args"][:-1], "--once"]
    assert first["args"][2] in engine["command"]
    assert {mount["name"] for mount in engine["volumeMounts"]} == {"models", "shm"}
