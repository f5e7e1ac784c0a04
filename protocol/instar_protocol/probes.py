"""A service's HTTP server: /metrics for Prometheus, and /healthz and /readyz for Kubernetes."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

_SHUTDOWN_SECONDS = 1


async def serve_probes(
    host: str,
    port: int,
    registry: CollectorRegistry,
    ready: Callable[[], bool],
    problem: Callable[[], str] = lambda: "",
) -> web.AppRunner:
    """Starts the server, and returns the runner whose `cleanup` stops it. Raises OSError if it cannot listen.

    /healthz fails, with that text, while `problem` returns any.
    """

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def healthz(_: web.Request) -> web.Response:
        if cause := problem():
            return web.Response(status=503, text=f"{cause}\n")
        return web.Response(text="ok\n")

    async def readyz(_: web.Request) -> web.Response:
        if ready():
            return web.Response(text="ready\n")
        return web.Response(status=503, text="not ready\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", metrics), web.get("/healthz", healthz), web.get("/readyz", readyz)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner
