# Untried: no container engine has built this. From the root of the checkout:
#
#     docker build --file packaging/container/Dockerfile --tag lookaside:0.1.0 .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bins && \
    strip target/release/lookaside target/release/lookaside-bench

FROM debian:bookworm-slim
# The roots for TLS toward servers and databases.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/lookaside /source/target/release/lookaside-bench /usr/bin/
# OpenShift picks a user of its own, in the group 0.
RUN install -d -m 770 -o 11211 -g 0 /var/lib/lookaside /var/spool/lookaside
# A number, so that Kubernetes can tell that it is not root.
USER 11211:11211
EXPOSE 11211 9150
# These two are not in CMD, which a chart's arguments replace. -l and --cpus override them.
ENV LOOKASIDE_LISTEN="*"
# Other containers would pin their cores to the same CPUs.
ENV LOOKASIDE_NO_PIN="1"
ENTRYPOINT ["lookaside"]
CMD ["--metrics", "*:9150"]
