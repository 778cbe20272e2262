import logging
import threading
import uuid

import pytest

from tests.pipeline.helpers import build_s3_environment


@pytest.fixture
def small_chunks(monkeypatch):
    """Use store chunks of about 256 rows and tasks of two chunks, so that a small input has many of both."""
    monkeypatch.setattr("patchfold.storage.store.array_layout._CHUNK_BYTES", 2048)
    monkeypatch.setattr("patchfold.pipeline.execution.plan._TASK_ROWS", 512)


#: Hooks receive each request's WSGI environment, which they may modify, and may return (status, error code).
S3_HOOKS = []


@pytest.fixture(scope="session")
def s3_server():
    """Yield the endpoint URL of a moto S3 server on the loopback interface."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    service = DomainDispatcherApplication(create_backend_app)

    def handle_request(request, start_response):
        for hook in list(S3_HOOKS):
            if error_response := hook(request):
                request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
                start_response(error_response[0], [("Content-Type", "application/xml")])
                return [f"<Error><Code>{error_response[1]}</Code><Message>Refused</Message></Error>".encode()]
        return service(request, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, handle_request, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """Yield the URL of an empty bucket on `s3_server`, with the AWS environment variables set for it."""
    import s3fs

    for name, value in build_s3_environment(s3_server).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    url = f"s3://bucket-{uuid.uuid4().hex}"
    s3fs.S3FileSystem().mkdir(url)
    yield url
    S3_HOOKS.clear()
    s3fs.S3FileSystem.clear_instance_cache()
