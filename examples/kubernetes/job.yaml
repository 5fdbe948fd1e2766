# A two-host JAX job on CPU, to try sliceprof on any cluster. It knows nothing of sliceprof.
#   kubectl create configmap train --from-file examples/train.py
#   kubectl apply -f examples/kubernetes/job.yaml
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector: {matchLabels: {batch.kubernetes.io/job-name: train}}
      containers:
        - name: train
          image: python:3.12-slim
          command: [sh, -c, 'pip install jax==0.10.2 && exec python "$0" "$@"']
          args:
            - /app/train.py
            - --rank=$(JOB_COMPLETION_INDEX)
            - --size=2
            - --peers=train-0.train:8482
            - --port=9999
            - --seconds=1800
          volumeMounts:
            - {name: app, mountPath: /app}
      volumes:
        - {name: app, configMap: {name: train}}
