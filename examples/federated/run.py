"""Runs this folder's Flower app on this computer: a real server and two clients, on 127.0.0.1."""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

HOST = "127.0.0.1"
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def service(name: str, port: int, home: Path, *arguments: str) -> Iterator[None]:
    """Starts a Flower service, waits for its port, and later ends it with all that it started."""
    home.mkdir()
    command = [name, "--insecure", f"--host={HOST}", f"--port={port}", *arguments]
    with (home / "log").open("w") as log:
        environment = os.environ | {"FLWR_HOME": str(home)}
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 120
        while not is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{name} did not start:\n{(home / 'log').read_text()}")
            time.sleep(0.2)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="where to save the trained model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.update(OFFLINE, PATH=sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as services:
        home, port = Path(folder), free_port()
        services.enter_context(service("flower-superlink", port, home / "server"))
        for client in range(2):
            arguments = (f"--superlink={HOST}:{port}", f"--node-config=partition-id={client}")
            services.enter_context(
                service("flower-supernode", free_port(), home / str(client), *arguments)
            )

        link = f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{HOST}:{port}"\n'
        (home / "config.toml").write_text(link + "insecure = true\n")
        settings = f"rounds = {options.rounds}\noutput = {json.dumps(str(home / 'model.pt'))}\n"
        (home / "run.toml").write_text(settings)
        run = [
            "flwr",
            "run",
            Path(__file__).parent,
            "here",
            "--stream",
            "--run-config",
            home / "run.toml",
        ]
        subprocess.run(run, env=os.environ | {"FLWR_HOME": folder}, check=True, timeout=500)
        if not (home / "model.pt").exists():
            sys.exit("the run ended without a model")
        options.output.write_bytes((home / "model.pt").read_bytes())


if __name__ == "__main__":
    main()
