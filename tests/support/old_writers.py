"""Writers for the formats that nothing installable writes any more."""

import io
import pickle
import struct
import tarfile
import types

import numpy as np
import torch
from saves import rezip, save

CLASSES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.int64: "Long",
    torch.uint8: "Byte",
}


def save_tar(value, path, device="cuda:0"):
    """As torch 0.1 did. Tensors that share a storage share it in the file."""
    tensors, storages = {}, {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, torch.Tensor):
                tensors[id(item)] = item
                return str(id(item))
            return None

    Pickler(content := io.BytesIO(), 2).dump(value)

    def entry(key, second, module, name):
        fields = b"".join(pickle.dumps(field, 2)[2:-1] for field in (key, second))
        return b"\x80\x02" + fields + f"c{module}\n{name}\n".encode() + b"\x87."

    module = "torch" if device == "cpu" else "torch.cuda"
    tensor_part = pickle.dumps(len(tensors), 2)
    for key, tensor in tensors.items():
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage, tensor
        tensor_part += entry(key, storage.data_ptr(), module, f"{CLASSES[tensor.dtype]}Tensor")
        fields = (tensor.ndim, *tensor.shape, *tensor.stride(), tensor.storage_offset())
        tensor_part += struct.pack(f"<{len(fields)}q", *fields)
    storage_part = pickle.dumps(len(storages), 2)
    for key, (storage, tensor) in storages.items():
        storage_part += entry(key, device, "torch", f"{CLASSES[tensor.dtype]}Storage")
        data = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
        storage_part += struct.pack("<q", len(data) // tensor.itemsize) + data
    members = {
        "sys_info": pickle.dumps({"protocol_version": 1000, "little_endian": True}, 2),
        "pickle": content.getvalue(),
        "tensors": tensor_part,
        "storages": storage_part + pickle.dumps([], 2),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1487716567.5
            archive.addfile(info, io.BytesIO(data))
    return path


def lua(class_name, **fields):
    return types.SimpleNamespace(class_name=class_name, fields=fields)


def save_t7(value, path, *, ascii=False, cuda=True, long="q"):
    """As Lua's torch.save does. A list is a table with keys from 1."""
    out, indices = bytearray(), {}

    def numbers(code, items):
        if ascii and len(items):
            out.extend(" ".join(map(repr, items)).encode() + b"\n")
        elif not ascii:
            out.extend(struct.pack(f"<{len(items)}{code}", *items))

    def text(string):
        numbers("i", [len(data := string.encode())])
        out.extend(data + b"\n" * (ascii and bool(data)))

    def is_new(code, key):
        fresh = key not in indices
        numbers("i", [code])
        numbers("i", [indices.setdefault(key, len(indices) + 1)])
        return fresh

    def begin(class_name):
        text("V 1")
        text(class_name)

    def array_class(tensor, kind):
        prefix = CLASSES[tensor.dtype]
        return f"torch.Cuda{prefix.replace('Float', '')}{kind}" if cuda else f"torch.{prefix}{kind}"

    def write(item):
        if item is None:
            numbers("i", [0])
        elif isinstance(item, bool):
            numbers("i", [5])
            numbers("i", [int(item)])
        elif isinstance(item, int | float):
            numbers("i", [1])
            numbers("d", [item])
        elif isinstance(item, str):
            numbers("i", [2])
            text(item)
        elif isinstance(item, dict | list):
            if is_new(3, id(item)):
                numbers("i", [len(item)])
                for pair in item.items() if isinstance(item, dict) else enumerate(item, 1):
                    for half in pair:
                        write(half)
        elif not is_new(4, id(item)):
            return
        elif isinstance(item, torch.Tensor):
            begin(array_class(item, "Tensor"))
            numbers("i", [item.ndim])
            for fields in (item.shape, item.stride(), [item.storage_offset() + 1]):
                numbers(long, list(fields))
            if is_new(4, ("storage", item.untyped_storage().data_ptr())):
                begin(array_class(item, "Storage"))
                flat = torch.empty(0, dtype=item.dtype).set_(item.untyped_storage())
                numbers(long, [len(flat)])
                if item.dtype == torch.uint8:
                    out.extend(flat.numpy().tobytes() + b"\n" * ascii)
                else:
                    numbers(
                        {"Float": "f", "Double": "d", "Long": long}[CLASSES[item.dtype]],
                        flat.tolist(),
                    )
        else:
            begin(item.class_name)
            write(item.fields)

    write(value)
    path.write_bytes(out)
    return path


def save_big_endian(state, path, *, declared=False):
    """A state dict as a big-endian host saves it."""
    widths = [tensor.itemsize for tensor in state.values()]

    def edit(name, data):
        if name == "byteorder":
            return b"big" if declared else None
        if name.startswith("data/"):
            return np.frombuffer(data, f"u{widths[int(name[5:])]}").byteswap().tobytes()
        return data

    return rezip(save(state, path), edit)
