"""A real Chromium that can reach nothing but loopback."""

import shutil

CHROMIUM = shutil.which("chromium")

LAUNCH = {
    "executable_path": CHROMIUM,
    "args": [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--disable-sync",
        "--no-first-run",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
}
