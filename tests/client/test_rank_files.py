"""Which files `fetch --rank` brings."""

import pytest

from ckptd import CkptdError
from ckptd.client.rank_files import select

ZERO = "zero_pp_rank_{}_mp_rank_0{}_optim_states.pt"
FOLDERS = ["mp_rank_00_000", "mp_rank_01_000", "mp_rank_00_001", "mp_rank_01_001"]


@pytest.mark.parametrize(
    ("own", "common"),
    [
        ([f"rank_{n}.pt" for n in range(12)], ["config.json", "lora_rank_8.pt", "step_1.json"]),
        ([f"model_world_size_2_rank_{n}.pt" for n in range(2)], ["huggingface/config.json"]),
        ([f"optimizer/__{n}_0.distcp" for n in range(3)], ["optimizer/.metadata"]),
        ([f"__{n}.metadata" for n in range(3)], []),
        ([f"consolidated.0{n}.pth" for n in range(2)], ["params.json"]),
        ([f"rng_state_{n}.pth" for n in range(2)], ["model-00001-of-00002.safetensors"]),
        ([f"shard-0000{n}-model-00001-of-00001.safetensors" for n in (1, 2)], []),
        ([f"{folder}/model_optim_rng.pt" for folder in FOLDERS], ["common.pt"]),
        ([ZERO.format(n, 0) for n in range(4)], ["mp_rank_00_model_states.pt"]),
    ],
)
def test_a_rank_gets_its_own_file_and_the_common_ones(own, common):
    for rank, file in enumerate(own):
        assert select(own + common, [rank]) == [file, *common]
    assert select(own + common, [0, 1]) == own[:2] + common
    with pytest.raises(CkptdError, match=f"No file is of rank {len(own)}"):
        select(own + common, [len(own)])


def test_a_deepspeed_rank_gets_the_model_states_of_its_model_parallel_rank():
    models = [f"mp_rank_0{mp}_model_states.pt" for mp in range(2)]
    shards = [ZERO.format(dp, mp) for dp in range(2) for mp in range(2)]
    for rank in range(4):
        assert select(models + shards, [rank]) == [models[rank % 2], shards[rank]]
