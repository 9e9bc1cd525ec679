# Prometheus alerts. docs/operations.md says what each means. They work under any job name.
groups:
  - name: tideover
    rules:
      - alert: TideoverDown
        # A target that exported this metric in the last day is a sidecar. One that has drained
        # is gone on purpose, though its pod may stay a target for a while.
        expr: >
          up == 0 and on (job, instance) last_over_time(tideover_config_valid[1d])
          unless on (job, instance) last_over_time(tideover_draining{replaced=""}[10m]) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: TideoverRequestsFailing
        expr: >
          sum by (instance, route) (rate(tideover_requests_total{outcome=~"timeout|upstream_unavailable"}[5m]))
          / sum by (instance, route) (rate(tideover_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The server leaves {{ $value | humanizePercentage }} of {{ $labels.route }} requests unanswered."

      - alert: TideoverStoreFailing
        expr: rate(tideover_store_errors_total{cause!="quota"}[2m]) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use its store, and refuses the requests that need it."

      - alert: TideoverRefusingConnections
        expr: sum by (instance, reason) (rate(tideover_refused_connections_total[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns new connections away: {{ $labels.reason }}."

      - alert: TideoverManySessionsHeld
        expr: tideover_sessions_held > 20 and tideover_sessions_held / tideover_sessions > 0.25
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Over a quarter of the players on {{ $labels.instance }} are cut off."

      - alert: TideoverLinkLossHigh
        expr: rate(tideover_link_lost_packets_total[5m]) / rate(tideover_link_packets_total[5m]) > 0.15
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Links to {{ $labels.instance }} lose {{ $value | humanizePercentage }} of their packets."

      - alert: TideoverConfigRejected
        expr: tideover_config_valid == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejected its changed config, and still runs the old one."
