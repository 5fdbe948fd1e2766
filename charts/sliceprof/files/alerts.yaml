# Prometheus rules for a coordinator's /metrics. Name this file in `rule_files`, or set the chart's prometheusRule.enabled.
groups:
  - name: sliceprof
    rules:
      - alert: SliceprofJobHangs
        expr: sliceprof_job_incident_start_time_seconds{kind="hang"}
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.training_job }} hangs{{ with $labels.ranks }} on rank {{ . }}{{ end }}{{ with $labels.hosts }}
            ({{ . }}){{ end }}{{ with $labels.cause }}: {{ . }}{{ end }}
          dashboard: "{{ $labels.url }}"
      - alert: SliceprofJobCrashed
        expr: sliceprof_job_incident_start_time_seconds{kind="crash"}
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.training_job }} crashed{{ with $labels.ranks }} on rank {{ . }}{{ end }}{{ with $labels.hosts }}
            ({{ . }}){{ end }}{{ with $labels.cause }}: {{ . }}{{ end }}
          dashboard: "{{ $labels.url }}"
      - alert: SliceprofJobSlowedDown
        expr: time() - sliceprof_job_incident_start_time_seconds{kind="slowdown"} > 300
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.training_job }} has slowed down{{ with $labels.ranks }} on rank {{ . }}{{ end }}{{ with $labels.hosts }}
            ({{ . }}){{ end }}{{ with $labels.cause }}: {{ . }}{{ end }}
          dashboard: "{{ $labels.url }}"
      - alert: SliceprofJobPaused
        expr: time() - sliceprof_job_incident_start_time_seconds{kind="pause"} > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.training_job }} has not stepped for ten minutes{{ with $labels.cause }}: {{ . }}{{ end }}"
          dashboard: "{{ $labels.url }}"
      # A job that was deleted looks the same, so this resolves by itself.
      - alert: SliceprofJobSilent
        expr: >-
          sliceprof_job_reporting == 0 and max_over_time(sliceprof_job_reporting[1h]) == 1
          and ignoring (phase) sliceprof_job_phase{phase="training"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No rank of {{ $labels.training_job }} reports, and it was not seen to end"
      - alert: SliceprofJobLosesTime
        expr: >-
          sum without (cause) (delta(sliceprof_job_time_seconds{cause="training"}[1h]))
          / sum without (cause) (delta(sliceprof_job_time_seconds[1h])) < 0.5
          and sliceprof_job_reporting == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.training_job }} trained for {{ $value | humanizePercentage }} of the last hour"
      - alert: SliceprofHasNoLeader
        expr: absent(sliceprof_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No coordinator is serving, so no hang will be noticed
      - alert: SliceprofWebhookFails
        expr: >-
          increase(sliceprof_webhook_posts_total{result="lost"}[15m]) > 0
          or min_over_time(sliceprof_webhook_waiting[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The webhook's messages do not arrive; the coordinator's log says why
