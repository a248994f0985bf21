"""An S3 server on loopback that counts what it sends, and fails the requests that a test chooses."""

import contextlib
import os
import threading
import uuid
from unittest import mock

import fsspec
import pytest
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@contextlib.contextmanager
def client_of(endpoint):
    """Sends this process's s3:// URLs to `endpoint`, with made-up keys. Nothing else is asked for keys or a region."""
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "no_proxy": "127.0.0.1",
    }
    options = {"endpoint_url": endpoint, "key": "made-up", "secret": "made-up"}
    with mock.patch.dict(os.environ, variables), mock.patch.dict(fsspec.config.conf, {"s3": options}):
        yield


class QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class Server:
    def __init__(self):
        self._app = create_backend_app("s3")
        # S3 decides a conditional write in one step, and moto in two.
        self._turn = threading.Lock()
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True, request_handler=QuietHandler)
        self.endpoint = f"http://127.0.0.1:{self.http.port}"
        self.reset()

    def reset(self):
        self.requests = []
        self.sent_bytes = 0
        # Whether the latest of `requests` is denied, and whether it is carried out all the same.
        self.denies = lambda method, path: False
        self.carries_out_denied = False

    def files(self, url):
        """The size of each file of a folder."""
        listing = fsspec.filesystem("s3").ls(url, detail=True, refresh=True)
        return {each["name"].rpartition("/")[2]: each["size"] for each in listing}

    @Request.application
    def _answer(self, request):
        with self._turn:
            self.requests.append((request.method, request.path))
            denied = self.denies(request.method, request.path)
            if denied and not self.carries_out_denied:
                request.get_data()
                return Response(DENIED, 403)
            response = Response.from_app(self._app, request.environ, buffered=True)
            if denied:
                return Response(DENIED, 403)
            self.sent_bytes += len(response.get_data())
            return response


@pytest.fixture(scope="module")
def running_server():
    server = Server()
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    with client_of(server.endpoint):
        fsspec.filesystem("s3").mkdir("runs")
        yield server
    server.http.shutdown()


@pytest.fixture
def s3(running_server):
    running_server.reset()
    return running_server


@pytest.fixture
def s3_url(s3):
    return f"s3://runs/{uuid.uuid4().hex}/step-1"
