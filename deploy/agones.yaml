# tideover in front of each game server of an Agones fleet (Agones 1.57 or later, which gives ports to
# native sidecars). Set the two images, and first make the secrets:
#   tideover keygen link && kubectl create secret tls tideover-link --cert link/cert.pem --key link/key.pem
#   kubectl create secret generic tideover-admin --from-literal token="$(openssl rand -hex 16)"
# An allocation returns the node's address and ports. Players dial `players`, and edges `link-udp`,
# which has the same number as `link-tcp`. Open Agones's port range in the firewall for TCP and UDP.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tideover-agones
data:
  tideover.toml: |
    memory = "128MiB"  # half of the container's limit

    [admin]
    listen = "0.0.0.0:9901"
    token = "${ADMIN_TOKEN}"

    [[proxy]]
    listen = ["ws://0.0.0.0:7000", "link://0.0.0.0:7443"]
    upstream = "ws://127.0.0.1:9000"
    protocol = "json-rpc"
    link = { cert = "link/tls.crt", key = "link/tls.key" }
---
apiVersion: agones.dev/v1
kind: Fleet
metadata:
  name: game
spec:
  replicas: 2
  template:
    spec:
      container: game
      # The game's own port is not listed, so that players cannot go round the rules.
      ports:
        - { name: players, container: tideover, containerPort: 7000, protocol: TCP }
        - { name: link, container: tideover, containerPort: 7443, protocol: TCPUDP }
      template:
        metadata:
          annotations:
            prometheus.io/scrape: "true"
            prometheus.io/port: "9901"
        spec:
          terminationGracePeriodSeconds: 60
          securityContext:
            fsGroup: 65532
          initContainers:
            - name: tideover
              image: tideover:latest
              restartPolicy: Always
              env:
                - name: ADMIN_TOKEN
                  valueFrom:
                    secretKeyRef: { name: tideover-admin, key: token }
              # The game starts only once this passes, so no server is Ready before its sidecar.
              startupProbe:
                httpGet: { path: /healthz, port: 9901 }
                periodSeconds: 1
                failureThreshold: 30
              # A sidecar gets SIGTERM only after the game has exited, which is too late to drain.
              lifecycle:
                preStop:
                  exec:
                    command: [/usr/local/bin/tideover, drain]
              resources:
                requests: { cpu: 50m, memory: 64Mi }
                limits: { memory: 256Mi }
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
            # It calls the Agones SDK as before, and listens on port 9000.
            - name: game
              image: your-game-server:latest
              # Keeps the game up while tideover drains.
              lifecycle:
                preStop:
                  sleep: { seconds: 30 }
          volumes:
            - name: config
              projected:
                defaultMode: 0440
                sources:
                  - configMap: { name: tideover-agones }
                  - secret:
                      name: tideover-link
                      items:
                        - { key: tls.crt, path: link/tls.crt }
                        - { key: tls.key, path: link/tls.key }
            # Ends with the match. For records that outlive it, set `state` to Redis.
            - name: state
              emptyDir: {}
