//! The annotations that users put on their pods, and the labels that workload controllers do.

pub const PROFILE_ANNOTATION: &str = "sliceprof.dev/profile";
pub const PORTS_ANNOTATION: &str = "sliceprof.dev/ports";

pub const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";

pub const JOB_NAME: &str = "batch.kubernetes.io/job-name";
pub const JOB_UID: &str = "batch.kubernetes.io/controller-uid";
pub const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";

pub const JOBSET_NAME: &str = "jobset.sigs.k8s.io/jobset-name";
pub const JOBSET_UID: &str = "jobset.sigs.k8s.io/jobset-uid";
pub const JOBSET_ROLE: &str = "jobset.sigs.k8s.io/replicatedjob-name";
/// Starts at 0 in each role.
pub const JOBSET_JOB_INDEX: &str = "jobset.sigs.k8s.io/job-index";
pub const JOBSET_GLOBAL_INDEX: &str = "jobset.sigs.k8s.io/job-global-index";
pub const JOBSET_ATTEMPT: &str = "jobset.sigs.k8s.io/restart-attempt";

pub const LWS_NAME: &str = "leaderworkerset.sigs.k8s.io/name";
pub const LWS_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-index";
/// The leader is 0.
pub const LWS_WORKER: &str = "leaderworkerset.sigs.k8s.io/worker-index";

pub const RAY_CLUSTER: &str = "ray.io/cluster";
pub const RAY_NODE_TYPE: &str = "ray.io/node-type";
pub const RAY_GROUP: &str = "ray.io/group";
pub const RAY_REPLICA: &str = "ray.io/worker-group-replica-index";
/// `GROUP-N`, from GKE's TPU webhook, where KubeRay itself numbers no replicas.
pub const RAY_WEBHOOK_REPLICA: &str = "replicaIndex";
pub const RAY_HOST: &str = "ray.io/replica-host-index";

pub const STATEFULSET_INDEX: &str = "apps.kubernetes.io/pod-index";
