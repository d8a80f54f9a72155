# docker build -t luthier . && docker run --gpus all -v "$PWD:/data" luthier train tickets.csv --out runs/first --resume
# It has not been built. PyPI's torch brings its own CUDA, so the host needs only a driver.
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/luthier && /opt/luthier/bin/pip install --no-cache-dir '/source[all]'

FROM python:3.12-slim
# On a GPU, FlexAttention and torch.compile need a C compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/luthier /opt/luthier
ENV PATH=/opt/luthier/bin:$PATH HF_HOME=/data/.cache/huggingface
WORKDIR /data
ENTRYPOINT ["luthier"]
