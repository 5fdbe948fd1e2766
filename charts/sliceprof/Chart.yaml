apiVersion: v2
name: sliceprof
description: Profile every host of a training job over the same instant
type: application
version: 0.2.0
appVersion: 0.2.0
# From 1.30 a pod's token names its node, which is how an agent proves where it runs.
kubeVersion: ">=1.30.0-0"
keywords: [profiling, tpu, gpu, jax, xprof]
