"""A tiny OLMo-core job on the CPU, which chooses its own save. Its argument is the directory.

On the first start, its weights turn to NaN just before step 20 is saved, and it waits for a stop.
"""

import os
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig, prepare_training_environment
from olmo_core.train.callbacks import Callback, CheckpointerCallback
from olmo_core.train.train_module import TransformerTrainModuleConfig

WORDS, LENGTH, BATCH = 128, 16, 64


@dataclass
class Diverge(Callback):
    priority = 2  # before the checkpointer
    has_diverged: bool = False

    def pre_train(self):
        print("starts at", self.step, flush=True)

    def post_train_batch(self):
        if self.step == 20 and not os.path.exists("diverged"):
            open("diverged", "x").close()
            self.has_diverged = True
            with torch.no_grad():
                self.trainer.train_module.model.embeddings.weight[-1] = torch.nan  # an unused word

    def post_step(self):
        deadline = time.monotonic() + 100
        while self.has_diverged and self.step == 21 and not self.trainer._cancel_reason:
            assert time.monotonic() < deadline, "nothing has stopped this job"
            time.sleep(0.05)


prepare_training_environment(seed=0, backend=None)
np.random.default_rng(0).integers(2, WORDS - 1, 20_000, dtype=np.uint16).tofile("tokens.npy")
tokenizer = TokenizerConfig(vocab_size=WORDS, eos_token_id=0, pad_token_id=1)
model = TransformerConfig.llama_like(d_model=32, vocab_size=WORDS, n_layers=1, n_heads=2).build()
module = TransformerTrainModuleConfig(
    rank_microbatch_size=BATCH, max_sequence_length=LENGTH, optim=AdamWConfig(lr=1e-3)
).build(model, device=torch.device("cpu"))
data = NumpyFSLDatasetConfig(
    paths=["tokens.npy"], sequence_length=LENGTH, tokenizer=tokenizer, work_dir="work"
).build()
loader = NumpyDataLoaderConfig(global_batch_size=BATCH, seed=0).build(data)
config = TrainerConfig(save_folder=sys.argv[1], max_duration=Duration.steps(40), device="cpu")
config.add_callback("checkpointer", CheckpointerCallback(save_interval=10, save_async=False))
config.add_callback("diverge", Diverge())
config.build(module, loader).fit()
