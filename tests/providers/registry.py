"""A real registry on loopback."""

import contextlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests.support.parts import cached, fetch, program
from tests.support.podman import DJANGO, django_store
from tests.support.runs import wait_for


@contextlib.contextmanager
def registry(storage, enter=(), port=0):
    """Yields its host and port. `enter` puts it into another network namespace."""
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "config.yml"), Path(folder, "log")
        settings = {"storage": {"filesystem": {"rootdirectory": str(storage)}}, "http": {"addr": f"127.0.0.1:{port}"}}
        config.write_text(json.dumps({"version": "0.1", **settings}))
        with open(log, "w") as output:
            server = subprocess.Popen(
                [*enter, program("docker-registry"), "serve", config], stdout=output, stderr=output
            )
        try:
            yield wait_for(lambda: re.search(r"listening on ([\d.]+:\d+)", log.read_text()))[1]
        finally:
            server.kill()
            server.wait()


def django_registry():
    """A registry's storage that holds DJANGO as `mirror/<its name less "swebench/">`."""
    store = django_store()

    def build(folder):
        source = (
            f"containers-storage:[overlay@{folder}/store+{folder}/run:overlay.imagestore={store}]docker.io/{DJANGO}"
        )
        with registry(folder / "storage") as host:
            target = f"docker://{host}/{DJANGO.replace('swebench', 'mirror')}"
            flags = ["--dest-tls-verify=false", "--dest-compress-level=1", "--dest-compress-format=gzip"]
            fetch("unshare", "--mount", program("skopeo"), "copy", "-q", *flags, source, target)

    return cached(f"registry-{store.parent.name}", build) / "storage"
