"""Read commits and patch files from the user's repository, on the host."""

from __future__ import annotations

import email
import email.policy
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from uni_agent.errors import BadInput
from uni_agent.files import open_input, user_path
from uni_agent.tasks.patch import diffs
from uni_agent.tasks.patch.snapshot import PATCH_LIMIT

DIFF = ("diff-tree", "-r", "--patch", "--binary", "--no-renames", "--ignore-submodules")


@dataclass(frozen=True)
class Change:
    name: str  # a commit's hash, or a patch file's name without its suffix
    base: str | None  # the commit that it starts from; the first commit of a repository has none
    patch: bytes
    message: str


class Repository:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.name = user_path(folder).resolve().name.removesuffix(".git")
        self.git("rev-parse", "--git-dir")

    def git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "-C", os.path.expanduser(self.folder), *arguments]
        try:
            done = subprocess.run(command, input=stdin, capture_output=True, check=False)
        except FileNotFoundError:
            raise BadInput("git is not installed. Install it.") from None
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise BadInput(f"git cannot read {self.folder}: {reason}. Check --repo, and the commits that you named.")
        return done.stdout

    def commit(self, revision: str) -> str:
        return self.git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()

    def commits(self, revisions: list[str]) -> list[str]:
        """Each revision is a commit or a range. In a range, a merged branch is one change."""
        found: list[str] = []
        for revision in revisions:
            if ".." in revision:
                listed = self.git("rev-list", "--reverse", "--first-parent", "--end-of-options", revision, "--")
                found += listed.decode().split()
            else:
                found.append(self.commit(revision))
        return list(dict.fromkeys(found))

    def change(self, commit: str) -> Change:
        text = self.git("log", "-1", "--no-show-signature", "--encoding=UTF-8", "--format=%P%n%B", commit, "--")
        parents, _, message = text.decode(errors="replace").partition("\n")
        if not parents:
            return Change(commit, None, b"", message)
        base = parents.split()[0]
        return Change(commit, base, self.git(*DIFF, base, commit), message)

    def pack_of_tree(self, commit: str) -> tuple[str, bytes]:
        """The id of a commit's tree, and a git pack of all its files."""
        tree = self.git("rev-parse", f"{commit}^{{tree}}")
        return tree.decode().strip(), self.git("pack-objects", "-q", "--revs", "--stdout", stdin=tree)


def read_patch(path: str, base: str) -> Change:
    """A file from `git diff` or `git format-patch`. Text before the diff is its message."""
    with open_input(path) as file:
        data = file.read(PATCH_LIMIT + 1)
    if len(data) > PATCH_LIMIT:
        raise BadInput(f"{path} is larger than the limit of {PATCH_LIMIT >> 20} MiB for a patch.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8, or name its commit with --commits.") from None
    if re.search(r"^diff --git .*\r$", text, re.MULTILINE):  # git never ends this line so: the whole file was converted
        text = text.replace("\r\n", "\n")
    patch = diffs.from_row(re.sub(r"^-- \n\d[^\n]*\n*\Z", "", text, flags=re.MULTILINE))
    parts = diffs.sections(patch)
    if not parts:
        raise BadInput(f"{path} is not a patch. Give the output of `git diff` or `git format-patch`.")
    body = b"".join(part.text for part in parts)
    return Change(Path(path).stem, base, body, _message(patch[: len(patch) - len(body)].decode()))


def _message(head: str) -> str:
    if not re.match(r"From [0-9a-f]{40}", head):
        return head
    headers, _, body = head.partition("\n---\n")[0].partition("\n\n")
    subject = email.message_from_string(headers, policy=email.policy.default)["subject"] or ""
    return re.sub(r"^\[PATCH[^\]]*\]\s*", "", subject) + "\n\n" + body
