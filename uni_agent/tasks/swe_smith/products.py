"""Remove from the agent's sandbox the build products of the working code, which hold the fix.

Only files that git ignores are removed. Those are no part of a patch, and grading has a sandbox of its own, so neither
their removal nor a rebuild by the agent can change a verdict.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from uni_agent.sandbox.quoting import quote
from uni_agent.tasks.patch import diffs

_FOLDERS = "dist build out target lib cjs esm coverage .cache"
_SHORTEST_LINE = 30  # a shorter line may well be in a file that has nothing to do with the fix
_REMOVE = "xargs -0r rm -rf --"

# In the list that Cargo keeps of a crate's sources, only the project's own crates have relative paths.
_CARGO = rf"""
{{ products '/deps/[^/]+\.d$' | xargs -0r grep -lZE '^[^/#][^:]*\.rs:$' -- || :; }} |
  sed -zE 's/.*(-[0-9a-f]+)\.d$/\1/' | tr '\0' '\n' >$own/crates
{{ grep -zFf $own/crates $own/products || :; }} | {_REMOVE}
products '(^|/)target/(.*/)?(debug|release)/(incremental/|examples/|[^/]+$)' | {_REMOVE}
rm $own/crates
"""


def remove_products(bug: bytes) -> str:
    """A script for `Setup.hide`."""
    parts = [part for part in diffs.sections(bug) if part.source]
    paths = [PurePosixPath(diffs.printable(part.source)) for part in parts if part.source]
    folders = [quote(f":(glob)**/{name}/**") for name in _FOLDERS.split()]
    installed = [quote(f":(glob,exclude)**/{name}/**") for name in ("node_modules", "vendor", "site-packages")]
    bundles = sorted({quote(str(parent / "dist")) for path in paths for parent in path.parents})
    classes = [f"{path.parent.name}/{path.stem}.class" for path in paths if path.suffix in (".java", ".kt", ".scala")]
    ignored = "ls-files -z --others --ignored --exclude-per-directory=.gitignore --"
    steps = [
        f"git {ignored} {' '.join(folders + installed)} >$own/products",
        'products() { grep -zE "$1" $own/products || :; }',
        _remove_holders(".", "-I", _fixed_lines(parts)),
        _remove_holders(r"\.[jw]ar$", "-a", classes),  # an archive's list of files is not compressed
        f"git --literal-pathspecs {ignored} {' '.join(bundles)} | {_REMOVE}" if bundles else "",
        _CARGO if any(path.suffix == ".rs" for path in paths) else "",
        "rm $own/products",
    ]
    return "\n".join(steps)


def _fixed_lines(parts: Iterable[diffs.Section]) -> list[str]:
    """The long lines that the bug takes out and does not put back elsewhere."""
    text = b"".join(part.text for part in parts).decode(errors="replace")
    removed, kept = (
        {line.strip() for line in re.findall(pattern, text, re.MULTILINE)} for pattern in (r"^-(?!--)(.*)", "^[+ ](.*)")
    )
    return sorted(line for line in removed - kept if len(line) >= _SHORTEST_LINE and "\0" not in line)


def _remove_holders(names: str, mode: str, texts: list[str]) -> str:
    """A script that removes each product whose path matches `names` and that holds one of `texts`."""
    if not texts:
        return ""
    return f"""printf '%s\\n' {" ".join(map(quote, texts))} >$own/texts
{{ products {quote(names)} | xargs -0r grep -slZF {mode} -D skip -f $own/texts -- || :; }} | {_REMOVE}
rm $own/texts"""
