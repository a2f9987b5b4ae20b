# `docker build .` builds bus from source. With `--build-arg BINARY=given` it takes ./bus, built outside.
ARG BUILDER=docker.io/library/rust:1-bookworm
ARG BASE=docker.io/library/debian:bookworm-slim
ARG BINARY=built

FROM ${BUILDER} AS built
COPY . /source
RUN cd /source && cargo build --release --locked && cp target/release/bus /bus

FROM scratch AS given
COPY bus /bus

FROM ${BINARY} AS binary

FROM ${BASE}
COPY --from=binary /bus /usr/local/bin/bus
COPY containers/role /usr/local/bin/role
RUN install -d -o 10001 -g 10001 -m 700 /data /share
USER 10001:10001
ENV HOME=/data
WORKDIR /data
VOLUME /data
CMD ["bus", "serve", "--foreground"]
