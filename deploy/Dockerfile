# From the top of the repository:
#   docker build -f deploy/Dockerfile --build-arg TORCH_INDEX=URL -t ckptd .

FROM python:3.11-slim AS build
ARG TORCH_INDEX
RUN : "${TORCH_INDEX:?give the index of CPU wheels from the install page of PyTorch}" \
    && python -m venv /opt/ckptd \
    && /opt/ckptd/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
# For `--to pretrained`, and to hold a save against its config.
RUN /opt/ckptd/bin/pip install --no-cache-dir "transformers==5.27.*" "peft==0.22.*"
COPY . /src
RUN /opt/ckptd/bin/pip install --no-cache-dir "/src[gcs]"

FROM python:3.11-slim
COPY --from=build /opt/ckptd /opt/ckptd
# The daemon should run as the trainer's user, so any user id must work.
RUN install -d -m 1777 /store
ENV PATH=/opt/ckptd/bin:$PATH CKPTD_STORE=/store HOME=/tmp USER=ckptd
USER 1000:1000
EXPOSE 7420 7421
ENTRYPOINT ["ckptd"]
CMD ["serve", "runs=/checkpoints"]
