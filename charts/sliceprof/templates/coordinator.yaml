{{- $this := list . "coordinator" }}
{{- $name := include "sliceprof.name" . }}
{{- $values := .Values.coordinator }}
{{- $replicated := gt (int $values.replicas) 1 }}
{{- if and $replicated (not $values.etcd.endpoints) }}
{{- fail "coordinator.replicas is over 1, and replicas share their state through etcd; set coordinator.etcd.endpoints" }}
{{- end }}
{{- if and $replicated (not .Values.logdir) }}
{{- fail "coordinator.replicas is over 1, and each would have its own default logdir; set logdir to a bucket or a shared volume" }}
{{- end }}
{{- if and $replicated $values.persistence.enabled (not $values.persistence.existingClaim) }}
{{- fail "replicas cannot share the chart's ReadWriteOnce volume; turn coordinator.persistence off, or give it a ReadWriteMany existingClaim" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "sliceprof.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    # Two coordinators that do not share their state would each run every ProfileCapture.
    type: {{ ternary "RollingUpdate" "Recreate" $replicated }}
  selector:
    matchLabels: {{- include "sliceprof.selector" $this | nindent 6 }}
  template:
    metadata: {{- include "sliceprof.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "sliceprof.podSpec" $this | nindent 6 }}
      {{- if $replicated }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "sliceprof.selector" $this | nindent 14 }}
      {{- end }}
      containers:
        - {{ include "sliceprof.container" $this | indent 10 | trim }}
          args:
            - coordinator
            - --kubernetes
            - --listen=0.0.0.0:7450
            - --metrics-listen=0.0.0.0:7452
            - {{ printf "--logdir=%s" (default "/var/lib/sliceprof/logs/{namespace}" .Values.logdir) | quote }}
            {{- range .Values.logdirRoots }}
            - {{ printf "--logdir-root=%s" . | quote }}
            {{- end }}
            {{- range .Values.namespaces }}
            - --kubernetes-namespace={{ . }}
            {{- end }}
            {{- range .Values.hostNetworkPorts }}
            - --kubernetes-host-port={{ int . }}
            {{- end }}
            {{- if (.Values.run).enabled }}
            - --kubernetes-pod-tokens
            {{- end }}
            {{- if .Values.agent.enabled }}
            - --kubernetes-agent-account={{ .Release.Namespace }}/{{ $name }}-agent
            {{- end }}
            {{- if $values.etcd.endpoints }}
            - {{ printf "--etcd=%s" (join "," $values.etcd.endpoints) | quote }}
            - --etcd-prefix=/sliceprof/{{ .Release.Namespace }}/{{ $name }}
            - --advertise=$(POD_IP):7450
            {{- if $values.etcd.tlsSecretName }}
            - --etcd-ca=/etc/sliceprof/etcd/ca.crt
            - --etcd-cert=/etc/sliceprof/etcd/tls.crt
            - --etcd-key=/etc/sliceprof/etcd/tls.key
            {{- end }}
            {{- else }}
            - --state-dir=/var/lib/sliceprof/state
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/sliceprof/tls/tls.crt
            - --tls-key=/etc/sliceprof/tls/tls.key
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "sliceprof.env" $this | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7450}
            - {name: metrics, containerPort: 7452}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/sliceprof}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/sliceprof/tls, readOnly: true}
            {{- end }}
            {{- if $values.etcd.tlsSecretName }}
            - {name: etcd, mountPath: /etc/sliceprof/etcd, readOnly: true}
            {{- end }}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: data
          {{- if $values.persistence.enabled }}
          persistentVolumeClaim:
            claimName: {{ default (printf "%s-coordinator" $name) $values.persistence.existingClaim | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .Values.tls.secretName }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $values.etcd.tlsSecretName }}
        - {name: etcd, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sliceprof.metadata" $this | nindent 2 }}
  {{- /* `sliceprof run` reads these two. It can mount no Secret, and a CA's certificate is none. */}}
  {{- $forRun := dict }}
  {{- if (.Values.run).enabled }}
  {{- $_ := set $forRun "sliceprof.dev/run-url" (include "sliceprof.url" .) }}
  {{- with .Values.tls.secretName }}
  {{- with dig "data" "ca.crt" "" (lookup "v1" "Secret" $.Release.Namespace .) }}
  {{- $_ := set $forRun "sliceprof.dev/ca" (b64dec .) }}
  {{- end }}
  {{- end }}
  {{- end }}
  annotations: {{- merge (dict) $values.service.annotations $forRun | toYaml | nindent 4 }}
spec:
  type: {{ $values.service.type }}
  selector: {{- include "sliceprof.selector" $this | nindent 4 }}
  ports:
    - {name: grpc, port: 7450, targetPort: grpc}
{{- if and $values.persistence.enabled (not $values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "sliceprof.metadata" $this | nindent 2 }}
  annotations:
    # It may hold traces, which outlive the release.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $values.persistence.size }}}
{{- end }}
{{- if $replicated }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sliceprof.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "sliceprof.selector" $this | nindent 6 }}
{{- end }}
