"""S3 servers on loopback, each with the bucket north-fedq."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from moto.server import ThreadedMotoServer

from fedq._broker.node import _free_port
from support.cluster import wait_for

KEYS = {"access_key_id": "north", "secret_access_key": "not-a-secret", "region": "us-east-1"}


def _client(endpoint):
    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=KEYS["access_key_id"],
        aws_secret_access_key=KEYS["secret_access_key"],
        region_name=KEYS["region"],
        config=Config(retries={"total_max_attempts": 1}),
    )


@contextmanager
def s3_server():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        client = _client("http://{}:{}".format(*server.get_host_and_port()))
        client.create_bucket(Bucket="north-fedq")
        # Contents outlive a server, so an earlier test of this process may have left some.
        for each in client.list_objects_v2(Bucket="north-fedq").get("Contents", []):
            client.delete_object(Bucket="north-fedq", Key=each["Key"])
        yield client
    finally:
        server.stop()


@contextmanager
def seaweed_server(folder):
    """A real one. Yields the options that reach it."""
    if not (weed := shutil.which("weed")):
        assert not os.environ.get("CI"), "SeaweedFS is not on PATH"
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    identity = {"accessKey": KEYS["access_key_id"], "secretKey": KEYS["secret_access_key"]}
    identities = [{"name": "north", "credentials": [identity], "actions": ["Admin"]}]
    (config := folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.{kind}": _free_port() for part in parts for kind in ("port", "port.grpc")}
    command = [
        *(weed, "server", "-s3", f"-dir={folder}", f"-s3.config={config}", "-volume.max=50"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0", "-master.telemetry=false"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    options = KEYS | {"endpoint": f"http://127.0.0.1:{ports['s3.port']}"}
    client = _client(options["endpoint"])

    def takes_objects():
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="north-fedq")
        with suppress(BotoCoreError, ClientError):
            return client.put_object(Bucket="north-fedq", Key="ready", Body=b"yes")

    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_for(takes_objects)
        yield options
    finally:
        server.kill()
        server.wait()
