# kubectl apply -f examples/kubernetes/capture.yaml
# kubectl wait --for=condition=Complete --timeout=10m profilecapture/first
apiVersion: sliceprof.dev/v1alpha1
kind: ProfileCapture
metadata: {name: first}
spec:
  target: {job: train}
  duration: 2s
  waitForJob: 5m
