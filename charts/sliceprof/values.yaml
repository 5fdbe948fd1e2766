image:
  # Build the Dockerfile, push the result, and name it here.
  repository: sliceprof
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Where sessions go unless a request says otherwise: gs://…, s3://… or a folder on the coordinator.
# {namespace} stands for the job's; without it, captures that name no logdir share a folder.
# Empty means a folder on the coordinator's volume. For a bucket, give both coordinator and agent credentials,
# through their serviceAccount.annotations or extraEnv.
logdir: ""
# Other places under which requests may put their logdir. NAMESPACE=ROOT is for one namespace.
logdirRoots: []
# Serve only these namespaces, with no rights in any other. Empty means all.
# Two releases must serve different ones, or each runs every capture.
namespaces: []
# Ports to dial on hostNetwork pods that do not declare them. Only for nodes that tenants do not share.
hostNetworkPorts: []

run:
  # Let jobs under `sliceprof run` find the coordinator, and prove themselves with their pod's own token.
  enabled: true

# Where browsers reach the dashboard, for the links in messages and alerts. Empty means a `kubectl port-forward`.
publicUrl: ""
webhook:
  # A Secret whose key `url` gets a message for every job's incidents.
  secretName: ""

log:
  level: info
  format: json

tls:
  # A Secret with tls.crt, tls.key and ca.crt. The certificate needs the name SERVICE.NAMESPACE.svc, by default
  # sliceprof-coordinator.sliceprof.svc, and 127.0.0.1 for `kubectl port-forward`. Renewing it needs no restart.
  # If the CA changes, run `helm upgrade`, which copies it to the Service, where pods find it.
  #
  # Empty means that the chart makes its own, which lasts ten years and is kept across upgrades. To renew that,
  # delete the Secret sliceprof-tls and upgrade. `helm template` cannot look the Secret up and makes a new one
  # each time, so name your own if a tool renders the chart itself.
  secretName: ""
  # With no secretName, use no TLS at all, as under a service mesh that encrypts for you.
  # Jobs, sidecars and clients then need SLICEPROF_INSECURE=1.
  insecure: false

# It lists a workload's pods twice a capture, and every 1 to 15 s while it waits for a job.
# Each agent costs one TokenReview.
coordinator:
  # More than one needs etcd, and a logdir that all can write.
  replicas: 1
  persistence:
    # A volume for the state and the default logdir. Replicas get none but an existingClaim.
    enabled: true
    size: 50Gi
    # Empty means the cluster's default. Set it if the cluster has none.
    storageClass: ""
    existingClaim: ""
  etcd:
    # Keep the state here, and elect a leader among the replicas. Moving to etcd starts with an empty state.
    endpoints: []
    # A Secret with ca.crt, tls.crt and tls.key for etcd.
    tlsSecretName: ""
  service:
    type: ClusterIP
    annotations: {}
  serviceAccount:
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

agent:
  # For jobs that start their own profiler server. Those under `sliceprof run` or with a sidecar do not need it.
  enabled: true
  # The most that traces may take on a node's disk while they wait to be stored.
  # They are lost with the agent's pod, so at SIGTERM it takes up to 90 s to store them.
  spoolSize: 16GiB
  # Send traces through the coordinator, so that agents need no rights to the bucket.
  relay: false
  inJob:
    # Let the Python package call the agent of its node, at the Service NAME-agent. By default that is
    # SLICEPROF_AGENT=sliceprof-agent.sliceprof.svc:7451. It does not work for a hostNetwork pod, since kube-proxy
    # rewrites the source of its calls. Give such a pod a sidecar with --listen=127.0.0.1:7451, which the node's
    # other hostNetwork pods can reach too.
    enabled: false
  serviceAccount:
    annotations: {}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    # No CPU limit: a throttled agent would start its profilers late.
    limits: {memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/gke-queued, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/gke-preemptible, operator: Exists, effect: NoSchedule}
    - {key: cloud.google.com/compute-class, operator: Exists, effect: NoSchedule}
  affinity: {}
  # For PyTorch/XLA, add --shared-dir=gs://…
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# For coordinator and agents. Where the platform assigns ids, set runAsUser, runAsGroup and fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

rbac:
  # Adds the chart's roles to view, edit and admin.
  # Whoever may edit a namespace may profile its jobs, and whoever may view it may read the status.
  aggregateToDefaultRoles: true

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the coordinator, besides this release's own pods. Sidecars and jobs under
  # `sliceprof run` need an entry; for hostNetwork pods that is an ipBlock of the nodes.
  callers: []
  # Peers that may read the metrics. Empty means any.
  scrapers: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# files/alerts.yaml, for the Prometheus Operator. It needs serviceMonitor too.
prometheusRule:
  enabled: false
  labels: {}

# files/grafana.json, in a ConfigMap for Grafana's sidecar.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
