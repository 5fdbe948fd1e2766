# A job that brings its own agent, for clusters that allow no DaemonSet.
apiVersion: batch/v1
kind: Job
metadata: {name: with-sidecar}
spec:
  template:
    spec:
      restartPolicy: Never
      initContainers:
        # The coordinator knows a pod with a sidecar by this container's name.
        - name: sliceprof-agent
          image: sliceprof:0.2.0
          restartPolicy: Always
          args:
            - agent
            - --kubernetes
            - --name=$(NAMESPACE)_$(POD)
            # It finds the coordinator's CA on this Service.
            - --coordinator=https://sliceprof-coordinator.sliceprof.svc:7450
            - --token-file=/var/run/secrets/sliceprof/token
            - --state-dir=/var/lib/sliceprof
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sliceprof-spool, mountPath: /var/lib/sliceprof}
            - {name: sliceprof-token, mountPath: /var/run/secrets/sliceprof, readOnly: true}
      containers:
        - name: train
          image: python:3.12-slim
          command: [sh, -c, 'pip install jax==0.10.2 && exec python "$0" "$@"']
          args: [/app/train.py, --port=9100, --seconds=1800]
          ports:
            - {name: profiler, containerPort: 9100}
          volumeMounts:
            - {name: app, mountPath: /app}
      volumes:
        - {name: app, configMap: {name: train}}
        - {name: sliceprof-spool, emptyDir: {}}
        - name: sliceprof-token
          projected:
            sources:
              - serviceAccountToken: {audience: sliceprof-agent, path: token}
