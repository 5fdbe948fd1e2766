# A tag vX.Y.Z publishes the binaries and wheels as a release, and the image and chart as packages.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    # Its glibc is old enough for the wheel to work on TPU VMs.
    container: ubuntu:22.04
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install -y build-essential curl git protobuf-compiler libprotobuf-dev python3-pip
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@master
        with: {toolchain: "1.95"}
      - name: Build the wheel and the static binary
        run: |
          pip install 'maturin>=1.9,<2'
          maturin build --release --locked --all-features --out dist
          pip install dist/*.whl
          scripts/static-binary "dist/${{ matrix.arch }}/sliceprof"
      - name: Check that tag, binary, chart and CRDs agree
        run: |
          test "$(sliceprof --version)" = "sliceprof ${GITHUB_REF_NAME#v}"
          grep -Fx "version: ${GITHUB_REF_NAME#v}" charts/sliceprof/Chart.yaml
          grep -Fx "appVersion: ${GITHUB_REF_NAME#v}" charts/sliceprof/Chart.yaml
          sliceprof crd | diff - charts/sliceprof/crds/sliceprof.yaml
      - run: tar -czf "dist/sliceprof-linux-${{ matrix.arch }}.tar.gz" LICENSE -C "dist/${{ matrix.arch }}" sliceprof
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.arch }}", path: dist}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - name: Name and log in
        run: |
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "OWNER=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"
          for tool in docker "helm registry"; do
            $tool login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          done
      - name: Image
        run: |
          image=$OWNER/sliceprof:$VERSION
          for arch in amd64 arm64; do
            docker buildx build --push --platform "linux/$arch" --target prebuilt \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
              --tag "$image-$arch" --file Dockerfile "dist/$arch"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Chart
        run: |
          sed -i "s|^  repository: .*|  repository: $OWNER/sliceprof|" charts/sliceprof/values.yaml
          helm package charts/sliceprof --destination dist
          helm push "dist/sliceprof-$VERSION.tgz" "oci://$OWNER/charts"
      - name: Release
        run: |
          cp charts/sliceprof/crds/sliceprof.yaml dist/crds.yaml
          rm -r dist/amd64 dist/arm64
          (cd dist && sha256sum -- * >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
