"""/healthz, /readyz and /metrics."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from orchestrator.monitoring.metrics import Metrics
from orchestrator.monitoring.readiness import Readiness
from orchestrator.runtime import Runtime


def monitoring_routes(runtime: Runtime, *, deployment: bool = True, has_loops: bool = False) -> list[Route]:
    """Call this on the service's event loop. The routes may then be served from any one loop."""
    readiness = Readiness(runtime, has_loops=has_loops)
    metrics = Metrics(runtime, readiness, deployment=deployment)

    async def healthz(_: Request) -> Response:
        """Restarting mends no outage, so this asks nothing of PostgreSQL or Kafka."""
        return JSONResponse({"alive": True})

    async def readyz(_: Request) -> Response:
        problems = await readiness.problems()
        return JSONResponse({"ready": not problems, "problems": problems}, 503 if problems else 200)

    async def scrape(_: Request) -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [Route("/healthz", healthz), Route("/readyz", readyz), Route("/metrics", scrape)]
