# The image holds the binary, the three or four libraries that it links, and the public CA roots.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
WORKDIR /build
COPY . .
RUN cargo build --release --locked --bin tideover \
    && install -D --strip target/release/tideover /image/usr/local/bin/tideover \
    && rm -r target
# glibc has had its DNS resolver built in since 2.34, so the linked libraries are all it needs.
RUN for file in $(ldd /image/usr/local/bin/tideover | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do \
        install -D "$file" "/image$file"; \
    done \
    && echo 'hosts: files dns' > /image/etc/nsswitch.conf \
    && mkdir -p /image/etc/tideover /image/var/lib /volume/tideover

FROM ${RUNTIME_IMAGE}
COPY --from=build /image/ /
COPY --from=build --chown=65532:65532 /volume/ /var/lib/
USER 65532:65532
WORKDIR /etc/tideover
# Defaults for a config that sets no `state` or `[admin]`. The health check needs the admin port.
ENV TIDEOVER_STATE=/var/lib/tideover TIDEOVER_ADMIN=127.0.0.1:9901
# A migration of the store sorts in temporary files, and the image has no /tmp.
ENV SQLITE_TMPDIR=/var/lib/tideover
HEALTHCHECK --interval=10s --timeout=6s CMD ["/usr/local/bin/tideover", "health"]
VOLUME /var/lib/tideover
ENTRYPOINT ["/usr/local/bin/tideover"]
CMD ["run"]
