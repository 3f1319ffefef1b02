"""An S3 server on loopback, with the bucket north-fedq."""

from contextlib import contextmanager

import boto3
from moto.server import ThreadedMotoServer

KEYS = {"access_key_id": "north", "secret_access_key": "not-a-secret", "region": "us-east-1"}


@contextmanager
def s3_server():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        client = boto3.client(
            "s3",
            endpoint_url="http://{}:{}".format(*server.get_host_and_port()),
            aws_access_key_id=KEYS["access_key_id"],
            aws_secret_access_key=KEYS["secret_access_key"],
            region_name=KEYS["region"],
        )
        client.create_bucket(Bucket="north-fedq")
        yield client
        # Its contents outlive the server, and would meet the next test in this process.
        for each in client.list_objects_v2(Bucket="north-fedq").get("Contents", []):
            client.delete_object(Bucket="north-fedq", Key=each["Key"])
    finally:
        server.stop()
