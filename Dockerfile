# torch's wheels include CUDA 13.2 and cuDNN. The host needs only NVIDIA driver 580 or later.
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

RUN python3 -m venv /opt/venv \
    && useradd --no-log-init --uid 10001 nuclinoise \
    && install -d -m 1777 /runs

# Under any --user, HOME is writable and torch finds a user name.
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    USER=nuclinoise \
    HF_HOME=/opt/huggingface

COPY . /opt/source
RUN pip install --no-cache-dir /opt/source \
    && install -m 755 /opt/source/docker/entrypoint.py /opt/venv/bin/nuclinoise-entrypoint

# With 0, the first training that needs the weights downloads them.
ARG IMAGENET=1
RUN install -d /opt/huggingface \
    && if [ "$IMAGENET" = 1 ]; then \
        python -c "from nuclinoise.networks.weight_files import IMAGENET, imagenet_file; [*map(imagenet_file, IMAGENET)]" \
        && chmod -R a+rX /opt/huggingface; \
    else chmod 1777 /opt/huggingface; fi \
    && rm -rf /tmp/.cache

USER 10001
# Commands write to runs/ by default, which is then the mount /runs.
WORKDIR /
ENTRYPOINT ["nuclinoise-entrypoint"]
CMD ["--help"]
