"""Real trainers in good health. The daemon, `latest` and `check` must find every save valid."""

import copy
import os
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from courses import verdicts
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from ckptd.resume.latest import latest
from ckptd.verify.offline import Checker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_quiet(run, folder):
    """Move the saves into the run one by one, dated a minute apart as no copy would be."""
    saves = sorted(folder.glob("*-*"), key=lambda path: int(path.stem.rpartition("-")[2]))
    began, alarms = time.time() - 60 * len(saves), []
    for index, made in enumerate(saves):
        for file in (made, *made.rglob("*")):
            os.utime(file, (began + 60 * index,) * 2)
        path = made.rename(run / made.name)
        alarms += [
            f"{path.name}: {item.message}"
            for item in run.client.wait(path).findings
            if item.severity != "note"
        ]
        if latest(str(run.path), None, Checker(), print) != str(path):
            alarms.append(f"latest passes over {path.name}")
    assert not alarms, "\n".join(alarms)
    assert len(saves) > 3 and verdicts(run.path) == [""] * len(saves)


def network(outputs=32):
    return nn.Sequential(nn.Linear(32, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, outputs))


def loss_of(model, batch=None):
    batch = torch.randn(8, 32) if batch is None else batch
    batch = batch.to(next(model.parameters()).dtype)
    return (model(batch) - batch.roll(1, -1)).float().square().mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Loader:
    """States its place in the epoch, as torchdata's does."""

    def __init__(self, batches):
        self.batches, self.yielded = batches, 0

    def __len__(self):
        return self.batches

    def __iter__(self):
        for self.yielded in range(1, self.batches + 1):  # noqa: B020
            yield torch.randn(8, 32)

    def state_dict(self):
        return {"_num_yielded": self.yielded}

    def load_state_dict(self, state):
        self.yielded = state["_num_yielded"]


# The transformers Trainer.


def reinforce(outputs, labels, **_):
    taken = outputs.logits.log_softmax(-1).gather(-1, labels[..., None]).mean((1, 2))
    return -(taken * torch.randn_like(taken)).mean()


LORA = {"lora": True, "learning_rate": 1e-2}
TRAINERS = {
    "warm restarts": {
        "lr_scheduler_type": "cosine_with_restarts",
        "lr_scheduler_kwargs": {"num_cycles": 4},
        "learning_rate": 2e-2,
    },
    "accumulation": {"gradient_accumulation_steps": 3, "max_steps": 45, "save_steps": 7},
    "a schedule that ends in bf16": {"dtype": torch.bfloat16, "save_steps": 19, "max_steps": 78},
    "a plateau": {
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "max_steps": 40,
    },
    "skipped steps": {"scale": 2.0**30, "save_steps": 3, "max_steps": 30},
    "LoRA with skipped steps": LORA | {"scale": 2.0**30, "save_steps": 3, "max_steps": 30},
    "LoRA with a warm-up": LORA | {"warmup_steps": 30, "save_steps": 1, "max_steps": 6},
    "LoRA with no optimizer saved": LORA | {"save_only_model": True},
    "Adafactor with frozen layers": {"optim": "adafactor", "frozen": "layers.0"},
    "SGD": {"optim": "sgd", "learning_rate": 0.1},
    "resumes": {"stops": (15, 45)},
    "a policy's loss": {"compute_loss_func": reinforce, "learning_rate": 1e-3},
    "a noisy positive loss": {"compute_loss_func": lambda *a, **_: reinforce(*a).abs()},
}


def train(folder, lora=False, dtype=torch.float32, frozen="?", scale=0, stops=(), **changes):
    import peft  # here, or each run of the tests would pay for it

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop |= state.global_step in stops

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    tokens = (torch.randint(64, (32, 1)) + torch.arange(12)) % 64
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    settings |= {"learning_rate": 3e-3, "max_steps": 90, "save_steps": 15}
    own = {"compute_loss_func": changes.pop("compute_loss_func", None), "callbacks": [Stop()]}
    for attempt in range(len(stops) + 1):
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(config).to(dtype)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        arguments = transformers.TrainingArguments(folder, **settings | changes)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows[:4], **own
        )
        if scale:  # accelerate makes no scaler for a CPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", scale, growth_interval=4)
            trainer.accelerator.native_amp = True
            trainer.accelerator.unscale_gradients = lambda *_, t=trainer: (
                t.accelerator.scaler.unscale_(t.optimizer.optimizer)
            )
            for parameter in (p for p in model.parameters() if p.requires_grad):
                parameter.register_hook(lambda gradient: gradient.half().float())
        trainer.train(attempt > 0)


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer(run, tmp_path, name):
    train(tmp_path, **TRAINERS[name])
    assert_quiet(run, tmp_path)


# Lightning.

FITS = {
    "a scheduler for each epoch": lambda _: {},
    "warm restarts and accumulation": lambda _: {
        "schedule": lambda adam: lr_scheduler.CosineAnnealingWarmRestarts(adam, 30),
        "interval": "step",
        "accumulate_grad_batches": 2,
        "every": 30,
    },
    "a plateau": lambda _: {"schedule": lambda a: lr_scheduler.ReduceLROnPlateau(a, patience=0)},
    "fp16": lambda _: {"scale": 2.0**40, "every": 17, "interval": "step", "epochs": 1},
    "one schedule after another": lambda _: {
        "schedule": lambda adam: lr_scheduler.SequentialLR(
            adam, [lr_scheduler.LinearLR(adam), lr_scheduler.CosineAnnealingLR(adam, 400)], [100]
        ),
        "interval": "step",
        "every": 50,
    },
    "bf16": lambda _: {"precision": "bf16-true"},
    "resumes": lambda _: {"stops": (1, 2), "interval": "step"},
    "SWA": lambda calls: {
        "extra": [calls.StochasticWeightAveraging(1e-3, 2, 1)],
        "interval": "step",
    },
    "EMA": lambda calls: {"extra": [calls.EMAWeightAveraging(decay=0.999)]},
    "an EMA that begins late": lambda calls: {
        "extra": [calls.EMAWeightAveraging(decay=0.9, update_starting_at_step=400)],
        "rate": 2e-2,
    },
    "pruning": lambda calls: {"extra": [calls.ModelPruning("l1_unstructured", amount=0.3)]},
    "a GAN": lambda _: {"is_gan": True, "every": 120},
}


def fit(folder, schedule=None, interval="epoch", every=60, extra=(), stops=(), **more):
    import lightning  # here, or each run of the tests would pay for it

    rate, is_gan = more.pop("rate", 1e-3), more.pop("is_gan", False)

    most_epochs = more.pop("epochs", 4)
    if scale := more.pop("scale", 0):
        scaler = torch.amp.GradScaler("cpu", scale)
        more["plugins"] = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), not is_gan
            self.critic = network(1) if is_gan else None

        def training_step(self, batch, _):
            if is_gan:
                return contest(self.net, self.critic, *self.optimizers())
            self.log("loss", loss := loss_of(self.net, batch))
            return loss

        def configure_optimizers(self):
            adam = torch.optim.AdamW(self.net.parameters(), rate)
            if is_gan:
                return adam, torch.optim.Adam(self.critic.parameters(), rate)
            scheduler = schedule(adam) if schedule else lr_scheduler.ExponentialLR(adam, 0.999)
            told = {"scheduler": scheduler, "interval": interval, "monitor": "loss"}
            return {"optimizer": adam, "lr_scheduler": told}

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    last = None
    for epochs in (*stops, most_epochs):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder,
            "step-{step}",
            save_top_k=-1,
            every_n_train_steps=every,
            auto_insert_metric_name=False,
        )
        fitter = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, callbacks=[saver, *extra], **quiet | more
        )
        fitter.fit(Module(), Loader(120), ckpt_path=last)
        last = saver.best_model_path


def contest(generator, critic, for_generator, for_critic):
    fake, real = generator(torch.randn(8, 32)), torch.randn(8, 32) + 1
    softplus = nn.functional.softplus
    descend(for_critic, (softplus(critic(fake.detach())) + softplus(-critic(real))).mean())
    if for_generator:
        descend(for_generator, softplus(-critic(fake)).mean())


@pytest.mark.parametrize("name", FITS)
def test_lightning(run, tmp_path, name):
    from lightning.pytorch import callbacks

    fit(tmp_path, **FITS[name](callbacks))
    assert_quiet(run, tmp_path)


# Plain loops. Each yields its parts after every step.


def epochs(batches, states_its_epoch):
    model, loader = network(), Loader(batches)
    adam = torch.optim.Adam(model.parameters())
    scheduler = lr_scheduler.MultiStepLR(adam, [1, 2])
    parts = {"model": model, "optimizer": adam, "scheduler": scheduler, "dataloader": loader}
    for epoch in range(99):
        for batch in loader:
            descend(adam, loss_of(model, batch))
            yield parts | ({"epoch": epoch + loader.yielded / batches} if states_its_epoch else {})
        scheduler.step()


def half_precision(accumulated=1, scale=2.0**12):
    model = network()
    adam, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", scale, 4)
    scaler.set_growth_interval(3)
    while True:
        for index in range(1, accumulated + 1):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(loss_of(model)).backward()
            if index == accumulated:
                scaler.step(adam)
                scaler.update()
                adam.zero_grad()
            yield {"model": model, "optimizer": adam, "scaler": scaler}


def two_schedulers():
    model = network()
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    warm_up, decay = lr_scheduler.LinearLR(sgd, total_iters=20), lr_scheduler.StepLR(sgd, 40)
    for step in range(999):
        descend(sgd, loss_of(model))
        (warm_up if step < 20 else decay).step()
        yield {"model": model, "optimizer": sgd, "warmup_scheduler": warm_up, "scheduler": decay}


def averaging(name, begins, every, **how):
    model = network()
    adam, average = torch.optim.AdamW(model.parameters()), swa_utils.AveragedModel(model, **how)
    for step in range(1, 9999):
        descend(adam, loss_of(model))
        if step >= begins and step % every == 0:
            average.update_parameters(model)
        yield {"model": model, "optimizer": adam, name: average}


def diffusers_average(dtype=torch.float32, **how):
    from diffusers.training_utils import EMAModel

    model = network().to(dtype)
    adam, average = torch.optim.AdamW(model.parameters(), 1e-4), EMAModel(model.parameters(), **how)
    average.to(dtype=torch.float32)
    while True:
        descend(adam, loss_of(model))
        average.step(model.parameters())
        yield {"model": model, "optimizer": adam, "ema": average}


def rounds():
    """Each has a new optimizer and scheduler, as in federated learning."""
    model = network()
    while True:
        adam = torch.optim.Adam(model.parameters())
        scheduler = lr_scheduler.OneCycleLR(adam, 1e-2, 30)
        for _ in range(30):
            descend(adam, loss_of(model))
            scheduler.step()
            yield {"model": model, "optimizer": adam, "scheduler": scheduler}


def gan():
    """The generator rests while the critic catches up."""
    nets = {"generator": network(), "discriminator": network(1)}
    adams = {f"optim_{name[0]}": torch.optim.Adam(net.parameters()) for name, net in nets.items()}
    for step in range(999):
        contest(*nets.values(), adams["optim_g"] if step % 120 < 70 else None, adams["optim_d"])
        yield nets | adams


def q_learning(target_name, sync, rate=1e-3):
    """A temperature has an optimizer of its own, as in SAC."""
    online, log_alpha = network(4), torch.zeros(1, requires_grad=True)
    target, adam = copy.deepcopy(online), torch.optim.Adam(online.parameters(), rate)
    for_alpha = torch.optim.Adam([log_alpha])
    parts = {"q_net": online, target_name: target, "optimizer": adam, "alpha_optimizer": for_alpha}
    for frame in range(1, 9999):
        if frame > 50 and frame % 2 == 0:
            seen = torch.randn(8, 32)
            goal = seen[:, 0] + 0.9 * target(seen.roll(1, 0)).detach().amax(1)
            descend(adam, (online(seen)[:, 0] - goal).square().mean())
            descend(for_alpha, log_alpha.exp().sum())
        if frame % sync == 0:
            target.load_state_dict(online.state_dict())
        yield parts


def on_policy(rollout, updates):
    policy = network(4)
    adam = torch.optim.Adam(policy.parameters(), 3e-4)
    while True:
        yield from [{"policy": policy, "optimizer": adam}] * (rollout - 1)
        for _ in range(updates):
            choices = torch.distributions.Categorical(logits=policy(torch.randn(8, 32)))
            descend(adam, -(choices.log_prob(choices.sample()) * torch.randn(8)).mean())
        yield {"policy": policy, "optimizer": adam}


def best_so_far():
    """It saves its best weights, with the optimizer as it is now."""
    model, best = network(), network()
    adam = torch.optim.Adam(model.parameters())
    for step in range(999):
        descend(adam, loss_of(model))
        if step < 50:
            best.load_state_dict(model.state_dict())
        yield {"best_model": best, "optimizer": adam}


EMA = {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.999)}
LOOPS = {
    "saves at the ends of epochs": (lambda: epochs(80, True), range(20, 181, 20)),
    "a loader that states no epoch": (lambda: epochs(203, False), range(100, 501, 100)),
    "fp16, saved at every step": (half_precision, range(1, 21)),
    "fp16 that begins with skips": (lambda: half_precision(1, 2.0**40), range(10, 81, 10)),
    "saves between two updates": (lambda: half_precision(8, 1.0), range(5, 61, 5)),
    "two schedulers": (two_schedulers, range(20, 121, 20)),
    "SWA once an epoch": (lambda: averaging("swa_model", 100, 150), range(60, 481, 60)),
    "an EMA once an epoch": (lambda: averaging("ema", 0, 150, **EMA), range(60, 481, 60)),
    "an EMA every tenth step": (lambda: averaging("ema", 0, 10, **EMA), range(60, 361, 60)),
    "diffusers' EMA in bf16": (lambda: diffusers_average(torch.bfloat16), range(60, 361, 60)),
    "diffusers' late EMA": (lambda: diffusers_average(update_after_step=200), range(60, 361, 60)),
    "a save for each round": (rounds, range(30, 181, 30)),
    "saves that grow rarer": (lambda: epochs(100, True), [2**n for n in range(10)]),
    "a GAN": (gan, range(20, 241, 20)),
    "DQN": (lambda: q_learning("target_net", 150), range(40, 481, 40)),
    "a target by another name": (lambda: q_learning("q_lagged", 130), range(100, 801, 100)),
    "a target that jumps far": (lambda: q_learning("target", 2000, 3e-2), range(1600, 2201, 100)),
    "PPO": (lambda: on_policy(2048, 40), range(1500, 15001, 1500)),
    "PPO with round numbers": (lambda: on_policy(512, 16), range(256, 3073, 256)),
    "PPO with a last save": (lambda: on_policy(512, 16), [1024, 2048, 3072, 3300]),
    "PPO with short rollouts": (lambda: on_policy(128, 4), range(100, 1201, 100)),
    "one update for each rollout": (lambda: on_policy(1000, 1), range(700, 5601, 700)),
    "the best weights": (best_so_far, range(20, 121, 20)),
}


def states(name):
    loop, steps = LOOPS[name]
    for step, parts in zip(range(1, steps[-1] + 1), loop(), strict=False):
        if step in steps:
            held = {k: p if type(p) is float else p.state_dict() for k, p in parts.items()}
            yield step, held | {"step": step}


@pytest.mark.parametrize("name", LOOPS)
def test_a_plain_loop(run, tmp_path, name):
    for step, state in states(name):
        torch.save(state, tmp_path / f"step-{step}.pt")
    assert_quiet(run, tmp_path)


@pytest.mark.parametrize("name", ["saves at the ends of epochs", "SWA once an epoch", "PPO"])
def test_a_plain_loop_that_saves_with_dcp(run, tmp_path, name):
    for step, state in states(name):
        dcp.save(state, checkpoint_id=tmp_path / f"step-{step}", no_dist=True)
    assert_quiet(run, tmp_path)
