"""An S3 server on loopback, moto's, behind a link that can be slow or drop connections."""

import asyncio
import contextlib
import json
import logging
import math
import os
import subprocess
import sys
import time

SOUND = {"latency_s": 0, "bytes_per_s": math.inf, "drop_every": 0, "stall_every": 0}
STALL_S = 2


class Link:
    def __init__(self, port):
        self.port, self.settings = port, SOUND
        self.counts = {"requests": 0, "bytes": 0, "dropped": 0, "stalled": 0}
        self.free_at = 0

    def is_due(self, fault):
        return self.settings[fault] and self.counts["requests"] % self.settings[fault] == 0

    async def serve(self, from_client, to_client):
        """moto ends a connection after each reply."""
        from_server, to_server = await asyncio.open_connection(
            "127.0.0.1", self.port, limit=1 << 20
        )
        with contextlib.suppress(ConnectionError):
            request = await from_client.read(1 << 16)
            self.counts["requests"] += 1
            drops, stalls = self.is_due("drop_every"), self.is_due("stall_every")
            self.counts["stalled"] += stalls
            await asyncio.sleep(self.settings["latency_s"] + STALL_S * stalls)
            sending = asyncio.create_task(self.send(request, from_client, to_server))
            if drops:  # in the middle of a download, and else before the reply
                self.counts["dropped"] += 1
                reply = await from_server.read() if request.startswith(b"GET") else b""
                to_client.write(reply[: len(reply) // 2])
            else:
                await self.reply(from_server, to_client)
            sending.cancel()
        to_server.close(), to_client.close()

    async def send(self, data, source, target):
        with contextlib.suppress(ConnectionError):
            while data:
                target.write(data)
                data = await source.read(1 << 18)

    async def reply(self, source, target):
        while data := await source.read(1 << 18):
            self.counts["bytes"] += len(data)
            now = time.monotonic()
            self.free_at = max(self.free_at, now) + len(data) / self.settings["bytes_per_s"]
            await asyncio.sleep(self.free_at - now)
            target.write(data)
            await target.drain()


async def main():
    from moto.server import ThreadedMotoServer

    logging.disable()
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    link = Link(server.get_host_and_port()[1])
    listener = await asyncio.start_server(link.serve, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        link.settings = SOUND | json.loads(line)
        print(json.dumps(link.counts), flush=True)
    os._exit(0)


class ObjectStore:
    """It has one bucket, `data`."""

    def __init__(self):
        import s3fs

        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=pipe,
            stdout=pipe,
            text=True,
            env={**os.environ, "LD_PRELOAD": "", "AWS_EC2_METADATA_DISABLED": "true"},
        )
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{int(self._process.stdout.readline())}",
            "key": "test",
            "secret": "test",
            "client_kwargs": {"region_name": "eu-west-1"},
        }
        self.files = s3fs.S3FileSystem(**self.options, skip_instance_cache=True)
        self.files.mkdir("data")

    def upload(self, folder, name):
        self.files.put(f"{folder}/", f"data/{name}", recursive=True)
        return f"s3://data/{name}"

    def _set(self, settings):
        print(json.dumps(settings), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    @contextlib.contextmanager
    def link(self, **settings):
        """Yields a dict that afterwards counts what went over it."""
        before, grown = self._set(settings), {}
        try:
            yield grown
        finally:
            grown.update({name: count - before[name] for name, count in self._set({}).items()})

    def close(self):
        self._process.kill()
        self._process.communicate()


if __name__ == "__main__":
    asyncio.run(main())
