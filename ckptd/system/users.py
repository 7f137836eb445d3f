"""This host's users: who holds a connection, and whom a directory lets in."""

import contextlib
import glob
import ipaddress
import os
import pwd
import socket
import struct
import sys
from pathlib import Path

Endpoint = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ACL_USER, _ACL_OWN_GROUP, _ACL_GROUP = 2, 4, 8


def holder_of(client: Endpoint, server: Endpoint) -> int | None:
    """Return the user whose socket is the client's end of a TCP connection. It does not block.

    None if no process has that socket, or if the kernel lacks sock_diag(7). A socket that has been
    closed lingers with no inode and as root's, so it must not count.
    """
    ips, ports = (_packed(client), _packed(server)), struct.pack("!HH", client[1], server[1])
    family = socket.AF_INET if len(ips[0]) == 4 else socket.AF_INET6
    request = struct.pack("=BBxxi4s16s16sIq", family, socket.IPPROTO_TCP, -1, ports, *ips, 0, -1)
    header = struct.pack("=IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST)
    with (
        contextlib.suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(header + request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
        kind, found_ports, user, inode = struct.unpack_from("=4xH14x4s56xII", answer)
        # For want of the connection, the kernel gives a listener on the client's port.
        if kind == _SOCK_DIAG_BY_FAMILY and found_ports == ports and inode:
            return int(user)
    return None


def holder_in_proc(client: Endpoint, server: Endpoint) -> int | None:
    """As `holder_of`, by way of a list of all sockets. That is slow, but sandboxes have it too."""

    def written(endpoint: Endpoint, size_bytes: int) -> str:
        ip = (bytes(10) + b"\xff\xff" + _packed(endpoint))[-size_bytes:]
        words = (int.from_bytes(ip[at : at + 4], sys.byteorder) for at in range(0, size_bytes, 4))
        return "".join(f"{word:08X}" for word in words) + f":{endpoint[1]:04X}"

    for table, size_bytes in [("tcp6", 16), ("tcp", 4)][: 2 if len(_packed(client)) == 4 else 1]:
        wanted = [written(client, size_bytes), written(server, size_bytes)]
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as file:
            for row in map(str.split, file):
                if row[1:3] == wanted and row[9] != "0":
                    return int(row[7])
    return None


def _packed(endpoint: Endpoint) -> bytes:
    ip = ipaddress.ip_address(endpoint[0])
    return (getattr(ip, "ipv4_mapped", None) or ip).packed


def rights(user: int, directory: Path) -> int:
    """Return the rwx bits that a user has by name or by a group, in its mode or ACL. Blocks."""
    status = directory.stat()
    if user == status.st_uid:
        return status.st_mode >> 6 & 7
    if not (mask := status.st_mode >> 3 & 7):
        return 0
    try:
        acl = list(
            struct.iter_unpack("<HHI", os.getxattr(directory, "system.posix_acl_access")[4:])
        )
    except OSError:
        acl = [(_ACL_OWN_GROUP, mask, 0)]
    by_group: dict[int, int] = {}
    for tag, bits, whose in acl:
        if (tag, whose) == (_ACL_USER, user):
            return int(bits & mask)
        if tag in (_ACL_OWN_GROUP, _ACL_GROUP) and bits & mask:
            by_group[whose if tag == _ACL_GROUP else status.st_gid] = bits & mask
    return max((by_group[group] for group in _groups_among(set(by_group), user)), default=0)


def _groups_among(wanted: set[int], user: int) -> set[int]:
    """The user database says, or else the user's processes, as for a container's user."""
    with contextlib.suppress(KeyError):
        entry = pwd.getpwuid(user)
        if listed := wanted.intersection(os.getgrouplist(entry.pw_name, entry.pw_gid)):
            return listed
    groups: set[int] = set()
    for path in glob.glob("/proc/[0-9]*/status"):
        with contextlib.suppress(OSError, KeyError), open(path, "rb") as file:
            fields = {key: values for key, *values in map(bytes.split, file)}
            if int(fields[b"Uid:"][0]) == user:
                groups.update(map(int, [fields[b"Gid:"][0], *fields[b"Groups:"]]))
    return groups & wanted


def name_of(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return str(user)
