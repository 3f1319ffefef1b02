import os

import pytest

from deploy.rig import ROOT, GatedJob, missing


@pytest.fixture(scope="session")
def engine():
    import docker

    try:
        client = docker.from_env(timeout=600)
    except docker.errors.DockerException as error:
        missing(f"a Docker engine ({error}); without one, see scripts/private_engine.py")
    yield client
    client.close()


@pytest.fixture(scope="session")
def image(engine):
    """On the public base image, unless these variables say otherwise."""
    from testcontainers.core.image import DockerImage

    given = {name: os.environ[name] for name in ("BASE_IMAGE", "WHEELS") if name in os.environ}
    with DockerImage(
        ROOT,
        docker_client_kw={"timeout": 1200},
        tag="fedq-test:latest",
        dockerfile_path="deploy/Dockerfile",
        buildargs=given,
        clean_up=False,  # Its layers make the next build quick.
    ) as built:
        yield built.tag


@pytest.fixture(scope="session")
def unbroken(engine, image, tmp_path_factory):
    """The bits of one process with no broker. It is in the image, since they depend on torch."""
    job = GatedJob(tmp_path_factory.mktemp("unbroken") / "job")
    words = ["run", "job.toml", "--out=out"]
    volumes = [f"{job.folder}:/site"]
    engine.containers.run(image, words, user=os.getuid(), volumes=volumes, remove=True)
    assert len(job.history) == job.ROUNDS
    return job.bits


@pytest.fixture
def job(tmp_path):
    return GatedJob(tmp_path / "job")
