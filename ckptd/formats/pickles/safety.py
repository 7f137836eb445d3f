"""Whether loading a pickle would run a command, evaluate code or touch the machine.

What counts is what gets *called*. A pickle may freely name classes, functions and bound methods.
The standard library is refused by default, since ordinary pickling calls only its data types.
Other packages are trusted by default, since ckptd cannot know them, except for well-known ways
to run code. This catches the common attacks; it is no proof that a stranger's file is harmless.
"""

import re
import sys
from collections.abc import Iterator
from typing import Any

from ckptd.formats.pickles.machine import BadPickle, parse
from ckptd.formats.pickles.nodes import Call, Global, Mapping, Pickle, as_bytes, modern_path

_STANDARD = sys.stdlib_module_names | {"popen2"}

# Standard modules whose functions only build values.
_DATA_MODULES = re.compile(
    r"_?(abc|argparse|array|ast|base64|binascii|builtins|cmath|codecs|collections|copy|copyreg"
    r"|dataclasses|datetime|decimal|enum|fractions|functools|itertools|json|math|operator|pathlib"
    r"|random|re|sre|statistics|string|struct|types|typing|uuid|weakref|zlib|zoneinfo)\."
)
_HARMLESS = re.compile(
    r"(logging\.getLogger|time\.struct_time|sys\.intern|(os|posix)\.(\w+_result|terminal_size)"
    r"|(posix|nt|os\.)path\.\w+|unittest\.mock\.\w+)$"
)
_DANGEROUS = re.compile(
    r"builtins\.(eval|exec|execfile|compile|open|file|__import__|breakpoint|input|raw_input"
    r"|exit|quit|globals|locals|vars|help)\b"
    r"|(_?io\.FileIO|codecs\.open|argparse\.FileType|logging\.(\w*FileHandler|handlers|config))"
    r"|(subprocess\.Popen|popen2|_?ctypes\.\w*DLL|_?pickle\._?Unpickler|socket\.SocketType)"
    r"|(tarfile\.TarFile|zipfile\.\w*ZipFile|gzip\.GzipFile|bz2\.BZ2File|lzma\.LZMAFile)"
    r"|(ftplib\.FTP|smtplib\.SMTP|telnetlib\.Telnet|imaplib\.IMAP4|poplib\.POP3|sqlite3\.Conn)"
    r"|(multiprocessing\.[\w.]*(Popen|Pool)|typing\.(get_type_hints|_eval_type)|uuid\._\w*(popen|"
    r"command)|dataclasses\._create_fn|_?weakref\.finalize|operator\.methodcaller\(\))"
    r"|torch\.(serialization\.)?(load|save)$|torch\.(hub|package\.PackageImporter)\b"
    r"|torch\.(jit\.(_serialization\.)?load|(_?ops|classes)\.load_library|from_file)"
    r"|torch\.utils\.(collect_env|cpp_extension|bottleneck)\."
    r"|numpy\.((lib\.\w+\.)?(load|save\w*|memmap)$|testing\.|f2py\.|distutils\.|ctypeslib\.load)"
    r"|(dill|cloudpickle|joblib)\.([\w.]+\.)?loads?$|dill\._dill\._eval_repr"
    r"|pandas\.[\w.]*(read_pickle|eval)$|yaml\.(unsafe_|full_)?load|sympy\.[\w.]*(sympify|parse_expr)"
    r"|(pip|pexpect|psutil\.Popen|paramiko|IPython)\b"
    r"|(requests|httpx)\.(_?api\.)?(get|put|post|request)$"
)
_ESCAPES = re.compile(
    r"\.(__globals__|func_globals|__builtins__|__subclasses__|__loader__|__getattribute__)\b"
)
_FILE_METHODS = re.compile(
    r"pathlib\..*\.(write_\w+|read_\w+|open|unlink|rmdir|rename|replace|touch|chmod|mkdir|\w+_to)$"
)
_MAKES_FUNCTION = re.compile(r".*\.(FunctionType|LambdaType|_create_function|_make_function)\(\)")
_MODULE_AS_ATTRIBUTE = re.compile(
    r"(.*\.)?_?(?=(os|sys|subprocess|builtins|shutil|importlib|pickle)(\.|$))"
)

_ATTRIBUTE_GETTERS = ("builtins.getattr", "dill._dill._getattr")
_IMPORTERS = ("dill._dill._import_module", "cloudpickle.cloudpickle.subimport")
_TYPE_GETTERS = ("dill._dill._load_type", "cloudpickle.cloudpickle._builtin_type")
_PARTIAL = ("functools.partial", "_functools.partial")
# These call one of their arguments, at once or when the pickle goes on to iterate over them.
_INVOKERS = re.compile(
    r"builtins\.(map|filter|iter|apply|sorted|min|max)$|_?functools\.reduce$|_?operator\.call$"
    r"|itertools\.(starmap|accumulate|\w+while|filterfalse|groupby)$|numpy\.(vectorize|apply_)"
    r"|torch\._?tensor\._rebuild_from_type|operator\.methodcaller\(\)"
)
_HOOKS = ("__setstate__", "__setitem__", "append", "extend", "add")  # the unpickler calls these
_DEEPEST = 16


def unsafe_call(pickle: Pickle, depth: int = 0) -> tuple[str, int] | None:
    """Return the first harm that loading would do, and the offset of its opcode, or None."""
    cleared: set[Global] = set()  # harmless however they are called
    for call in pickle.calls:
        if call.callee in cleared:
            continue
        path = _resolve(call.callee)
        is_dangerous = _is_dangerous(path)
        if is_dangerous and not (call.allocates_only and _is_class(path)):
            return f"call {path}", call.start
        if _INVOKERS.match(path):
            for passed in map(_resolve, _leaves(call.args)):
                if _is_dangerous(passed):
                    return f"call {passed} through {path}", call.start
        elif path == "torch.storage._load_from_bytes":
            if action := _unsafe_payload(call, depth):
                return action, call.start
        elif type(call.callee) is Global and not is_dangerous:
            cleared.add(call.callee)
    for target, state, offset in pickle.builds:
        if type(target) is Global:
            return f"overwrite attributes of {target.path}", offset
        for key, value in state.pairs() if type(state) is Mapping else ():
            if isinstance(key, str) and key in _HOOKS and _is_dangerous(_resolve(value)):
                return f"call {_resolve(value)} as {key}", offset
    return None


def _unsafe_payload(call: Call, depth: int) -> str | None:
    """Say what harm the pickles in the argument of `_load_from_bytes` would do.

    That function hands them to an unrestricted `torch.load`.
    """
    data = as_bytes(call.args[0]) if call.args else None
    if data is None or not data.startswith(b"\x80") or depth >= _DEEPEST:
        return "call torch.load on bytes that cannot be inspected"
    at = 0
    for _ in range(5):  # the pickles of a legacy stream
        try:
            inner = parse(data, at)
        except BadPickle as error:
            inner = error.partial
        if found := unsafe_call(inner, depth + 1):
            return f"{found[0]} from an embedded pickle"
        if not (at := inner.end):
            break
    return None


def _leaves(args: tuple[Any, ...]) -> Iterator[Any]:
    for arg in args:
        yield from arg if type(arg) in (tuple, list) else (arg,)


def _resolve(node: Any, depth: int = 0) -> str:
    """A dotted path for a callable. `()` marks a step that is the result of a call."""
    if type(node) is Global:
        return _attribute(node.module, node.name) if "." in node.name else node.path
    if type(node) is not Call:
        return ""
    if depth > _DEEPEST:
        return "an object behind a long chain of calls.__getattribute__"
    callee, args = _resolve(node.callee, depth + 1), node.args
    first = args[0] if args else None
    if callee in _ATTRIBUTE_GETTERS and len(args) >= 2:
        name = args[1] if isinstance(args[1], str) else "__getattribute__"
        return _attribute(_resolve(first, depth + 1), name)
    if callee in _PARTIAL:
        rebuilt = type(node.state) is tuple and node.state
        return _resolve(node.state[0] if rebuilt else first, depth + 1)
    if isinstance(first, str) and callee in _IMPORTERS:
        return first
    if isinstance(first, str) and callee in _TYPE_GETTERS:
        return f"types.{first}"
    return f"{callee}()"


def _attribute(owner: str, name: str) -> str:
    """Return the dotted path of an attribute.

    A module that is reached through another, as in `torch.serialization.os`, is still itself.
    """
    if through := _MODULE_AS_ATTRIBUTE.match(name):
        return name[through.end() :].removesuffix(".__call__")
    return modern_path(owner, name).removesuffix(".__call__")


def _is_class(path: str) -> bool:
    return path.rpartition(".")[2].lstrip("_")[:1].isupper()


def _is_dangerous(path: str) -> bool:
    if _ESCAPES.search(path) or _MAKES_FUNCTION.match(path) or _FILE_METHODS.match(path):
        return True
    if _DANGEROUS.match(path):
        return True
    if path.partition(".")[0] not in _STANDARD or _HARMLESS.match(path):
        return False
    if path.startswith(("builtins.getattr()", "operator.attrgetter()", "operator.getitem()")):
        return True  # a callable that was looked up in a way that hides its name
    return not (_DATA_MODULES.match(path) or _is_class(path))
