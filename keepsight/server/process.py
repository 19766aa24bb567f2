"""A server in a process of its own on free loopback ports, for benchmarks and tests."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from typing import Self

from keepsight.errors import UnavailableError
from keepsight.server import logs
from keepsight.server.run import Endpoints, serve
from keepsight.settings import Settings


class ServerProcess:
    """Ready once made. `load` names a function from settings to trackers, as `module:function`.

    Ports that `settings` does not set itself are chosen freely.
    """

    def __init__(
        self, settings: Settings, load: str = "keepsight.models.loading:load_trackers"
    ) -> None:
        free = {"http_port", "grpc_port"} - settings.model_fields_set
        settings = settings.model_copy(update=dict.fromkeys(free, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__, load],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        try:
            assert self.process.stdin and self.process.stdout
            print(settings.model_dump_json(), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
            if not line:
                raise UnavailableError("the server stopped before it was ready; its log says why")
        except BaseException:
            self.stop()
            raise
        self.endpoints = Endpoints(**json.loads(line))
        self.url, self.address = self.endpoints.url, self.endpoints.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Drain the server and wait for it to exit."""
        with self.process:
            pass  # Leaving closes its standard input, which is its cue, and waits.


def _main() -> None:
    settings = Settings(**json.loads(sys.stdin.readline()))
    logs.configure(settings.log_format)
    # Standard output is kept for the one line that the parent reads.
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def stop_with_parent() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def report(endpoints: Endpoints) -> None:
        with parent:
            print(json.dumps(asdict(endpoints)), file=parent)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    serve(settings, report, pkgutil.resolve_name(sys.argv[1]))


if __name__ == "__main__":
    _main()
