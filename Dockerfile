# Adds mlafuse to a host's official image, and changes nothing else in it:
#   docker build --build-arg HOST_IMAGE=lmsysorg/sglang:v1.0.1 --tag sglang-mlafuse .
ARG HOST_IMAGE=vllm/vllm-openai:v0.36.0
# For a host's image without nvcc or hipcc, name one that has it, Python 3.11 and no newer glibc.
ARG BUILD_IMAGE=${HOST_IMAGE}

FROM ${BUILD_IMAGE} AS build
COPY . /mlafuse
RUN /mlafuse/scripts/build-wheel /wheels

FROM ${HOST_IMAGE}
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-deps --no-cache-dir /wheels/*.whl
