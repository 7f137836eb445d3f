"""`ckptd follow`, and the servers that it tells."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import psutil
import pytest
import torch
from daemons import cli, following, until
from directories import pretrained, trainer
from inference_servers import Vllm
from language_models import llama
from saves import diverged, flip, save, weights
from services import free_ports

import ckptd
from ckptd.client.following.follower import Follower, put_with
from ckptd.client.following.rollout import Plan
from ckptd.objects.options import Options
from ckptd.v1 import ckptd_pb2 as pb
from ckptd.v1 import ckptd_pb2_grpc


def step_at(dest):
    return dest.exists() and torch.load(dest)["step"]


def judged(run, step, state=None):
    return run.client.wait(
        save({"step": step, **(state or weights(step))}, run / f"step-{step}.pt")
    )


@pytest.mark.slow
def test_it_follows_across_restarts_and_rejections_and_cleans_up(serve, runs, tmp_path):
    run, dest = serve().run("a"), tmp_path / "model.pt"
    address = run.daemon.grpc
    with following(address, run.name, dest) as (process, _):
        for step in (1, 2, 3):
            judged(run, step)
            until(lambda step=step: step_at(dest) == step)
        assert "Another `follow`" in cli("follow", run.name, dest, "--server", address).stderr
        run.daemon.kill()
        run = serve(grpc=address).run("a")
        judged(run, 4)
        until(lambda: step_at(dest) == 4)
        judged(run, 5, diverged())
        run.client.reject(run.name)
        until(lambda: step_at(dest) == 3)
        process.kill()
    judged(run, 6)
    run.daemon.kill()
    with following(address, run.name, dest) as (process, log):
        until(lambda: "Waiting for it" in log.read_text())
        serve(grpc=address)
        until(lambda: step_at(dest) == 6)
    assert process.returncode == 0 and dest.is_symlink()
    assert len(list(dest.resolve().parents[1].glob("*/*.pt"))) == 2


def test_a_runs_final_model_does_not_end_it(run, tmp_path):
    with following(run.daemon.grpc, run.name, dest := tmp_path / "model"):
        for step in (1, 2):
            run.client.wait(trainer(run / f"checkpoint-{step}", step))
            until(lambda step=step: dest.resolve().name == f"checkpoint-{step}")
            run.client.wait(pretrained(run.path, step))


def test_a_failed_command_is_run_again_and_names_stay_text(run, tmp_path):
    command = 'echo "$CKPTD_NAME" >> calls; test -f "$CKPTD_PATH" && test $(wc -l < calls) -gt 2'
    name = run.client.wait(save(weights(), run / "$(touch owned).pt")).name
    with following(run.daemon.grpc, run.name, tmp_path / "model", "--exec", command):
        until(lambda: (tmp_path / ".model.ckptd/taken").exists())
    assert (tmp_path / "calls").read_text().splitlines() == [name] * 3
    assert not (tmp_path / "owned").exists()


def test_a_full_disk_leaves_the_earlier_version_in_place(run, tmp_path):
    judged(run, 1)
    dest, small = tmp_path / "model.pt", ["prlimit", "--fsize=200000"]
    with following(run.daemon.grpc, run.name, dest, prefix=small) as (_, log):
        until(lambda: step_at(dest) == 1)
        judged(run, 2, weights(rows=5000))
        until(lambda: "Cannot write" in log.read_text())
        assert step_at(dest) == 1
        judged(run, 3)
        until(lambda: step_at(dest) == 3)


def follow_once(run, link, put=None):
    with ckptd.Client(run.daemon.grpc) as client:
        follower = Follower(
            client, run.name, str(link), Plan(put=put or put_with(client, Options()))
        )
        with closing(follower.run()) as paths:
            return next(paths)


def test_a_restart_mends_the_version_and_keeps_what_a_command_left_in_it(run, tmp_path):
    run.client.wait(source := pretrained(run / "checkpoint-1"))
    path = follow_once(run, link := tmp_path / "model")
    (link / "scores.json").write_text("{}")
    flip(link / "model.safetensors", 1000)
    assert follow_once(run, link) == path
    assert (link / "scores.json").exists()
    assert (link / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()


def test_a_restart_with_another_conversion_replaces_the_version_whole(run, tmp_path):
    def put_folder_of(name):
        return lambda ref, path, earlier: save(weights(), path / name)

    judged(run, 1)
    follow_once(run, link := tmp_path / "model")
    for name in ("a.pt", "b.pt"):
        follow_once(run, link, put_folder_of(name))
        assert os.listdir(link) == [name]
    follow_once(run, link)
    assert step_at(link) == 1


def test_once_waits_for_a_version_and_follow_goes_on_from_it(run, tmp_path):
    link, (port,) = tmp_path / "model", free_ports(1)
    flags = ["--vllm", f"http://127.0.0.1:{port}", "--exec", "echo >> calls"]
    with following(run.daemon.grpc, run.name, link, "--once", *flags) as (process, log):
        until(lambda: "vLLM failed" in log.read_text())
    assert process.returncode == 128 + signal.SIGTERM
    with following(run.daemon.grpc, run.name, link, "--once", *flags) as (process, _):
        run.client.wait(llama(run / "step-1", 1))
        assert process.wait(60) == 0
    written = (link / "model.safetensors").stat()
    with Vllm(link, port=port) as engine, following(run.daemon.grpc, run.name, link, *flags):
        until(lambda: not (tmp_path / ".model.ckptd/verified").exists())
        first, second = link.resolve(), run.client.wait(llama(run / "step-2", 2))
        until(lambda: engine.label == second.version)
        until(lambda: (tmp_path / ".model.ckptd/taken").resolve().name == "step-2")
    assert len(engine.loads) == 1 and (tmp_path / "calls").read_text() == "\n\n"
    assert os.path.samestat(written, (first / "model.safetensors").stat())


def test_once_fails_with_its_gate_and_what_it_left_is_still_mended(run, tmp_path):
    judged(run, 1)
    command = ["follow", run.name, link := tmp_path / "model", "--server", run.daemon.grpc]
    result = cli(*command, "--once", "--gate", "false", "--group", run.name)
    assert result.returncode == 2 and "--gate" in result.stderr and not link.exists()
    assert "halted" in cli(*command, "--once", "--group", run.name).stderr
    assert cli(*command, "--once").returncode == 0
    whole = link.read_bytes()
    flip(link, 1000)
    assert cli(*command, "--once").returncode == 0 and link.read_bytes() == whole


def test_it_refuses_to_replace_a_file(run, tmp_path):
    (tmp_path / "mine").write_text("notes")
    result = cli("follow", run.name, tmp_path / "mine", "--server", run.daemon.grpc)
    assert result.returncode == 2 and (tmp_path / "mine").read_text() == "notes"


@pytest.mark.parametrize("path", ["../escaped", "/tmp/escaped", "a/../../escaped"])
def test_a_manifest_with_a_path_that_leaves_the_target_is_refused(tmp_path, path):
    class Liar(ckptd_pb2_grpc.CheckpointsServicer):
        def Resolve(self, request, context):
            yield pb.ResolveResponse(files=[pb.File(path=path)], is_directory=True)

    server = grpc.server(ThreadPoolExecutor(1))
    ckptd_pb2_grpc.add_CheckpointsServicer_to_server(Liar(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with pytest.raises(ckptd.CkptdError, match="leaves the target"):
        ckptd.Client(f"127.0.0.1:{port}").fetch("a", tmp_path / "inner/dest")
    server.stop(0)
    assert os.listdir(tmp_path) == []


def test_a_command_ends_with_follow(run, tmp_path):
    judged(run, 1)
    with following(
        run.daemon.grpc, run.name, tmp_path / "model", "--exec", "echo $$ > pid; exec sleep 999"
    ):
        pid = until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    assert not os.path.exists(f"/proc/{int(pid)}")


def test_a_hangup_ends_the_command_that_follow_is_running(run, tmp_path):
    judged(run, 1)
    flags, noted = ["--exec", "echo $$ > pid; exec sleep 600"], tmp_path / "pid"
    with following(run.daemon.grpc, run.name, tmp_path / "model", *flags) as (process, _):
        until(lambda: noted.exists() and noted.read_text().endswith("\n"))
        command = psutil.Process(int(noted.read_text()))
        process.send_signal(signal.SIGHUP)
        assert process.wait(30) == 0 and not command.is_running()
