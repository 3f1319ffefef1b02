# One container with a worker on each NVIDIA GPU. It needs the NVIDIA Container Toolkit.
services:
  worker:
    image: ${IMAGE:-fedq}:cuda
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        - BASE_IMAGE
        - EXTRAS
        - WHEELS
        - TORCH_INDEX=${TORCH_INDEX:-https://pypi.org/simple}
    environment:
      FEDQ_DEVICE: all
    scale: ${WORKERS:-1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
