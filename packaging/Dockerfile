# From the project's root: docker build -f packaging/Dockerfile -t graftfs:0.2.0 .
# Debian 13 has libfuse 3.17, which kernel passthrough needs.
FROM debian:13-slim AS build
COPY . /src
RUN /src/scripts/package

FROM debian:13-slim
COPY --from=build /src/build/package/graftfs_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates /tmp/graftfs_*.deb \
    && rm -rf /var/lib/apt/lists/* /tmp/graftfs_*.deb
ENV GRAFTFS_CACHE=/var/cache/graftfs
ENTRYPOINT ["graftfs"]
