"""The bytes of memory that an opcode's result takes, as a node and in the walk over the nodes.

They are rounded up from what CPython 3.11 needs. The text of a string is counted apart.
"""

import pickletools
import re

_BY_NAME = {
    r"EMPTY_SET|FROZENSET|INST|OBJ": 640,
    r"(STACK_)?GLOBAL|EXT\d|.*(UNICODE|STRING).*|(EMPTY_)?DICT|REDUCE|NEWOBJ.*": 256,
    r"(EMPTY_)?LIST|TUPLE\d?|.*PERSID|BUILD|FRAME|.*PUT|MEMOIZE|MARK": 160,
    r".*BYTE.*|.*FLOAT|LONG\d?|(BIN)?INT2?": 64,
    r".*": 24,
}
_NAMES = {ord(info.code): info.name for info in pickletools.opcodes}

OF_OPCODE = [
    next(cost for names, cost in _BY_NAME.items() if re.fullmatch(names, _NAMES.get(code, "")))
    for code in range(256)
]
