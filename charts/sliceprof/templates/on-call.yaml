{{- if (.Values.prometheusRule).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- merge (include "sliceprof.metadata" (list . "alerts") | fromYaml) (dict "labels" .Values.prometheusRule.labels) | toYaml | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if (.Values.grafanaDashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- merge (include "sliceprof.metadata" (list . "grafana") | fromYaml) (dict "labels" .Values.grafanaDashboard.labels) | toYaml | nindent 2 }}
data:
  sliceprof.json: {{ .Files.Get "files/grafana.json" | quote }}
{{- end }}
