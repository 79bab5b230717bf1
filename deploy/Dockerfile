# From the project's root: docker build -f deploy/Dockerfile -t penstock:0.3.0 .
FROM rust:1.95-slim-trixie AS build
WORKDIR /src
# Cargo wants every target that Cargo.toml names, even those that it does not build.
COPY . .
# With false, the build takes about a third of the time and skips profile-guided optimisation.
ARG PGO=true
RUN if [ "$PGO" = false ]; then \
      cargo build --profile dist --locked && cp target/dist/penstock /; \
    else \
      apt-get update && apt-get install --yes --no-install-recommends redis-server \
      && benches/build-pgo && cp target/pgo/penstock /; \
    fi

FROM debian:trixie-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /penstock /usr/local/bin/
COPY config/starter.yaml /etc/penstock/policy/
# Under this name it stands in for envoyproxy/ratelimit.
RUN ln -s /usr/local/bin/penstock /bin/ratelimit
USER 65534:65534
EXPOSE 8080 8081 9090
# No ENTRYPOINT, so that a command of /bin/ratelimit works as in that project's image.
# A manifest for that image may also have no command: `auto` tells by its variables.
CMD ["penstock", "auto", "--config=/etc/penstock/policy", "--grpc-addr=0.0.0.0:8081", "--http-addr=0.0.0.0:8080", "--metrics-addr=0.0.0.0:9090"]
