# The image:        docker build -t sliceprof .
# The binary alone: docker build --target binary --output . .
# From a binary:    docker build -t sliceprof --build-arg BINARY=prebuilt -f Dockerfile DIR_WITH_THE_BINARY
# The compiled binary is static. BASE needs CA certificates, and glibc only for a prebuilt binary that is not.
ARG RUST=rust:1.95-slim-bookworm
ARG BASE=gcr.io/distroless/cc-debian12:nonroot
ARG BINARY=compiled

FROM ${RUST} AS compile
# etcd-client's protos import descriptor.proto, which is in libprotobuf-dev.
RUN apt-get update && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev
WORKDIR /src
COPY . .
RUN scripts/static-binary /sliceprof && rm -r target

FROM scratch AS compiled
COPY --from=compile /sliceprof /sliceprof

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
