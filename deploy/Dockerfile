# From the repository's root:  docker build -f deploy/Dockerfile -t graphreel .
# No CUDA base image is needed: NVRTC comes as a wheel, and the runtime mounts the host's driver.
FROM python:3.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY app app
COPY gpu gpu
COPY client client
RUN python -m venv /opt/graphreel \
 && /opt/graphreel/bin/pip install --no-cache-dir --constraint constraints.txt ".[postgres]" \
 && /opt/graphreel/bin/pip uninstall --yes pip setuptools

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --user-group --no-create-home graphreel \
 && install --directory --owner graphreel --group graphreel /var/lib/graphreel /var/cache/graphreel
COPY --from=build /opt/graphreel /opt/graphreel
ENV PATH=/opt/graphreel/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    GRAPHREEL_HOST=0.0.0.0 \
    GRAPHREEL_DATA_DIR=/var/lib/graphreel \
    GRAPHREEL_CACHE_DIR=/var/cache/graphreel
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz', timeout=5)"]
ENTRYPOINT ["graphreel"]
CMD ["serve", "--device", "cuda"]
