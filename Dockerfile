# One image for every service. Build on it to add your own app: see docs/deployment.md.
FROM python:3.15-slim AS build
RUN python -m venv /opt/venv
WORKDIR /source
COPY . .
RUN PIP_CONSTRAINT=constraints.txt /opt/venv/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.15-slim
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin orchestrator
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
# A number, so that Kubernetes can tell that it is not root.
USER 10001
CMD ["orchestrator", "--help"]
