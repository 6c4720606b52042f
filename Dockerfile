# See "In a container" in docs/installing.md.
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /opt/maturin && /opt/maturin/bin/pip install --no-cache-dir 'maturin>=1.9,<2'
WORKDIR /source
COPY . .
RUN /opt/maturin/bin/maturin build --release --out /wheels

# The NVIDIA Container Toolkit brings the driver, and the wheel brings NVRTC, so no CUDA image is needed.
FROM python:3.13-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl \
    && useradd --create-home --uid 1000 sinter \
    && install -d -o sinter -g sinter /home/sinter/.cache
USER sinter
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /home/sinter/.cache
EXPOSE 1919
ENTRYPOINT ["sinter"]
CMD ["--help"]
