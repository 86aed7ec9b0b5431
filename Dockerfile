FROM rust:1-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends protobuf-compiler libprotobuf-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY Cargo.toml Cargo.lock README.md ./
COPY migrations migrations
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --locked --release && cp target/release/pennon /pennon

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /data
COPY --from=build /pennon /usr/local/bin/pennon
USER 10001:10001
ENV PENNON_LISTEN=0.0.0.0:2333 PENNON_ROOT=/data PENNON_LOG_FORMAT=json
VOLUME /data
EXPOSE 2333
ENTRYPOINT ["pennon"]
CMD ["serve"]
