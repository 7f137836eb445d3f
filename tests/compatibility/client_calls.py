"""Makes each call of `ckptd.Client`, with whichever ckptd is imported, and prints the answers.

The arguments are a daemon's address, the path of a run below its root `runs`, and a directory for
the results.
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch

import ckptd


def call_all(server, path, out):
    run, answers = f"runs/{path.name}", {}
    with ckptd.Client(server, local=False) as client, ckptd.Client(server) as local:
        names = ("step-1.pt", "step-2.pt", "step-3.pt", "hub/checkpoint-1")
        answers["wait"] = [client.wait(path / name).to_dict() for name in names]
        answers["ls"] = [report.to_dict() for report in client.ls(run)]
        answers["nodes"] = list(map(dataclasses.asdict, client.nodes()))

        series = f"{run}/step-*.pt"
        client.fetch(f"{run}/step-1.pt", out / "whole.pt")
        (out / "updated.pt").write_bytes((out / "whole.pt").read_bytes())
        client.fetch(series, out / "updated.pt")
        local.fetch(series, out / "local.pt")
        client.fetch(f"{run}/hub", out / "hub")

        model = torch.nn.Linear(4, 4)
        answers["load_into"] = client.load_into(model, series, select="model").name
        loaded = {"all": client.load(series), "model": client.load(series, select="model")}
        torch.save(loaded | {"into": dict(model.state_dict())}, out / "loaded.pt")

        answers["tag"] = client.tag(f"{run}/step-1.pt", "prod").to_dict()
        watching = client.watch(series)
        answers["watch"] = [next(watching).name]
        answers["reject"] = client.reject(f"{run}/step-2.pt").to_dict()
        answers["watch"].append(next(watching).name)
        answers["scrub"] = {report.name: problem for report, problem in client.scrub(run)}

        answers["errors"] = []
        for ref in (f"{run}/step-3.pt", run):
            try:
                client.fetch(ref, out / "refused")
            except ckptd.CkptdError as error:
                answers["errors"].append(type(error).__name__)
    return answers


if __name__ == "__main__":
    print(json.dumps(call_all(sys.argv[1], *map(Path, sys.argv[2:]))))
