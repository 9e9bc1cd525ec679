# tideover as a native sidecar (Kubernetes 1.30 or later). Set the two images, and first make the secrets:
#   tideover keygen link && kubectl create secret tls tideover-link --cert link/cert.pem --key link/key.pem
#   kubectl create secret generic tideover-admin --from-literal token="$(openssl rand -hex 16)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: tideover
data:
  tideover.toml: |
    memory = "512MiB"  # half of the container's limit
    # With 25 s for the last requests, this takes up to 175 s. The game's preStop has to outlast it.
    drain = { accept = "30s", sessions = "2min" }

    [admin]
    listen = "0.0.0.0:9901"
    token = "${ADMIN_TOKEN}"

    [[proxy]]
    listen = ["ws://0.0.0.0:7000", "link://0.0.0.0:7443"]
    upstream = "ws://127.0.0.1:9000"
    protocol = "json-rpc"
    link = { cert = "link/tls.crt", key = "link/tls.key" }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: game
spec:
  replicas: 1
  selector:
    matchLabels: { app: game }
  template:
    metadata:
      labels: { app: game }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9901"
    spec:
      terminationGracePeriodSeconds: 210
      securityContext:
        fsGroup: 65532
      initContainers:
        - name: tideover
          image: tideover:latest
          restartPolicy: Always
          ports:
            - { name: players, containerPort: 7000 }
            - { name: link-udp, containerPort: 7443, protocol: UDP }
            - { name: link-tcp, containerPort: 7443, protocol: TCP }
            - { name: admin, containerPort: 9901 }
          env:
            - name: ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: tideover-admin, key: token }
            - name: TIDEOVER_LOG_FORMAT
              value: json
          # The game starts only once this passes, so it must not be /readyz, which waits for the game.
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 5
            timeoutSeconds: 3
          # A sidecar gets SIGTERM only after the game has exited, which is too late to drain.
          lifecycle:
            preStop:
              exec:
                command: [/usr/local/bin/tideover, drain]
          resources:
            requests: { cpu: 250m, memory: 128Mi }
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/tideover, readOnly: true }
            - { name: state, mountPath: /var/lib/tideover }
      containers:
        - name: game
          image: your-game-server:latest
          # Keeps the game up while tideover drains.
          lifecycle:
            preStop:
              sleep: { seconds: 180 }
      volumes:
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap: { name: tideover }
              - secret:
                  name: tideover-link
                  items:
                    - { key: tls.crt, path: link/tls.crt }
                    - { key: tls.key, path: link/tls.key }
        # Outlives a container, not the pod. With several replicas, set `state` to Redis.
        - name: state
          emptyDir: {}
---
# TCP alone works on every cluster, and links then run without UDP. By default EKS and GKE refuse a
# balancer with both protocols: kubernetes-eks.yaml and kubernetes-gke.yaml add UDP there.
apiVersion: v1
kind: Service
metadata:
  name: game
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local
  selector: { app: game }
  ports:
    - { name: players, port: 7000 }
    - { name: link-tcp, port: 7443, protocol: TCP }
