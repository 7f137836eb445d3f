"""The loaders that people would pick instead, as their docs use them. None of them verifies."""

import safetensors.torch
from fastsafetensors import fastsafe_open
from runai_model_streamer import SafetensorsStreamer
from tensorizer import TensorDeserializer, TensorSerializer


def save(state, top):
    """The state in the two formats that they read."""
    safetensors.torch.save_file(state, plain := top / "a.safetensors")
    serializer = TensorSerializer(own := top / "a.tensors")
    serializer.write_state_dict(state)
    serializer.close()
    return plain, own


def by_streamer(path, device="cpu"):
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}


def by_tensorizer(path_or_url, device="cpu"):
    with TensorDeserializer(str(path_or_url), device=device) as state:
        return dict(state)


def by_fastsafetensors(path, device="cpu"):
    with fastsafe_open([str(path)], device=device, nogds=device == "cpu") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def on_this_host(plain, own, device="cpu"):
    return {
        "Run:ai Model Streamer": lambda: by_streamer(plain, device),
        "tensorizer": lambda: by_tensorizer(own, device),
        "fastsafetensors": lambda: by_fastsafetensors(plain, device),
    }
