# Expects an image my-app:1 that holds jobs.py, and a secret "orchestrator" with the settings. See docs/deployment.md.
# The services wait for the schema, so everything can be applied at once.
apiVersion: batch/v1
kind: Job
metadata: { name: orchestrator-migrate }
spec:
  ttlSecondsAfterFinished: 60
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: migrate
          image: my-app:1
          command: [orchestrator, migrate]
          envFrom: [secretRef: { name: orchestrator }]
          securityContext: { runAsNonRoot: true, allowPrivilegeEscalation: false }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: orchestrator-core }
spec:
  replicas: 2
  selector:
    matchLabels: { app: orchestrator-core }
  template:
    metadata:
      labels: { app: orchestrator-core }
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
        - name: core
          image: my-app:1
          command: [orchestrator, core, --host, 0.0.0.0, --port, "9100"]
          envFrom: [secretRef: { name: orchestrator }]
          ports: [{ name: http, containerPort: 9100 }]
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, initialDelaySeconds: 10 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 5 }
          resources: { requests: { cpu: 250m, memory: 200Mi } }
          securityContext: { runAsNonRoot: true, allowPrivilegeEscalation: false }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: orchestrator-worker }
spec:
  replicas: 2
  selector:
    matchLabels: { app: orchestrator-worker }
  template:
    metadata:
      labels: { app: orchestrator-worker }
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
        - name: worker
          image: my-app:1
          command: [orchestrator, worker, "jobs:app", --host, 0.0.0.0, --port, "9100"]
          envFrom: [secretRef: { name: orchestrator }]
          ports: [{ name: http, containerPort: 9100 }]
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, initialDelaySeconds: 10 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 5 }
          resources: { requests: { cpu: 250m, memory: 200Mi } }
          securityContext: { runAsNonRoot: true, allowPrivilegeEscalation: false }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: orchestrator-console }
spec:
  replicas: 1
  selector:
    matchLabels: { app: orchestrator-console }
  template:
    metadata:
      labels: { app: orchestrator-console }
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      containers:
        - name: console
          image: my-app:1
          command: [orchestrator, console, --host, 0.0.0.0, --port, "8080"]
          envFrom: [secretRef: { name: orchestrator }]
          ports: [{ name: http, containerPort: 8080 }]
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, initialDelaySeconds: 10 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 5 }
          resources: { requests: { cpu: 250m, memory: 200Mi } }
          securityContext: { runAsNonRoot: true, allowPrivilegeEscalation: false }
