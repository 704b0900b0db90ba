"""A Hugging Face Hub in memory. Downloads go through a loopback server, and uploads through mocks."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import CommitOperationAdd, HfApi, RepoUrl, constants

REPOSITORY = "me/model"


@pytest.fixture(name="hub")
def start_hub(monkeypatch, tmp_path_factory):
    with MockHub(monkeypatch, tmp_path_factory.mktemp("hub-cache")) as hub:
        yield hub
        hub.shutdown()


class MockHub(ThreadingHTTPServer):
    """It has one repository. `commits` maps each hash to its files, and `refs` each name to a hash."""

    def __init__(self, monkeypatch, cache_directory):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.commits = {}
        self.refs = {}
        self.downloaded_names = []
        self.is_private = None
        endpoint = f"http://127.0.0.1:{self.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 30,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(HfApi, "create_repo", self.create_repository)
        monkeypatch.setattr(HfApi, "create_commit", self.create_commit)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def files(self):
        """The content of each file in the latest commit."""
        return self.commits.get(self.refs.get("main"), {})

    def create_repository(self, repository, *, private, exist_ok):
        assert repository == REPOSITORY and exist_ok
        if self.is_private is None:
            self.is_private = private
        return RepoUrl(repository)

    def create_commit(self, repository, operations, commit_message):
        files = dict(self.files)
        for operation in operations:
            if isinstance(operation, CommitOperationAdd):
                files[operation.path_in_repo] = Path(operation.path_or_fileobj).read_bytes()
            else:
                del files[operation.path_in_repo]
        self.commit_files(files)

    def commit_directory(self, directory):
        paths = (path for path in directory.rglob("*") if path.is_file())
        return self.commit_files(
            {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        )

    def commit_files(self, files):
        commit_hash = self.refs["main"] = f"{len(self.commits) + 1:040x}"
        self.commits[commit_hash] = files
        return commit_hash


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        pattern = rf"(/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)(?:/(.+))?)?"
        match = re.fullmatch(pattern, self.path.partition("?")[0])
        if match is None:
            return self.send_body(None, {"X-Error-Code": "RepoNotFound"})
        _, route, revision, name = match.groups()
        commit_hash = hub.refs.get(unquote(revision or "main"), revision)
        if revision and commit_hash not in hub.commits:
            return self.send_body(None, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits.get(commit_hash, {})
        if route == "resolve":
            headers = {"X-Repo-Commit": commit_hash}
            if name not in files:
                return self.send_body(None, headers | {"X-Error-Code": "EntryNotFound"})
            if self.command == "GET":
                hub.downloaded_names.append(name)
            return self.send_body(files[name], headers | {"ETag": hashlib.sha1(files[name]).hexdigest()})
        if route == "tree":
            result = [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
        else:
            siblings = [{"rfilename": path} for path in files]
            result = {"id": REPOSITORY, "sha": commit_hash, "private": hub.is_private, "siblings": siblings}
        return self.send_body(json.dumps(result).encode(), {})

    do_HEAD = do_GET

    def send_body(self, body, headers):
        self.send_response(404 if body is None else 200)
        for name, value in (headers | {"Content-Length": len(body or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
