# The coordinator, the worker and every other command. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t fedq:cpu .
#   docker build -f deploy/Dockerfile -t fedq:cuda --build-arg TORCH_INDEX=https://pypi.org/simple .

# Any image with Python 3.11 or newer and its venv module. Torch's wheels bring their own CUDA.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS requirements
ARG EXTRAS=privacy
COPY pyproject.toml /
RUN python3 -c "import sys, tomllib; \
project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
extras = [project['optional-dependencies'][name] for name in sys.argv[1:]]; \
print(*sum(extras, project['dependencies']), sep='\n')" $(echo "$EXTRAS" | tr , ' ') >/requirements.txt

FROM ${BASE_IMAGE} AS dependencies
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# deploy/wheels, or a folder in it, to install from there alone and download nothing.
ARG WHEELS
ENV PIP_NO_CACHE_DIR=1 PIP_FIND_LINKS=/wheels PIP_NO_INDEX=${WHEELS:+1}
# COPY needs a source even without wheels.
COPY ${WHEELS:-.dockerignore} /wheels/
COPY --from=requirements /requirements.txt /
COPY constraints.txt /
# A folder of wheels is its own lock.
RUN [ -z "$WHEELS" ] || : >/constraints.txt
# Torch's own indexes lack the locked releases of its dependencies, which the last step puts right.
# A build from there, such as 2.11.0+cu126, keeps the GPU libraries that it asks for.
RUN python3 -m venv /opt/fedq \
 && sed -n '/^torch/p' /constraints.txt >/torch.txt \
 && /opt/fedq/bin/pip install --index-url "$TORCH_INDEX" -c /torch.txt $(grep ^torch /requirements.txt) \
 && if /opt/fedq/bin/pip list --format=freeze | grep '^torch==.*+'; then \
      sed -i -E '/^(cuda-|nvidia-|triton)/d' /constraints.txt; \
    fi \
 && /opt/fedq/bin/pip install -c /constraints.txt --requirement /requirements.txt

FROM dependencies AS package
COPY pyproject.toml README.md /source/
COPY sdk /source/sdk
COPY coordinator /source/coordinator
COPY worker /source/worker
COPY common /source/common
COPY protos /source/protos
RUN PIP_CONSTRAINT=/constraints.txt PIP_BUILD_CONSTRAINT=/constraints.txt \
    /opt/fedq/bin/pip install --no-deps --no-warn-script-location --root /package /source

FROM ${BASE_IMAGE}
# Two layers, so that a change to fedq moves a few megabytes to each machine, and not torch.
COPY --from=dependencies /opt/fedq /opt/fedq
COPY --from=package /package /
# A new volume takes its owner from the folder that it covers.
RUN install -d -o 10001 -g 10001 /var/lib/fedq /site /site/state
# With these, any user id works and only /tmp must be writable. Torch asks for the user's name.
ENV PATH=/opt/fedq/bin:$PATH HOME=/tmp USER=fedq
# GKE mounts the NVIDIA driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
USER 10001:10001
WORKDIR /site
ENTRYPOINT ["fedq"]
CMD ["--help"]
