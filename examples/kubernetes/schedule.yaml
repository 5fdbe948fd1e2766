# Five steps of the first host of each slice, every half hour.
apiVersion: sliceprof.dev/v1alpha1
kind: ProfileSchedule
metadata: {name: half-hourly}
spec:
  every: 30m
  capture:
    target: {jobSet: llama}
    steps: 5
    hosts: first-per-slice
