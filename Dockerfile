# From source:      docker build -t sliceprof .
# From a binary:    docker build -t sliceprof --build-arg BINARY=prebuilt DIR_WITH_THE_BINARY -f Dockerfile
# BASE needs glibc, libgcc and CA certificates.
ARG BASE=gcr.io/distroless/cc-debian12:nonroot
ARG BINARY=compiled

FROM rust:1.95-bookworm AS compiled
# etcd-client's protos import descriptor.proto, which is in libprotobuf-dev.
RUN apt-get update && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev
WORKDIR /src
COPY . .
RUN cargo build --release --locked --all-features --bin sliceprof && mv target/release/sliceprof /sliceprof

FROM scratch AS prebuilt
COPY --chmod=755 sliceprof /sliceprof

FROM ${BINARY} AS binary

FROM ${BASE}
LABEL org.opencontainers.image.title="sliceprof" \
      org.opencontainers.image.description="Profile every host of a training job over the same instant" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=binary /sliceprof /usr/local/bin/sliceprof
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/sliceprof"]
