{{- if .Values.networkPolicy.enabled }}
{{- $coordinator := list . "coordinator" }}
{{- $agent := list . "agent" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sliceprof.metadata" $coordinator | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sliceprof.selector" $coordinator | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
      from:
        - podSelector:
            matchLabels: {{- include "sliceprof.selector" $agent | nindent 14 }}
        - podSelector:
            matchLabels: {{- include "sliceprof.selector" $coordinator | nindent 14 }}
        {{- with .Values.networkPolicy.callers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    - ports: [{port: metrics}]
      {{- with .Values.networkPolicy.scrapers }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- if .Values.agent.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "sliceprof.metadata" $agent | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "sliceprof.selector" $agent | nindent 6 }}
  policyTypes: [Ingress]
  {{- if .Values.agent.inJob.enabled }}
  ingress:
    - ports: [{port: in-job}]
  {{- end }}
{{- end }}
{{- end }}
