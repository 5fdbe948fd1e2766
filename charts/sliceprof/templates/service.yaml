{{- $this := list . "coordinator" }}
{{- $values := .Values.coordinator }}
{{- $tlsSecret := include "sliceprof.tlsSecret" . }}
{{- $tls := dict }}
{{- with $tlsSecret }}
{{- $tls = dig "data" dict (lookup "v1" "Secret" $.Release.Namespace .) }}
{{- end }}
{{- if and $tlsSecret (not .Values.tls.secretName) }}
{{- /* Made once: an upgrade keeps what it finds. The CA's key is kept nowhere, so it signs nothing else. */}}
{{- if not $tls }}
{{- $service := printf "%s-coordinator" (include "sliceprof.name" .) }}
{{- $host := printf "%s.%s.svc" $service .Release.Namespace }}
{{- $names := list $host (printf "%s.cluster.local" $host) (trimSuffix ".svc" $host) $service "localhost" }}
{{- $ca := genCA "sliceprof CA" 3650 }}
{{- $certificate := genSignedCert $service (list "127.0.0.1" "::1") $names 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata: {{- include "sliceprof.metadata" (list . "tls") | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $tls | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "sliceprof.metadata" $this | nindent 2 }}
  {{- /* Pods of other namespaces read these two. They can mount no Secret of this one, and a CA's certificate is none. */}}
  {{- $forPods := dict }}
  {{- if (.Values.run).enabled }}
  {{- $_ := set $forPods "sliceprof.dev/run-url" (include "sliceprof.url" .) }}
  {{- end }}
  {{- with get $tls "ca.crt" }}
  {{- $_ := set $forPods "sliceprof.dev/ca" (b64dec .) }}
  {{- end }}
  annotations: {{- merge (dict) $values.service.annotations $forPods | toYaml | nindent 4 }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "sliceprof.selector" $this | nindent 4 }}
  ports:
    - {name: grpc, port: 7450, targetPort: grpc}
