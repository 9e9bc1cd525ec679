# On EKS, this takes the place of the Service in kubernetes.yaml, and adds the link's UDP. It needs the
# AWS Load Balancer Controller 2.13 or later. A Service's class cannot change, so first:
#   kubectl delete service game
apiVersion: v1
kind: Service
metadata:
  name: game
  annotations:
    service.beta.kubernetes.io/aws-load-balancer-scheme: internet-facing
    service.beta.kubernetes.io/aws-load-balancer-nlb-target-type: ip
    service.beta.kubernetes.io/aws-load-balancer-enable-tcp-udp-listener: "true"
    # Without the first, all players have the balancer's address. Without the second, sessions are
    # cut when their pod starts to drain.
    service.beta.kubernetes.io/aws-load-balancer-target-group-attributes: preserve_client_ip.enabled=true,deregistration_delay.connection_termination.enabled=false
    service.beta.kubernetes.io/aws-load-balancer-healthcheck-protocol: http
    service.beta.kubernetes.io/aws-load-balancer-healthcheck-port: "9901"
    service.beta.kubernetes.io/aws-load-balancer-healthcheck-path: /readyz
spec:
  type: LoadBalancer
  loadBalancerClass: service.k8s.aws/nlb
  selector: { app: game }
  ports:
    - { name: players, port: 7000 }
    - { name: link-tcp, port: 7443, protocol: TCP }
    - { name: link-udp, port: 7443, protocol: UDP }
