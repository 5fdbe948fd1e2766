# The image:        docker build -t sliceprof .
# The binary alone: docker build --target binary --output . .
# From a binary:    docker build -t sliceprof --target prebuilt -f Dockerfile DIR_WITH_THE_BINARY
# The compiled binary is static. BASE needs CA certificates, and glibc only for a prebuilt binary that is not.
ARG RUST=rust:1.95-slim-bookworm
ARG BASE=gcr.io/distroless/cc-debian12:nonroot

FROM ${RUST} AS compile
# etcd-client's protos import descriptor.proto, which is in libprotobuf-dev.
RUN apt-get update && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev
WORKDIR /src
COPY . .
RUN scripts/static-binary /sliceprof && rm -r target

FROM scratch AS binary
COPY --from=compile /sliceprof /sliceprof

FROM ${BASE} AS runtime
LABEL org.opencontainers.image.title="sliceprof" \
      org.opencontainers.image.description="Profile every host of a training job over the same instant" \
      org.opencontainers.image.licenses="Apache-2.0"
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/sliceprof"]

FROM runtime AS prebuilt
COPY --chmod=755 sliceprof /usr/local/bin/sliceprof

FROM runtime
COPY --from=compile /sliceprof /usr/local/bin/sliceprof
