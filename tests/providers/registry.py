"""A real registry on loopback."""

import contextlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

from tests.support.parts import cached, fetch, program
from tests.support.podman import DEBIAN, DJANGO, debian_store, django_store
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


def mirror():
    """A registry's storage that holds DEBIAN and DJANGO, each as `mirror/<the last part of its name>`."""
    stores = {DEBIAN: debian_store(), DJANGO: django_store()}

    def build(folder):
        with registry(folder / "storage") as host:
            for image, store in stores.items():
                source = f"containers-storage:[overlay@{folder}/store+{folder}/run:overlay.imagestore={store}]"
                flags = ["--dest-tls-verify=false", "--dest-compress-level=1", "--dest-compress-format=gzip"]
                fetch("unshare", "--mount", program("skopeo"), "copy", "-q", *flags, f"{source}docker.io/{image}",
                      f"docker://{host}/mirror/{image.partition('/')[2]}")  # fmt: skip

    return cached(f"mirror-{stores[DJANGO].parent.name}", build) / "storage"
