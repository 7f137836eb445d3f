"""What a load or a conversion cannot keep, it refuses to lose."""

import argparse
import json
import struct

import pytest
import safetensors.torch
import torch
from daemons import cli
from saves import TORCH_FORMATS, flip, record_range, save

import ckptd
from ckptd.objects.options import Options
from ckptd.tools.convert import export
from ckptd.tools.salvage import salvage

pytestmark = pytest.mark.filterwarnings("ignore")


class Codes(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """As torchao's weights are, it has no storage of its own."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def having(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def codes():
    return torch.arange(6, dtype=torch.int8).view(2, 3)


def scale():
    return torch.full((2,), 0.01)


def attributed():
    state = argparse.Namespace(absmax=scale())
    return {
        "plain": having(codes(), scale=scale(), bits=4),
        "parameter": having(torch.nn.Parameter(codes(), False), scale=scale(), state=state),
        "subclass": having(codes().as_subclass(Codes), scale=scale()),
        "sparse": having(torch.nn.Parameter(torch.eye(2).to_sparse()), scale=scale()),
        "quantized": having(
            torch.quantize_per_tensor(scale(), 0.01, 0, torch.qint8), scale=scale()
        ),
        "float": having(torch.ones(2, requires_grad=True), group="a"),
    }


def assert_attributed(got, dtype=torch.float32):
    for key in got.keys() - {"float"}:
        torch.testing.assert_close(got[key].scale, scale(), rtol=0, atol=0)
    assert all(got[key].tolist() == codes().tolist() for key in ("plain", "parameter", "subclass"))
    assert got["plain"].bits == 4 and torch.equal(got["parameter"].state.absmax, scale())
    assert got["sparse"].is_sparse and got["quantized"].is_quantized
    assert type(got["parameter"]) is type(got["sparse"]) is torch.nn.Parameter
    assert (got["float"].group, got["float"].dtype, got["float"].is_leaf) == ("a", dtype, True)


def stock(path):
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize("format", TORCH_FORMATS)
def test_attributes_are_kept_and_a_scale_is_never_cast(tmp_path, format):
    source, new = str(save(attributed(), tmp_path / "a.pt", format, "cuda:0")), tmp_path / "b.pt"
    assert_attributed(ckptd.load(source))
    export(source, str(new), Options(dtype="bfloat16"))
    assert_attributed(stock(new), torch.bfloat16)
    assert type(stock(new)["subclass"]) is Codes
    salvage(source, str(new))
    assert_attributed(stock(new))


def test_attributes_cross_the_wire(run, tmp_path):
    run.client.wait(save({"model": attributed()}, run / "a.pt"))
    assert_attributed(run.client.load(run.name, select="model"))
    assert_attributed(run.client.load(run.name, select="model", dtype="fp16"), torch.float16)
    assert_attributed(stock(run.client.fetch(run.name, tmp_path / "b.pt", select="model")))
    assert type(stock(tmp_path / "b.pt")["subclass"]) is Codes
    with pytest.raises(ckptd.Mismatch, match=r"plain/bits.*lossy=True"):
        run.client.fetch(run.name, new := tmp_path / "c", select="model", to="safetensors")
    assert not new.exists()
    run.client.fetch(run.name, new, select="model", to="safetensors", lossy=True)
    assert torch.equal(safetensors.torch.load_file(new)["plain.scale"], scale())


def quantized(model):
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(model))


@pytest.mark.parametrize(
    "state",
    [
        lambda: {"w": having(codes(), scale=0.5)},
        lambda: {"w": Wrapper(codes())},
        lambda: quantized(torch.nn.Linear(4, 4)).state_dict(),
        lambda: quantized(torch.nn.LSTM(4, 4)).state_dict(),
        lambda: {"w": torch.eye(2).numpy()},
        lambda: {"w": torch.ones(2, dtype=torch.complex128)},
    ],
    ids=["scale", "wrapper", "linear", "lstm", "numpy", "dtype"],
)
def test_safetensors_loses_a_tensor_only_if_it_is_allowed(tmp_path, state):
    source = str(save(state() | {"b": torch.ones(1)}, tmp_path / "a.pt"))
    with pytest.raises(ckptd.Mismatch, match="--lossy"):
        export(source, str(new := tmp_path / "b.safetensors"), Options(to="safetensors"))
    assert not new.exists()
    assert export(source, str(new), Options(to="safetensors", lossy=True))[1]
    assert export(source, str(tmp_path / "b.pt"), Options(to="torch"))[1] == {}


def test_packed_weights_are_rebuilt_and_a_scripted_models_are_not_dropped(tmp_path):
    model, x = quantized(torch.nn.Linear(4, 4)), torch.ones(1, 4)
    source = str(save(model.state_dict(), tmp_path / "a.pt"))
    export(source, str(tmp_path / "b.pt"), Options(to="torch"))
    for state in (ckptd.load(source), stock(tmp_path / "b.pt")):
        (other := quantized(torch.nn.Linear(4, 4))).load_state_dict(state)
        assert torch.equal(other(x), model(x))
    torch.jit.script(model).save(source)
    arguments = "convert", source, tmp_path / "c.pt", "--to", "torch"
    assert cli(*arguments).returncode == 2 and not (tmp_path / "c.pt").exists()
    assert cli(*arguments, "--lossy").returncode == 0


def test_elements_that_torch_has_no_dtype_for_keep_their_shape(tmp_path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [2, 4], "data_offsets": [0, 6]}})
    source = tmp_path / "a.safetensors"
    source.write_bytes(struct.pack("<Q", len(header)) + header.encode() + b"abcdef")
    assert vars(ckptd.load(source)["w"]) == {
        "packed_dtype": "float6_e2m3fn",
        "packed_shape": (2, 4),
    }
    with pytest.raises(ckptd.Mismatch, match="--lossy"):
        export(str(source), str(tmp_path / "b.safetensors"), Options(to="safetensors"))


def test_a_tensor_attribute_gets_a_key_and_bookkeeping_is_no_loss(tmp_path):
    state = {"w": having(codes(), scale=scale()), "b": torch.nn.Buffer(torch.ones(1)), "step": 1}
    export(
        str(save(state, tmp_path / "a.pt")),
        str(new := tmp_path / "b"),
        Options(to="safetensors", dtype="float16"),
    )
    dtypes = {key: tensor.dtype for key, tensor in safetensors.torch.load_file(new).items()}
    assert dtypes == {"w": torch.int8, "w.scale": torch.float32, "b": torch.float16}


@pytest.mark.parametrize(("record", "lost"), [(0, ["w", "w/scale"]), (1, ["w/scale"])])
def test_salvage_passes_on_no_damaged_attribute(tmp_path, record, lost):
    source = save({"w": having(codes(), scale=scale()), "b": torch.ones(1)}, tmp_path / "a.pt")
    flip(source, record_range(source, f"data/{record}")[0])
    assert list(salvage(str(source), str(tmp_path / "b.pt")).lost) == lost
    assert not hasattr(stock(tmp_path / "b.pt").get("w"), "scale")


@pytest.mark.parametrize("strict", [True, False])
def test_load_into_never_takes_codes_for_weights(run, strict):
    model = torch.nn.Linear(3, 2, bias=False)
    before = model.weight.clone()
    for n, weight in enumerate([codes(), having(codes().to(torch.float8_e5m2), scale=0.5)]):
        name = run.client.wait(save({"weight": weight}, run / f"{n}/a.pt")).name
        with pytest.raises(ckptd.Mismatch, match="uantized"):
            run.client.load_into(model, name, strict=strict)
    assert torch.equal(model.weight, before)


def test_load_into_chunk_by_chunk_refuses_weights_that_only_the_model_ties(run):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(2)))
    run.client.wait(save(model.state_dict(), run / "a.pt"))
    model[1].weight = model[0].weight
    with pytest.raises(ckptd.Mismatch, match=r"ties 0\.weight to 1\.weight"):
        run.client.load_into(model, run.name, low_memory=True)


class Calibrated(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_load_into_sets_extra_state_unless_it_may_be_a_pickle(run):
    model, plain = Calibrated(None), {"scale": scale(), "n": 3}
    run.client.load_into(
        model, run.client.wait(save(Calibrated(plain).state_dict(), run / "a.pt")).name
    )
    torch.testing.assert_close(model.extra, plain)
    opaque = Calibrated(torch.ones(4, dtype=torch.uint8))
    name = run.client.wait(save(opaque.state_dict(), run / "b.pt")).name
    with pytest.raises(ckptd.Mismatch, match="_extra_state may be a pickle"):
        run.client.load_into(model, name)
    run.client.load_into(Calibrated(opaque.extra), name)
    run.client.load_into(model, name, strict=False)
    assert model.extra["n"] == 3 and torch.equal(model.weight, opaque.weight)


@pytest.mark.parametrize(
    ("keys", "select", "left"),
    [
        ("model.a lm_head.weight norm.weight", "model", "lm_head.weight, norm.weight"),
        ("transformer.a lm_head.weight", "transformer", "lm_head.weight"),
        ("model head.weight", "model", "head.weight"),
        ("model.a proj.weight_v", "model", "proj.weight_v"),
        ("module.model.a module.lm_head.weight", "module.model", "lm_head.weight"),
        ("model.layers.0.weight model.layers.1.weight lm_head.weight", "model.layers.0", None),
        ("model.a pos_weight class_weights weight_decay", "model", None),
        ("encoder.a classifier.weight", "encoder", None),
        ("fc.weight head.weight", "fc", None),
        ("model.a model.lm_head.weight", "model", None),
        ("model.a loss.weight model_ema.fc.weight lookahead.a train_acc.total", "model", None),
        ("pretrained_model.a v_head.weight", "pretrained_model", None),
    ],
)
def test_a_selection_does_not_part_a_model_from_its_head(tmp_path, keys, select, left):
    source = save({"sd": {key: torch.ones(2) for key in keys.split()}}, tmp_path / "a.pt")
    if left:
        with pytest.raises(ckptd.Mismatch, match=f"leaves {left} behind.*`sd/{select}.` selects"):
            ckptd.load(source, select=f"sd/{select}")
    alone = ckptd.load(source, select=f"sd/{select}", lossy=bool(left))
    torch.testing.assert_close(ckptd.load(source, select=f"sd/{select}."), alone)


def test_a_dict_is_a_head_only_if_it_has_weights(tmp_path):
    state = {"model": {"weight": torch.ones(2)}, "score": {"accuracy": torch.ones(())}}
    assert list(ckptd.load(save(state, tmp_path / "a.pt"), select="model")) == ["weight"]
    state["score"] = {"weight": torch.ones(2)}
    with pytest.raises(ckptd.Mismatch, match="leaves score/weight behind"):
        ckptd.load(save(state, tmp_path / "b.pt"), select="model")


def test_no_command_or_call_leaves_the_head_behind(run, tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("model", "lm_head")})
    run.client.wait(source := save(model.state_dict(), run / "a.pt"))
    new = tmp_path / "b.safetensors"
    for command in (["convert", source], ["fetch", "--server", run.daemon.grpc, run.name]):
        result = cli(*command, new, "--select", "model")
        assert result.returncode == 2 and "`model.` selects the backbone alone" in result.stderr
        assert not new.exists() and cli(*command, new, "--select", "model.").returncode == 0
        assert sorted(safetensors.torch.load_file(new)) == ["bias", "weight"]
        new.unlink()
    with pytest.raises(ckptd.Mismatch, match="lm_head"):
        run.client.load(run.name, select="model")
    run.client.load_into(backbone := torch.nn.Linear(2, 2), run.name, select="model")
    assert torch.equal(backbone.weight, model["model"].weight)


def test_a_cast_spares_a_quantized_weight_whose_scales_have_keys_of_their_own(run, tmp_path):
    exact = {
        "bnb.weight": torch.full((2, 1), 1e-20, dtype=torch.bfloat16),  # as FSDP has its codes
        "bnb.weight.absmax": scale(),
        "bnb.weight.quant_state.bitsandbytes__nf4": torch.ones(2, dtype=torch.uint8),
        "fp8.weight": codes().to(torch.float8_e4m3fn),
        "fp8.weight_scale_inv": scale(),
        "gptq.qweight": codes().int(),
        "gptq.scales": scale(),
    }
    plain = {key: scale() for key in ("fp8.bias", "fc.weight", "fc.weight_scale")}
    run.client.wait(source := save(exact | plain, run / "a.pt"))
    results = [run.client.load(run.name, dtype=torch.float16)]
    for new in (tmp_path / "b.pt", tmp_path / "b.safetensors"):
        export(str(source), str(new), Options(dtype="float16"))
        results.append(ckptd.load(new))
    for result in results:
        cast = {key: tensor.half() for key, tensor in plain.items()}
        torch.testing.assert_close(result, exact | cast, rtol=0, atol=0)
    model = torch.nn.ModuleDict({"fp8": torch.nn.Linear(3, 2)})
    with pytest.raises(ckptd.Mismatch, match=r"Quantized .*fp8.weight_scale_inv"):
        run.client.load_into(model, run.name, strict=False)
