# The CUDA libraries come as Python wheels, and NVIDIA's container runtime supplies the driver.
# Without a GPU the same image runs on the CPU.
# The version is that of .python-version.
FROM python:3.14-slim

# cuda13 needs driver 580 or newer; build with --build-arg CUDA=cuda12 for driver 525 or newer.
ARG CUDA=cuda13

COPY pyproject.toml README.md LICENSE requirements.lock /src/
COPY gpupca /src/gpupca
# The lock file's CUDA packages are those of the tests, so the chosen extra picks its own.
RUN grep -vE '^(cuda|cupy|nvidia)' /src/requirements.lock > /src/constraints.txt \
    && pip install --no-cache-dir --constraint /src/constraints.txt "/src[all,${CUDA}]" \
    && useradd --create-home --uid 1000 gpupca \
    && install --directory --owner gpupca /data

# Caches go to /tmp, so that the image also runs under `docker run --user`.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_DIR=/tmp/cupy MPLCONFIGDIR=/tmp/matplotlib
USER gpupca
WORKDIR /data
ENTRYPOINT ["gpupca"]
CMD ["doctor"]
