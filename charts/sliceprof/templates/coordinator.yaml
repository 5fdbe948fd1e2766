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
{{- /* Replicas keep nothing of their own, and could not share a ReadWriteOnce volume. */}}
{{- $ownClaim := and $values.persistence.enabled (not $values.persistence.existingClaim) (not $replicated) }}
{{- if and $replicated (hasPrefix "/var/lib/sliceprof" .Values.logdir) (not $values.persistence.existingClaim) }}
{{- fail "coordinator.replicas is over 1, and each would have its own logdir; give coordinator.persistence a ReadWriteMany existingClaim" }}
{{- end }}
{{- $tlsSecret := include "sliceprof.tlsSecret" . }}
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
            {{- if and $tlsSecret (not .Values.tls.secretName) (not $values.etcd.endpoints) }}
            # `kubectl port-forward` arrives on loopback, through a tunnel that the cluster has secured.
            - --listen=$(POD_IP):7450
            - --loopback-port=7450
            {{- else }}
            - --listen=0.0.0.0:7450
            {{- end }}
            - --metrics-listen=0.0.0.0:7452
            - {{ printf "--logdir=%s" (default "/var/lib/sliceprof/logs/{namespace}" .Values.logdir) | quote }}
            {{- $scheme := ternary "http" "https" (or (not $tlsSecret) (and (not .Values.tls.secretName) (not $values.etcd.endpoints))) }}
            - {{ printf "--public-url=%s" (default (printf "%s://127.0.0.1:7450" $scheme) .Values.publicUrl) | quote }}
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
            {{- if $tlsSecret }}
            - --tls-cert=/etc/sliceprof/tls/tls.crt
            - --tls-key=/etc/sliceprof/tls/tls.key
            {{- else }}
            - --insecure
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with (.Values.webhook).secretName }}
            - {name: SLICEPROF_WEBHOOK, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}}
            {{- end }}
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
            {{- if $tlsSecret }}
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
          {{- if or $ownClaim (and $values.persistence.enabled $values.persistence.existingClaim) }}
          persistentVolumeClaim:
            claimName: {{ default (printf "%s-coordinator" $name) $values.persistence.existingClaim | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $values.etcd.tlsSecretName }}
        - {name: etcd, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if $ownClaim }}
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
