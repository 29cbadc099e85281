# Untried: no cluster has run this. It is a pool of three caches, which a router finds with
#
#     pool.default.dns = "cache.default.svc.cluster.local:11211"
apiVersion: v1
kind: Service
metadata:
  name: cache
spec:
  # Each key belongs to one pod, so clients need every address and no load balancer.
  clusterIP: None
  selector: { app: cache }
  ports:
    - { name: memcache, port: 11211 }
    - { name: metrics, port: 9150 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cache
spec:
  serviceName: cache
  replicas: 3
  podManagementPolicy: Parallel
  # A new pod is cold. This lets it fill before an update replaces the next.
  minReadySeconds: 60
  selector:
    matchLabels: { app: cache }
  template:
    metadata:
      labels: { app: cache }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        # This usually denies io_uring, and the server then uses epoll.
        # A Localhost profile that allows the three io_uring_* calls is faster.
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: lookaside
          image: lookaside:0.1.0
          # The image listens on all addresses of IPv4 and IPv6, and pins no cores.
          args:
            - --metrics=*:9150
            - --memory-limit=1024
            - --threads=2
            - --memory-file=/cache/items
            # Deletes fail while a container restarts, so its old items may be stale.
            # They are kept only if you add --max-downtime or --follow.
            - --cold-after-downtime
            - --log-format=json
          ports:
            - { name: memcache, containerPort: 11211 }
            - { name: metrics, containerPort: 9150 }
          # The file counts as the container's memory. The rest is for connections.
          resources:
            requests: { cpu: "2", memory: 1280Mi }
            limits: { memory: 1280Mi }
          startupProbe:
            httpGet: { path: /health, port: metrics }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /health, port: metrics }
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        # It outlives the container, but not the pod.
        - name: cache
          emptyDir: { medium: Memory }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cache
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: cache }
