# Copy to .github/workflows/, with gate.sh and a baseline from `gate.sh --record` in ci/.
name: Step time
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    # A runner that reaches the coordinator and has sliceprof, grpcurl and jq.
    runs-on: self-hosted
    timeout-minutes: 30
    env:
      COORDINATOR: ${{ vars.SLICEPROF_COORDINATOR }}
      JOB: perf-${{ github.run_id }}
      BUILD_ID: ${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v4
      - name: Start the job and wait until it has compiled and is stepping
        run: ci/start-job.sh "$JOB" # your own
      - name: Capture and compare
        run: |
          export SLICEPROF_TOKEN_FILE=$RUNNER_TEMP/token
          printenv TOKEN >"$SLICEPROF_TOKEN_FILE"
          ci/gate.sh ci/baseline.json
        env:
          TOKEN: ${{ secrets.SLICEPROF_TOKEN }}
      - name: Show what moved
        if: always() && hashFiles('profile/comparison.md') != ''
        run: cat profile/comparison.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: profile
          path: profile/report.*
      - name: Stop the job
        if: always()
        run: ci/stop-job.sh "$JOB" # your own
