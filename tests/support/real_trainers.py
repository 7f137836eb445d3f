"""Training runs of the real libraries, each in a process of its own.

Arguments: the library, the output directory, the last step, the step at whose save the process is
killed, and the checkpoint to resume from. After each save it waits for a line on stdin.
Under `ckptd run`, only a run that starts from scratch is killed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import torch


def saved(step):
    print(f"saved {step}", flush=True)
    sys.stdin.readline()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def tiny_gpt():
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_head=2, n_embd=16, n_positions=8, vocab_size=32, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def run_transformers(out, last, fatal, resume):
    import transformers

    class Pause(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            saved(state.global_step)

    class Trainer(transformers.Trainer):
        def _save_rng_state(self, directory):
            if self.state.global_step == fatal:
                die()
            super()._save_rng_state(directory)

    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    arguments = transformers.TrainingArguments(
        out,
        max_steps=last,
        save_steps=1,
        save_total_limit=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(tiny_gpt(), arguments, train_dataset=data, callbacks=[Pause()]).train(resume)


def run_lightning(out, last, fatal, resume):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import TorchCheckpointIO

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(64, 64)

        def training_step(self, batch):
            self.log("n", float(self.global_step))
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class Saver(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == fatal:  # as in its copy from another file system
                with open(path, "wb", buffering=0) as file:
                    torch.save(checkpoint, file)
                    file.truncate(file.tell() // 2)
                    die()
            super().save_checkpoint(checkpoint, path, storage_options)
            if "last" in str(path):
                saved(checkpoint["global_step"])

    rotation = ModelCheckpoint(
        out, every_n_train_steps=1, save_top_k=2, monitor="n", mode="max", save_last=True
    )
    trainer = lightning.Trainer(
        max_steps=last,
        accelerator="cpu",
        callbacks=[rotation],
        plugins=[Saver()],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 64)), ckpt_path=resume)


def run_dcp(out, last, fatal, resume):
    import shutil

    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    rank = int(os.environ["RANK"])
    out = out.replace("RANK", str(rank))  # as on machines with disks of their own
    meeting = "env://" if dist.is_torchelastic_launched() else f"file://{os.environ['RENDEZVOUS']}"
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    model = torch.nn.Linear(16, 9)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer, step = torch.optim.Adam(model.parameters()), 0

    def state():
        return dict(
            zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True), step=step
        )

    class Writer(dcp.FileSystemWriter):
        def finish(self, metadata, results):
            die() if step == fatal else super().finish(metadata, results)

    if resume:
        dcp.load(loaded := state(), checkpoint_id=resume)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        step = loaded["step"]
    while (step := step + 1) <= last:
        optimizer.zero_grad()
        model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        dcp.save(state(), storage_writer=Writer(Path(out, f"step-{step}")))
        whole = model.weight.full_tensor()
        if rank == 0:
            torch.save(whole.detach(), Path(os.environ["RENDEZVOUS"]).with_name(f"weight-{step}"))
            shutil.rmtree(Path(out, f"step-{step - 2}"), ignore_errors=True)
            saved(step)
        dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # a thread of gloo's sometimes aborts the interpreter as it shuts down


def train(library, out, scratch, last, fatal=0, resume=""):
    """Yields each step as it is saved, and lets the trainer go on when asked for the next."""
    command = [sys.executable, __file__, library, out, str(last), str(fatal), str(resume)]
    environment = os.environ | {
        "RENDEZVOUS": str(scratch / uuid.uuid4().hex),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2 if library == "dcp" else 1):
            ranked = environment | ({"RANK": str(rank)} if library == "dcp" else {})
            ranks.append(
                stack.enter_context(
                    subprocess.Popen(
                        command,
                        env=ranked,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        text=True,
                    )
                )
            )
            stack.callback(ranks[-1].kill)
        for line in ranks[0].stdout:
            if line.startswith("saved "):
                yield int(line.split()[1])
                print(file=ranks[0].stdin, flush=True)
        assert ranks[0].wait() == (-9 if fatal else 0)


if __name__ == "__main__":
    library, out, last, fatal, resume = [*sys.argv[1:], ""][:5]
    if os.environ.get("CKPTD_LATEST"):
        fatal = 0
    torch.manual_seed(0)
    globals()[f"run_{library}"](out, int(last), int(fatal), resume or None)
