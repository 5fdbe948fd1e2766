{{/* Short enough to leave room for a component's suffix. */}}
{{- define "sliceprof.name" -}}
{{- ternary .Release.Name (printf "%s-sliceprof" .Release.Name) (contains "sliceprof" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* The templates below that take a list take the root context and a component. */}}
{{- define "sliceprof.selector" -}}
app.kubernetes.io/name: sliceprof
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "sliceprof.labels" -}}
{{- $root := first . -}}
{{ include "sliceprof.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "sliceprof.metadata" -}}
name: {{ include "sliceprof.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "sliceprof.labels" . | nindent 2 }}
{{- end }}

{{/* The operator's Secret, or else the chart's own. Empty means plain text. */}}
{{- define "sliceprof.tlsSecret" -}}
{{- .Values.tls.secretName | default (ternary "" (printf "%s-tls" (include "sliceprof.name" .)) (not (not .Values.tls.insecure))) }}
{{- end }}

{{- define "sliceprof.url" -}}
{{ ternary "http" "https" (empty (include "sliceprof.tlsSecret" .)) }}://{{ include "sliceprof.name" . }}-coordinator.{{ .Release.Namespace }}.svc:7450
{{- end }}

{{- define "sliceprof.podMetadata" -}}
{{- $values := get (first .).Values (last .) -}}
labels: {{- merge (include "sliceprof.labels" . | fromYaml) $values.podLabels | toYaml | nindent 2 }}
annotations: {{- merge (dict "sliceprof.dev/profile" "false") $values.podAnnotations | toYaml | nindent 2 }}
{{- end }}

{{- define "sliceprof.podSpec" -}}
{{- $root := first . -}}
{{- $values := get $root.Values (last .) -}}
serviceAccountName: {{ include "sliceprof.name" $root }}-{{ last . }}
enableServiceLinks: false
securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $key }}
{{ $key }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "sliceprof.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
name: {{ last . }}
image: {{ printf "%s:%v" $image.repository (default $root.Chart.AppVersion $image.tag) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml (get $root.Values (last .)).resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "sliceprof.env" -}}
{{- $root := first . -}}
- {name: SLICEPROF_LOG_LEVEL, value: {{ $root.Values.log.level }}}
- {name: SLICEPROF_LOG_FORMAT, value: {{ $root.Values.log.format }}}
{{- with (get $root.Values (last .)).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
