"""A fake Hub on the loopback interface, with the routes that huggingface_hub 1.x and 2.x use."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_madeUpForTheTests"
REPO_PATTERN = r"([\w.-]+/[\w.-]+)"
REQUEST_ID = "Root=1-65f1c0de-0123456789abcdef01234567;5f0c7a52-1d3e-4b7a-9c11-2e6d8f4a9b30"
ERROR_MESSAGES = {
    400: "Your push was rejected because it contains files larger than 50GB",
    403: "Private repository storage limit reached, please upgrade your plan",
    429: "You have exceeded the rate limit for repository commits",
}


class HttpError(Exception):
    """An error reply. Like the Hub, the server sends `message` both in a header and in the body."""

    def __init__(self, status, message, code=None, **body):
        self.status, self.body = status, {"error": message, **body}
        self.headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    """The files at each commit, oldest first."""
    tags: dict = field(default_factory=dict)

    def resolve_revision(self, revision):
        if revision in (None, "main"):
            return list(self.commits)[-1]
        if revision not in self.commits and revision not in self.tags:
            raise HttpError(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return self.tags.get(revision, revision)

    def get_files(self, revision=None):
        return self.commits[self.resolve_revision(revision)]

    def add_commit(self, files):
        commit = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class HubServer(ThreadingHTTPServer):
    """
    Attributes:
        failures: The status with which a route replies, by the name of its handler. Each is in `ERROR_MESSAGES`.
        stalled_routes: The names of the handlers that do not reply until `reset`.
        has_stalled: Set once a request has reached one of them.
        downloads: The paths of all downloaded files.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_released = threading.Event()
        self.reset()

    def reset(self):
        self.repos, self.blobs, self.downloads = {}, {}, []
        self.failures, self.stalled_routes = {}, set()
        self.is_released.set()
        self.is_released, self.has_stalled = threading.Event(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            route, arguments = self.find_route()
            if route in self.server.stalled_routes:
                is_released = self.server.is_released
                self.server.has_stalled.set()
                is_released.wait()
                return
            if route in self.server.failures:
                raise HttpError(self.server.failures[route], ERROR_MESSAGES[self.server.failures[route]])
            status, (content, headers) = 200, getattr(self, route)(*arguments)
        except HttpError as error:
            status, content, headers = error.status, error.body, error.headers
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "X-Request-Id": REQUEST_ID, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

    def log_message(self, *args):
        pass

    def find_route(self):
        for methods, pattern, route in ROUTES:
            match = re.fullmatch(pattern, unquote(urlsplit(self.path).path))
            if match and self.command in methods:
                return route, match.groups()
        raise HttpError(404, "Entry not found", "EntryNotFound")

    def get_repo(self, name):
        if name not in self.server.repos or self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise HttpError(404, "Repository not found", "RepoNotFound")
        return self.server.repos[name]

    def get_user(self):
        return {"name": "me", "orgs": []}, {}

    def create_repo(self):
        request = json.loads(self.body)
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        reply = {"url": f"{self.server.url}/{name}"}
        if name in self.server.repos:
            raise HttpError(409, "You already created this model repo", **reply)
        # huggingface_hub 1.x sends `private`, and later releases `visibility`.
        self.server.repos[name] = Repo(private=bool(request.get("private")) or request.get("visibility") == "private")
        return reply, {}

    def validate_yaml(self):
        return {}, {}

    def get_upload_modes(self, name):
        self.get_repo(name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".png")) else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]}, {}

    def get_upload_urls(self):
        blobs = json.loads(self.body)["objects"]
        for blob in blobs:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blob/{blob['oid']}"}}
        return {"objects": blobs}, {}

    def upload_blob(self, object_id):
        self.server.blobs[object_id] = self.body
        return {}, {}

    def create_commit(self, name):
        repo = self.get_repo(name)
        files, head = dict(repo.get_files()), repo.resolve_revision("main")
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise HttpError(412, "A commit has happened since. Please refresh and try again.")
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        commit = repo.add_commit(files)
        return {"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit}, {}

    def create_tag(self, name, revision):
        repo, tag = self.get_repo(name), json.loads(self.body)["tag"]
        if tag in repo.tags:
            raise HttpError(409, "Tag reference exists already")
        repo.tags[tag] = repo.resolve_revision(revision)
        return {}, {}

    def delete_tag(self, name, tag):
        del self.get_repo(name).tags[tag]
        return {}, {}

    def get_info(self, name, revision):
        repo = self.get_repo(name)
        files = repo.get_files(revision)
        card = files.get("README.md", b"")
        return {
            "id": name,
            "sha": repo.resolve_revision(revision),
            "private": repo.private,
            "siblings": [{"rfilename": path} for path in files],
            "cardData": yaml.safe_load(card.split(b"---")[1]) if card.startswith(b"---") else None,
        }, {}

    def list_files(self, name, revision):
        return [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in self.get_repo(name).get_files(revision).items()
        ], {}

    def download_file(self, name, revision, path):
        repo = self.get_repo(name)
        content = repo.get_files(revision).get(path)
        if content is None:
            raise HttpError(404, "Entry not found", "EntryNotFound")
        self.server.downloads.append(path)
        return content, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": repo.resolve_revision(revision)}


ROUTES = [
    ("GET", "/api/whoami-v2", "get_user"),
    ("POST", "/api/repos/create", "create_repo"),
    ("POST", "/api/validate-yaml", "validate_yaml"),
    ("POST", f"/api/models/{REPO_PATTERN}/preupload/main", "get_upload_modes"),
    ("POST", r"/.+\.git/info/lfs/objects/batch", "get_upload_urls"),
    ("PUT", "/blob/(.+)", "upload_blob"),
    ("POST", f"/api/models/{REPO_PATTERN}/commit/main", "create_commit"),
    ("POST", f"/api/models/{REPO_PATTERN}/tag/(.+)", "create_tag"),
    ("DELETE", f"/api/models/{REPO_PATTERN}/tag/(.+)", "delete_tag"),
    ("GET", f"/api/models/{REPO_PATTERN}(?:/revision/(.+))?", "get_info"),
    ("GET", f"/api/models/{REPO_PATTERN}/tree/([^/]+)", "list_files"),
    ("GET HEAD", f"/{REPO_PATTERN}/resolve/([^/]+)/(.+)", "download_file"),
]
