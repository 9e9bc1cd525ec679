# Prometheus alerts. They work under any job name.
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
          description: "Its players are probably cut off. Read the last lines of its log, and check whether it ran out of memory."

      - alert: TideoverRequestsFailing
        expr: >
          sum by (instance, route) (rate(tideover_requests_total{outcome=~"timeout|upstream_unavailable"}[5m]))
          / sum by (instance, route) (rate(tideover_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The server leaves {{ $value | humanizePercentage }} of {{ $labels.route }} requests unanswered."
          description: "They time out or find no server, so look at the game server. /requests on the admin port shows whose outcome is unknown."

      - alert: TideoverStoreFailing
        expr: rate(tideover_store_errors_total{cause!="quota"}[2m]) > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use its store, and refuses the requests that need it."
          description: "All other traffic still flows. Look at the cause label, and then at the disk or Redis."

      - alert: TideoverRefusingConnections
        expr: sum by (instance, reason) (rate(tideover_refused_connections_total[5m])) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns new connections away: {{ $labels.reason }}."
          description: "The reason shows whether to raise a limit, add a sidecar or look for a flood."

      - alert: TideoverManySessionsHeld
        expr: tideover_sessions_held > 20 and tideover_sessions_held / tideover_sessions > 0.25
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Over a quarter of the players on {{ $labels.instance }} are cut off."
          description: "Their sessions end after `hold`. Look at the network on your side, or for one mobile operator's outage."

      - alert: TideoverLinkLossHigh
        expr: rate(tideover_link_lost_packets_total[5m]) / rate(tideover_link_packets_total[5m]) > 0.15
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Links to {{ $labels.instance }} lose {{ $value | humanizePercentage }} of their packets."
          description: "That is more than players' own networks explain. Look for a full uplink, or something that polices UDP."

      - alert: TideoverConfigRejected
        expr: tideover_config_valid == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejected its changed config, and still runs the old one."
          description: "A restart may fail on the new file. Read the log, or run `tideover check`."
