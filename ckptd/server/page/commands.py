"""Commands that work as they are pasted. They name the files of secrets, and never hold one."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ckptd.layouts import names
from ckptd.server.page.saves import Save
from ckptd.types.report import Status


class Command(NamedTuple):
    """A command to copy. If it has no text, `purpose` says why it cannot be run."""

    title: str
    purpose: str
    text: str


@dataclass(frozen=True)
class Commands:
    """Makes the commands for one request, with the flags that reach this daemon."""

    _server: str
    _files: Mapping[str, str]

    @property
    def names_files(self) -> bool:
        return bool(self._files)

    def fetch(self, save: Save) -> str:
        """It may be run in the run's folder, where daemons pass over a temporary name."""
        return self._line("fetch", _ref(save), f"./fetched.tmp/{names.leaf_of(save.name)}")

    def judge(self, name: str) -> str:
        return self._line("wait", name)

    def of(self, save: Save, way_back: Save | None, path: str | None) -> list[Command]:
        """List the commands that apply to a save.

        For a bad save, the command to resume fetches `way_back`, the good one before it.
        """
        found = []
        if good := (save if save.is_good and save.can_be_fetched else way_back):
            which = "it" if good is save else f"{good.label}, the good save before it"
            purpose = f'Fetch {which}. Give the trainer "$resume".'
            found.append(Command("Resume", purpose, f"resume=$({self.fetch(good)})"))
        if save.can_be_fetched:
            found.append(Command("Fetch", "A verified copy, for the CPU.", self.fetch(save)))
        if path:
            inspect = f"ckptd inspect {quoted(path)}"
            found.append(Command("Inspect", "The trainer's own copy, on its host.", inspect))
        if save.is_rejected and save.has_verdict:
            found.append(self._order("Restore", "Undo its rejection.", "reject --undo", save))
        elif save.has_verdict:
            if save.is_accepted:
                found.append(self._order("Doubt", "Make it suspect again.", "accept --undo", save))
            elif save.report.status is Status.SUSPECT:
                found.append(self._order("Accept", "If it is fine, make it valid.", "accept", save))
            effect = "Withdraw it, and end its alarm." if save.is_bad else "Stop serving it."
            found.append(self._order("Reject", effect, "reject", save))
        return found

    def _order(self, title: str, purpose: str, verb: str, save: Save) -> Command:
        if "admin_token_file" in self._files:
            return Command(title, purpose, self._line(verb, _ref(save), token="admin_token_file"))
        if "token_file" in self._files:
            return Command(title, "The daemon refuses this: it has no --admin-token-file.", "")
        return Command(title, purpose, self._line(verb, _ref(save)))

    def _line(self, verb: str, *arguments: str, token: str = "token_file") -> str:
        files, flags = self._files, ["--server", quoted(self._server)]
        if token in files:
            flags += ["--token-file", _or_else(token, files[token])]
        if "tls_cert" in files:  # gRPC takes a server's own certificate for its CA
            flags += ["--tls-ca", _or_else("tls_ca", files["tls_cert"])]
        if "tls_client_ca" in files:  # as the daemon's peers do
            flags += ["--client-cert", _or_else("client_cert", files["tls_cert"])]
            flags += ["--client-key", _or_else("client_key", files["tls_key"])]
        words = list(map(quoted, arguments))
        ordered = [*flags, "--", *words] if arguments[0].startswith("-") else [*words, *flags]
        return " ".join(["ckptd", verb, *ordered])


def _ref(save: Save) -> str:
    return f"{save.name}@{save.report.version[:12]}" if save.report.version else save.name


def _or_else(setting: str, path: str) -> str:
    """Return shell text for the setting's variable, or the daemon's file if that is unset.

    On another host, the user has to set the variable.
    """
    variable = f"CKPTD_{setting.upper()}"
    if quoted(path) == path:
        return f'"${{{variable}:-{path}}}"'
    return f'"${{{variable}:-$(printf %s {quoted(path)})}}"'


def quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    spelt = (
        chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in os.fsencode(word)
    )
    return f"$'{''.join(spelt)}'"
