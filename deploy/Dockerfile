# From the repository's root: docker build -f deploy/Dockerfile -t farnode:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin farnode

FROM debian:bookworm-slim
# For AWS, and for API servers whose certificates come from a public authority.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/farnode /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["farnode"]
