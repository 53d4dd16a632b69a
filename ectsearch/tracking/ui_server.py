"""The server process of `ectsearch ui`: MLflow's application, served only under a secret path.

A path is used instead of a cookie, which a browser would also send to other accounts' servers on the same host.
"""

import hmac
import json
import os
import socket
import sys
import threading

import uvicorn
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class SecretPathMiddleware:
    """Forwards `/{secret}/path` to `app` as `/path`, and rejects every other request."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self.app, self.prefix = app, f"/{secret}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        length = len(self.prefix)
        prefix, path = scope["raw_path"][:length], scope["raw_path"][length:]
        if not hmac.compare_digest(prefix, self.prefix) or path[:1] not in (b"", b"/"):
            await PlainTextResponse("Open the link that `ectsearch ui` printed.\n", 403)(scope, receive, send)
        elif not path:
            # The UI's URLs are relative, so they require the trailing slash.
            await RedirectResponse(f"{prefix.decode()}/")(scope, receive, send)
        else:
            await self.app({**scope, "path": scope["path"][length:], "raw_path": path}, receive, send)


def _load_mlflow_app(uri: str) -> ASGIApp:
    from mlflow.server.asgi import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(uri, uri, "mlartifacts")
    return app


def _exit_with_parent() -> None:
    """Terminate this server process when the parent's pipe closes, even while MLflow is still loading."""
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    """Read the settings from standard input, where other accounts cannot see them, and serve until it closes."""
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    app = SecretPathMiddleware(_load_mlflow_app(settings["uri"]), settings["secret"])
    # An access log would contain the secret. The lifespan handler only cleans up Docker for MLflow's assistant.
    config = uvicorn.Config(
        app, access_log=False, lifespan="off", ws="none", headers=[("Referrer-Policy", "strict-origin")]
    )
    uvicorn.Server(config).run([socket.socket(fileno=settings["descriptor"])])


if __name__ == "__main__":
    main()
