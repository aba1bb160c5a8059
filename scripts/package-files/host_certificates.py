"""Checks that the installed graftfs trusts a Hub once the host does, and not before.

It adds to the host's certificates, so it is for the roots of scripts/check-package alone.
"""

import contextlib
import http.server
import ssl
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

requests: list[str] = []


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        requests.append(self.path)
        self.send_error(404)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client that distrusts it hangs up.
            super().handle()

    def log_message(self, *_: object) -> None:
        pass


def main(work: Path) -> None:
    key, certificate = work / "key", work / "hub.crt"
    make = "openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=hub -addext"
    names = ["subjectAltName=IP:127.0.0.1", "-keyout", str(key), "-out", str(certificate)]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    hub = http.server.HTTPServer(("127.0.0.1", 0), EmptyHub)
    hub.socket = context.wrap_socket(hub.socket, server_side=True)
    threading.Thread(target=hub.serve_forever, daemon=True).start()

    def ask() -> str:
        command = [f"{sys.prefix}/bin/graftfs", "ls", "hf://some/model"]
        variables = {"HOME": str(work), "HF_ENDPOINT": f"https://127.0.0.1:{hub.server_port}"}
        return subprocess.run(command, env=variables, capture_output=True, text=True).stderr

    error = ask()
    assert "peer certificate" in error and not requests, error
    Path("/usr/local/share/ca-certificates/hub.crt").write_text(certificate.read_text())
    subprocess.run(["update-ca-certificates"], check=True, capture_output=True)
    error = ask()
    assert requests, error


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
