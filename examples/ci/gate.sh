#!/usr/bin/env bash
# Profiles a running job over gRPC and fails if its steps are slower than a saved baseline.
#
#   COORDINATOR=host:port JOB=name BUILD_ID=812 gate.sh baseline.json
#
# It leaves report.json, report.html and comparison.md in $OUT, and exits as `sliceprof compare`
# does: 4 for a regression, and 1 if noise could hide one. With --record it writes the baseline
# instead. Needs grpcurl and jq.
#
# Optional: DURATION (10s), MAX_REGRESSION (5%), OUT (profile), STRICT (false lets a noisy run pass),
# SLICEPROF_TOKEN_FILE and SLICEPROF_TLS_CA.
set -euo pipefail

record=false
if [[ ${1:-} == --record ]]; then record=true && shift; fi
baseline=${1:?usage: gate.sh [--record] BASELINE.json}
: "${COORDINATOR:?set it to host:port of the coordinator}" "${JOB:?set it to the name of the job}"
: "${BUILD_ID:?set it to an id of this build, so that a retried call makes no second capture}"
out=${OUT:-profile}

# With a token the coordinator is reached over TLS. grpcurl reads the token from the environment
# itself, which keeps it out of the process list.
if [[ -n ${SLICEPROF_TOKEN_FILE:-} ]]; then
  TOKEN=$(<"$SLICEPROF_TOKEN_FILE")
  export TOKEN
  # shellcheck disable=SC2016
  scheme=https connect=(-expand-headers -H 'authorization: Bearer ${TOKEN}')
  if [[ -n ${SLICEPROF_TLS_CA:-} ]]; then connect+=(-cacert "$SLICEPROF_TLS_CA"); fi
else
  scheme=http connect=(-plaintext)
fi
call() { grpcurl "${connect[@]}" -max-time 900 -d @ "$COORDINATOR" "sliceprof.v1.Coordinator/$1"; }

id=$(jq -n --arg id "$BUILD_ID" --arg job "$JOB" --arg duration "${DURATION:-10s}" \
  '{request_id: $id, spec: {job: $job, duration: $duration}}' | call CreateCapture | jq -er .id)
jq -n --arg id "$id" '{id: $id}' | call WatchCapture | jq -r .phase >&2

# This fails unless every host was captured: a gate must not pass on half a job.
copy=$(sliceprof fetch "$id" --coordinator "$scheme://$COORDINATOR" --logdir "$out" --json) || {
  status=$?
  jq -r '.message // empty, (.targets[] | select(.outcome != "captured") | "\(.name): \(.message)")' <<<"$copy" >&2
  exit $status
}
session=$(jq -er .path <<<"$copy")
sliceprof report "$session" --json >"$out/report.json"
sliceprof report "$session" --html "$out/report.html" >&2

if $record; then
  cp "$out/report.json" "$baseline"
else
  sliceprof compare "$baseline" "$out/report.json" --max-regression "${MAX_REGRESSION:-5%}" \
    --strict="${STRICT:-true}" --markdown |
    tee "$out/comparison.md"
fi
