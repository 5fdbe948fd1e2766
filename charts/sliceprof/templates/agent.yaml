{{- $this := list . "agent" }}
{{- $values := .Values.agent }}
{{- $tlsSecret := include "sliceprof.tlsSecret" . }}
{{- if $values.enabled }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "sliceprof.metadata" $this | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  selector:
    matchLabels: {{- include "sliceprof.selector" $this | nindent 6 }}
  template:
    metadata: {{- include "sliceprof.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "sliceprof.podSpec" $this | nindent 6 }}
      # An agent never calls the API server.
      automountServiceAccountToken: false
      # It takes up to 90 s to store what it has spooled, and 20 s to release its profilers.
      terminationGracePeriodSeconds: 120
      containers:
        - {{ include "sliceprof.container" $this | indent 10 | trim }}
          args:
            - agent
            - --kubernetes
            - --name=$(NODE_NAME)
            - --coordinator={{ include "sliceprof.url" . }}
            - --token-file=/var/run/secrets/sliceprof/token
            - --state-dir=/var/lib/sliceprof
            - --spool-size={{ $values.spoolSize }}
            {{- if $tlsSecret }}
            - --tls-ca=/var/run/secrets/sliceprof/ca.crt
            {{- else }}
            - --insecure
            {{- end }}
            {{- if $values.relay }}
            - --relay
            {{- end }}
            {{- if $values.inJob.enabled }}
            - --listen=0.0.0.0:7451
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- include "sliceprof.env" $this | nindent 12 }}
          {{- if $values.inJob.enabled }}
          ports:
            - {name: in-job, containerPort: 7451}
          readinessProbe:
            tcpSocket: {port: in-job}
          {{- end }}
          volumeMounts:
            - {name: spool, mountPath: /var/lib/sliceprof}
            - {name: credentials, mountPath: /var/run/secrets/sliceprof, readOnly: true}
            {{- with $values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: spool, emptyDir: {}}
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {audience: sliceprof-agent, path: token}
              {{- with $tlsSecret }}
              - secret: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
              {{- end }}
        {{- with $values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if $values.inJob.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "sliceprof.metadata" $this | nindent 2 }}
spec:
  # A pod reaches the agent of its own node, which knows it by its address.
  internalTrafficPolicy: Local
  selector: {{- include "sliceprof.selector" $this | nindent 4 }}
  ports:
    - {name: in-job, port: 7451, targetPort: in-job}
{{- end }}
{{- end }}
