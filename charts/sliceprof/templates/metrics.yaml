{{- if .Values.serviceMonitor.enabled }}
{{- $this := list . "metrics" }}
# A Service of its own, so that exposing the coordinator's does not expose the metrics.
apiVersion: v1
kind: Service
metadata: {{- include "sliceprof.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "sliceprof.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: metrics, port: 7452, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge (include "sliceprof.metadata" $this | fromYaml) (dict "labels" .Values.serviceMonitor.labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "sliceprof.selector" $this | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
