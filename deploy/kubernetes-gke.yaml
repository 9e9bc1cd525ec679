# On GKE, apply this after kubernetes.yaml to add the link's UDP: two Services that share one address.
# Reserve that address in the cluster's region, and write it in both places:
#   gcloud compute addresses create game --region REGION
apiVersion: v1
kind: Service
metadata:
  name: game
spec:
  type: LoadBalancer
  loadBalancerIP: 192.0.2.1
  externalTrafficPolicy: Local
  selector: { app: game }
  ports:
    - { name: players, port: 7000 }
    - { name: link-tcp, port: 7443, protocol: TCP }
---
apiVersion: v1
kind: Service
metadata:
  name: game-udp
spec:
  type: LoadBalancer
  loadBalancerIP: 192.0.2.1
  externalTrafficPolicy: Local
  selector: { app: game }
  ports:
    - { name: link-udp, port: 7443, protocol: UDP }
