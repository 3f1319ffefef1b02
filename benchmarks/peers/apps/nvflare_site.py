"""The workload on NVFlare's Client API."""

from nvflare import client

client.init()
while client.is_running():
    update = {name: tensor + 1 for name, tensor in client.receive().params.items()}
    client.send(client.FLModel(params=update))
