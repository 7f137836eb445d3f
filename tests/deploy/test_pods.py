"""The commands that the Helm chart renders, run for real through kills and resumes."""

import shutil
import signal
from pathlib import Path

import inference_servers
import pytest
from daemons import until
from inference_servers import Vllm
from language_models import answer, llama
from pods import Cluster, Pod, render
from services import free_ports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

QUICK = {"CKPTD_SETTLE": 0.5, "CKPTD_SCAN_INTERVAL": 1, "CKPTD_MIN_FREE": 0}
BUCKET = "file:///outside/bucket"
# Saves up to the step in /outside/goal. There it waits, and ends with 0 on SIGTERM or at step 4.
TRAINER = """
import os, pathlib, signal, sys, time, ckptd, numpy, safetensors.numpy as st
out, rank, nodes = pathlib.Path(sys.argv[1]), os.environ["NODE_RANK"], os.environ["NNODES"]
def file_in(save):
    return pathlib.Path(save, f"rank_{rank}.safetensors")
def state(step):
    random = numpy.random.default_rng([step, int(rank)])
    return {"weight": random.random((64, 64), "f4"), "step": numpy.array([step])}
step = 0
if sys.argv[2:]:
    step = int((saved := st.load_file(file_in(sys.argv[2])))["step"][0])
    assert (saved["weight"] == state(step)["weight"]).all()
stopped, guard = [], ckptd.Guard()
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
print("starts at", step, flush=True)
def barrier(word):
    (folder := pathlib.Path(f"/outside/{out.name}-{step}-{word}")).mkdir(exist_ok=True)
    (folder / rank).touch()
    while len(os.listdir(folder)) < int(nodes):
        time.sleep(0.02)
def save():
    path = file_in(out / f"step-{step}")
    path.parent.mkdir(parents=True, exist_ok=True)
    barrier("ready")
    report = guard.save(lambda: (st.save_file(state(step), path), barrier("saved")), path.parent)
    print("saved", step, report.status, flush=True)
while step < 4 and not stopped:
    while step >= int(pathlib.Path("/outside/goal").read_text() or 0) and not stopped:
        time.sleep(0.05)
    step += 1
    save()
"""


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def release(name, *, nodes=1, claim="", **values):
    command = ["python", "-c", TRAINER, "$(RUN_DIR)", "{latest}"]
    training = {"command": command, "nodes": nodes, "claim": claim}
    return render(name, training=training, settings=QUICK, **values)


def train_to(cluster, step):
    (cluster.outside / "goal").write_text(str(step))


def has_uploaded(cluster, run, step):
    manifests = cluster.outside.glob("bucket/.ckptd/manifests/*.json")
    return any(f'"{run}/step-{step}"' in each.read_text() for each in manifests)


def test_a_job_resumes_after_a_kill_and_is_not_complete_after_an_eviction(cluster):
    job = release("ckptd")
    (trainer,) = job["Job"]["spec"]["template"]["spec"]["containers"]
    trainer["securityContext"]["readOnlyRootFilesystem"] = True  # as a cluster's policy may
    train_to(cluster, 2)
    first = (pod := Pod(cluster, job, "Job")).start("trainer")
    first.says("saved 2 valid")
    pod.start("trainer", ["ckptd", "jobs"]).says("/checkpoints/team_ckptd")
    first.kill()
    torn = pod.volume("checkpoints") / "team_ckptd/step-3/rank_0.safetensors"
    torn.parent.mkdir()
    torn.write_bytes((torn.parents[1] / "step-2" / torn.name).read_bytes()[:5000])

    second = Pod(cluster, job, "Job").start("trainer")
    second.says("starts at 2")
    assert not torn.exists()
    second.signal(signal.SIGTERM)
    assert second.status() == 143 and "saved 3 valid" in second.log()

    train_to(cluster, 4)
    third = Pod(cluster, job, "Job").start("trainer")
    assert third.status() == 0 and "starts at 3\nsaved 4 valid" in third.log()


def test_nodes_that_share_a_volume_resume_from_one_save(cluster):
    job = release("shared", nodes=2, claim="nfs")
    train_to(cluster, 2)
    pods = [Pod(cluster, job, "Job", index) for index in range(2)]
    for trainer in (trainers := [pod.start("trainer") for pod in pods]):
        trainer.says("saved 2 valid")
    for trainer in trainers:
        trainer.kill()
    for trainer in [Pod(cluster, job, "Job", index).start("trainer") for index in range(2)]:
        trainer.says("starts at 2")


def test_nodes_with_their_own_disks_resume_beside_another_release(cluster, etcd):
    shared = {"etcd": etcd.address, "remote": BUCKET}
    job, other = release("exp-1", nodes=2, **shared), release("exp-2", **shared)
    train_to(cluster, 2)
    pods = [Pod(cluster, job, "Job", index) for index in range(2)]
    trainers = [pod.start("trainer") for pod in pods]
    until(lambda: has_uploaded(cluster, "team_exp-1", 2), 150)
    neighbour = Pod(cluster, other, "Job").start("trainer")
    neighbour.says("starts at 0")
    neighbour.says("saved 2 valid")

    for lost in ([1], [0, 1]):  # a Pod that stays has its container restarted, on the same disk
        for trainer in trainers:
            trainer.kill()
        for index in lost:
            pods[index] = Pod(cluster, job, "Job", index)
        for trainer in (trainers := [pod.start("trainer") for pod in pods]):
            trainer.says("starts at 2")
    train_to(cluster, 4)
    assert [trainer.status() for trainer in (*trainers, neighbour)] == [0, 0, 0]
    assert has_uploaded(cluster, "team_exp-1", 4) and has_uploaded(cluster, "team_exp-2", 4)


def test_the_engine_gets_a_model_before_it_starts_and_each_later_one(cluster, monkeypatch):
    def train(step):
        shutil.rmtree(cluster.outside / "new", ignore_errors=True)
        llama(cluster.outside / f"new/step-{step}", step)
        assert Pod(cluster, chart, "Job").start("trainer").status() == 0

    (port,) = free_ports(1)
    inference = {"enabled": True, "reload": [f"--vllm=http://127.0.0.1:{port}"]}
    training = {"command": ["cp", "-r", "/outside/new/.", "$(RUN_DIR)"]}
    chart = render("chat", training=training, inference=inference, remote=BUCKET, settings=QUICK)
    (server := Pod(cluster, chart, "StatefulSet")).start("ckptd")
    pod = Pod(cluster, chart, "Deployment")
    first, models = pod.start("first-model"), pod.volume("models")

    def ask(*words):
        command = server.start("ckptd", ["ckptd", *words, "--server=$(CKPTD_ADVERTISE)"])
        command.status()
        return command.log()

    until(lambda: "waiting" in ask("followers"), 150)
    assert first.process.poll() is None and not (models / "current").exists()
    train(1)
    assert first.status() == 0

    # The stand-in for vLLM runs in this process, where the volume has another path.
    read = inference_servers._tensors
    monkeypatch.setattr(
        inference_servers, "_tensors", lambda path: read(models / Path(path).relative_to("/models"))
    )
    with Vllm("/models/current", port=port) as engine:
        assert answer(engine.url) == 1
        follower = pod.start("follow")
        train(2)
        until(lambda: answer(engine.url) == 2, 150)
        follower.kill()
        pod.start("follow")
        ask("reject", "team_chat/step-2", "--token-file=/etc/ckptd/admin-token")
        until(lambda: answer(engine.url) == 1, 150)
