"""Azure's and Google's credentials, against a stand-in on loopback.

The libraries' defaults lead to real services and to metadata addresses. So each case has explicit
endpoints and dummy secrets, and all run in one process in a network namespace with only loopback.
"""

import base64
import json
import subprocess
import sys

import pytest

KEY = base64.b64encode(b"dummy key").decode()
SCRIPT = """
import base64, hmac, json, os, sys, threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs
from ckptd.system.object_store import ObjectStore
from ckptd.types.errors import CkptdError

class StandIn(BaseHTTPRequestHandler):
    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", "tag")
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        who = self.headers["Authorization"]
        if who and who.startswith("SharedKey"):
            account, _, signature = who.split()[1].partition(":")
            own = sorted(f"{k}:{v}" for k, v in self.headers.items() if k.startswith("x-ms-"))
            lines = ["GET", *[""] * 5, self.headers["Date"] or "", *[""] * 5, *own]
            text = "\\n".join([*lines, f"/{account}{self.path}"]).encode()
            is_right = base64.b64decode(signature) == hmac.digest(b"dummy key", text, "sha256")
            who = f"the key of {account}" if is_right else "a wrong key"
        self.reply(403 if "refused" in self.path else 200, json.dumps([self.path, who]).encode())

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        if form["subject_token"] != ["dummy"]:
            return self.reply(400, b'{"error": "invalid_grant", "error_description": "expired"}')
        token = "for-" + form["scope"][0].rpartition("/")[2]
        self.reply(200, json.dumps({"access_token": token, "expires_in": 3600}).encode())

    def log_message(self, *_):
        pass

server = ThreadingHTTPServer(("127.0.0.1", 8000), StandIn)
threading.Thread(target=server.serve_forever, daemon=True).start()
answers = {}
for name, (url, variables) in json.load(sys.stdin).items():
    os.environ.update(variables)
    try:
        answers[name] = json.loads(ObjectStore(url).get("a"))
    except CkptdError as error:
        answers[name] = str(error)
    for variable in variables:
        del os.environ[variable]
print(json.dumps(answers))
"""
HERE = "http://127.0.0.1:8000"
STRING = "AZURE_STORAGE_CONNECTION_STRING"
WITH_KEY = (
    f"DefaultEndpointsProtocol=http;AccountName=one;AccountKey={KEY};BlobEndpoint={HERE}/one;"
)
WITH_SAS = f"BlobEndpoint={HERE}/;SharedAccessSignature=sv=1&sig=se%2Bcret"
OTHER = {"AZURE_STORAGE_ACCOUNT_KEY": KEY, "AZURE_STORAGE_ENDPOINT": f"{HERE}/two"}
AZURE = {
    "account": {"AZURE_STORAGE_ACCOUNT": "one", "AZURE_STORAGE_KEY": KEY}
    | {"AZURE_STORAGE_SERVICE_ENDPOINT": f"{HERE}/one"},
    "key": {STRING: WITH_KEY},
    "sas": {STRING: WITH_SAS} | OTHER,
    "another": {STRING: WITH_KEY, "AZURE_STORAGE_ACCOUNT_NAME": "two"} | OTHER,
    "emulator": {STRING: "UseDevelopmentStorage=true", "AZURITE_BLOB_STORAGE_URL": HERE},
    "no pairs": {STRING: "secret"} | OTHER,
    "no account": {STRING: f"AccountKey={KEY}"} | OTHER,
    "bad key": {STRING: WITH_KEY.replace(KEY, "secret!")},
    "bad endpoint": {STRING: WITH_KEY.replace(HERE, "http://127.0.0.1:secret")},
}


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    top = tmp_path_factory.mktemp("clouds")
    alone = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    cases = {name: ("az://box/top", variables) for name, variables in AZURE.items()}
    cases["refused"] = "az://box/refused", {STRING: WITH_SAS}
    for name in ("dummy", "old"):
        (top / name).write_text(name)
        info = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/"
            "workloadIdentityPools/p/providers/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{HERE}/token",
            "credential_source": {"file": str(top / name)},
        }
        (path := top / f"{name}.json").write_text(json.dumps(info))
        variables = {"GOOGLE_APPLICATION_CREDENTIALS": str(path), "GOOGLE_BASE_URL": HERE}
        cases[name] = "gs://box/top", variables
    bare = {"HOME": str(top), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    bare["PYTHONPATH"] = ":".join(sys.path)
    command = [*alone, sys.executable, "-c", SCRIPT]
    return json.loads(subprocess.check_output(command, input=json.dumps(cases).encode(), env=bare))


def test_azure_and_google(answers):
    assert answers["account"] == answers["key"] == ["/one/box/top/a", "the key of one"]
    assert answers["sas"] == ["/box/top/a?sv=1&sig=se%2Bcret", None]
    assert answers["another"] == ["/two/box/top/a", "the key of two"]
    assert answers["emulator"][0] == "/devstoreaccount1/box/top/a"
    for name, words in {
        "no pairs": f"{STRING} is not like",
        "no account": "neither AccountName nor BlobEndpoint",
        "bad key": "is not in base64",
        "bad endpoint": "is not a URL",
        "refused": "403",
    }.items():
        assert words in answers[name] and "cret" not in answers[name] and KEY not in answers[name]

    pytest.importorskip("google.auth")
    assert answers["dummy"] == ["/box/top%2Fa", "Bearer for-cloud-platform"]
    assert "old.json: Error code invalid_grant: expired" in answers["old"]
