"""What the imported ckptd offers, as one fact a line, so that an addition only adds lines.

The one addition that breaks a caller is a new demand. So lines of the form `X requires Y` are
compared the other way round.

As a program, it writes each of `IMPORTED`, and a pickle, into the directory that it is given.
"""

import dataclasses
import enum
import http.client
import importlib
import inspect
import json
import pickle
import re
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import click
import grpc
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

import ckptd
from ckptd.cli import ckptd as group
from ckptd.types.findings import CODES
from ckptd.v1 import ckptd_pb2 as pb

_REQUIRES = " requires "
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__getattr__")
_SAMPLE_VALUES = ("1", "1:loss", "json", "non_finite")  # each setting takes one of these


def broken(then, now):
    """What a user of the offer `then` would miss in the offer `now`."""
    then, now = set(then), set(now)
    gone = [f"gone: {line}" for line in then - now if _REQUIRES not in line]
    demands = (line for line in now - then if _REQUIRES in line)
    return sorted(gone + [f"new: {line}" for line in demands if line.split(_REQUIRES)[0] in then])


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(set(lines))))


# Python


def python(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        yield from describe(f"{module_name}.{name}", getattr(module, name))


def describe(name, value):
    yield name
    if inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value):
            yield f"{name} is asynchronous"
        else:
            yield f"{name} is synchronous"
        yield from _parameters(name, value)


def _class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "ckptd"]
    for base in cls.__mro__[1:-1]:
        is_internal = base in own and base.__name__ not in ckptd.__all__
        if not is_internal and base.__module__ != "enum":  # enum's bases differ between Pythons
            yield f"{name} derives from {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{key} = {member.value!r}" for key, member in cls.__members__.items())
        return
    if inspect.isfunction(cls.__init__):
        yield from _parameters(name, cls.__init__)
    fields = (
        [item.name for item in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    yield from (f"{name}.{field} is a field" for field in fields)
    for key in {key for base in own for key in vars(base)}.difference(fields):
        if key in _PROTOCOLS or not key.startswith("_"):
            yield from describe(f"{name}.{key}", getattr(cls, key))


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters, 1):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name} takes further {'keywords' if p.kind is p.VAR_KEYWORD else 'arguments'}"
            continue
        label = f"argument {place}" if p.kind is p.POSITIONAL_ONLY else p.name
        if p.kind is p.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {label} as argument {place}"
        yield f"{name} takes {label}"
        if p.default is p.empty:
            yield f"{name}{_REQUIRES}{label}"
        else:
            yield f"{name} defaults {label} to {p.default!r}"


def picklable():
    """One of each thing that a user may have put into a pickle."""
    finding = ckptd.Finding(code="empty", severity=ckptd.Severity.INVALID, message="m", hint="h")
    return [
        ckptd.Report(status=ckptd.Status.INVALID, name="runs/a.pt", findings=[finding]),
        finding,
        ckptd.Inert("argparse.Namespace", lr=0.1),
        ckptd.Node(id="1", address="node:7420", release="0", roots=["runs"]),
    ]


def pickled_names():
    for cls in (*map(type, picklable()), ckptd.Status, ckptd.Severity):
        yield f"{cls.__module__} {cls.__qualname__}"


# The command line


def _commands():
    context = click.Context(group, **group.context_settings)
    yield "ckptd", group, context
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield f"ckptd {name}", command, click.Context(command, context)


def commands():
    for name, command, context in _commands():
        yield name
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        for param in command.get_params(context):
            is_argument = param in arguments
            labels = [*param.opts, *param.secondary_opts]
            for label in [f"argument {arguments.index(param) + 1}"] if is_argument else labels:
                yield from (f"{name} {label} {fact}" for fact in _facts(param))
                if param.required:
                    yield f"{name}{_REQUIRES}{label}"


def _facts(param):
    info = param.to_info_dict()
    if info.get("is_flag"):
        yield f"is a switch, {'on' if info['default'] else 'off'} by default"
    else:
        yield "takes a value"
        if info["default"] is not None:
            yield f"defaults to {info['default']}"
    if param.multiple or param.nargs == -1:
        yield "can be repeated"
    yield from (f"can be {choice}" for choice in info["type"].get("choices", ()))
    variables = [param.envvar] if isinstance(param.envvar, str) else param.envvar or ()
    yield from (f"is read from {variable}" for variable in variables)


def config():
    """Each key is tried in a file of its own. A key is named after its variable."""
    with tempfile.TemporaryDirectory() as scratch:
        parse = partial(_parse_with_config, Path(scratch, "ckptd.toml"))
        for name, command, context in _commands():
            for param in command.params:
                if not (param.envvar and param.expose_value):
                    continue
                key = param.envvar.removeprefix("CKPTD_").lower()
                for spelling in {key, key.replace("_", "-")}:
                    line = f"{spelling} = {json.dumps(_sample(param))}"
                    parsed = parse(command, context, line)
                    if parsed and parsed.get_parameter_source(param.name).name == "DEFAULT_MAP":
                        yield f"{spelling} is read by {name}"
                    if name == "ckptd serve" and parse(command, context, f'[runs."*"]\n{line}'):
                        yield f"{spelling} can be set by run"


def _sample(param):
    for value in _SAMPLE_VALUES:
        try:
            param.type.convert(value, param, None)
        except click.BadParameter:
            continue
        return value
    return next(iter(getattr(param.type, "choices", ())), "")


def _parse_with_config(path, command, context, text):
    """Only parses: the command is not run. None if the file is refused."""
    path.write_text(text)
    arguments = ["x" for param in command.params if param.required]
    try:
        return command.make_context(None, ["--config", str(path), *arguments], context.parent)
    except (ckptd.CkptdError, click.ClickException):
        return None


# gRPC


def protocol():
    pb.DESCRIPTOR.CopyToProto(file := FileDescriptorProto())
    for service in file.service:
        for call in service.method:
            request = "stream " * call.client_streaming + call.input_type
            response = "stream " * call.server_streaming + call.output_type
            yield f"rpc {file.package}.{service.name}/{call.name}({request}) returns ({response})"
    yield from _types(file.package, file.message_type, file.enum_type)


def _types(scope, messages, enums):
    for each in enums:
        yield from (f"enum {scope}.{each.name}: {v.name} = {v.number}" for v in each.value)
    for message in messages:
        yield f"message {(name := f'{scope}.{message.name}')}"
        for field in message.field:
            label = "repeated " * (field.label == field.LABEL_REPEATED)
            label += "optional " * field.proto3_optional
            kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            yield f"message {name}: {field.name} = {field.number}, {label}{field.type_name or kind}"
        yield from _types(name, message.nested_type, message.enum_type)


IMPORTED = {
    "python": partial(python, "ckptd"),
    "lightning": partial(python, "ckptd.lightning"),
    "transformers": partial(python, "ckptd.transformers"),
    "commands": commands,
    "config": config,
    "protocol": protocol,
    "findings": CODES.keys,
}


# What only a running daemon shows. It needs --etcd, --remote and --max-store-size, and `report` is
# of a transformers directory that is alone in a run directly below its root.


def services(daemon, report):
    with grpc.insecure_channel(daemon.grpc) as channel:
        return list(ProtoReflectionDescriptorDatabase(channel).get_services())


def metrics(daemon, report):
    for family in text_string_to_metric_families(daemon.get("/metrics")[1]):
        if family.name.startswith("ckptd_"):
            for sample in family.samples:
                yield f"{sample.name} is of a {family.type}"
                yield from (f"{sample.name} has the label {label}" for label in sample.labels)
                if status := sample.labels.get("status"):
                    yield f"{sample.name} has the status {status}"


_ROUTES = (  # a server cannot be asked for these, so a release that adds one adds it here
    "GET /",
    "GET /?run={run}",
    "GET /save?name={name}&version={version}",
    "GET /metrics",
    "GET /healthz",
    "GET /readyz",
    "GET /api/models/{run}",
    "GET /api/models/{root}/revision/{revision}",
    "GET /api/models/{root}/tree/{version}",
    "GET /{run}/resolve/main/config.json",
    "GET /{root}/resolve/{revision}/config.json",
    "GET /{root}/resolve/{version}/config.json",
    "HEAD /{root}/resolve/{version}/config.json",
    "POST /ckptd.v1/read",
)
_HEADERS = ("Accept-Ranges", "ETag", "X-Repo-Commit")


def routes(daemon, report):
    root, revision, _ = report.name.split("/")
    words = {"root": root, "revision": revision, "run": f"{root}/{revision}"}
    read = pb.ReadRequest(version=report.version, ranges=[pb.Range(size_bytes=1)], unchecked=True)
    for route in _ROUTES:
        method, path = route.format(name=report.name, version=report.version, **words).split()
        with closing(http.client.HTTPConnection(daemon.http, timeout=30)) as connection:
            connection.request(method, path, read.SerializeToString() if method == "POST" else None)
            response = connection.getresponse()
            body = response.read()
        kind = response.headers.get_content_type()
        yield f"{route} answers {response.status} with {kind}"
        yield from (f"{route} sends {name}" for name in _HEADERS if name in response.headers)
        if kind == "application/json":
            yield from (f"{route} gives {key}" for key in re.findall(r'"(\w+)":', body.decode()))


SERVED = {"services": services, "metrics": metrics, "routes": routes}


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for part, lines in (IMPORTED | {"pickled-names": pickled_names}).items():
        write(target / f"{part}.txt", lines())
    (target / "objects.pickle").write_bytes(pickle.dumps(picklable(), protocol=4))
