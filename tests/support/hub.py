"""A loopback stand-in for the download APIs of Hugging Face and ModelScope."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_REPO = r"(?P<kind>model|dataset)s/(?P<name>[^/]+/[^/]+)"


class Hub:
    """`repos` maps a kind and a name to files. `fetched` and `agents` record what the clients asked for and said."""

    def __init__(self):
        self.repos, self.fetched, self.agents, self.unknown = {}, [], [], []
        self.commits = {}  # Every version of every repository, by its hash.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, kind, name, files):
        self.repos[kind, name] = {
            path: data.encode() if isinstance(data, str) else data for path, data in files.items()
        }
        self.commits[_commit(self.repos[kind, name])] = self.repos[kind, name]

    def environment(self, folder):
        """For a process whose clients use this server, no tokens, and caches in `folder`."""
        own = ("HF_", "HUGGING", "MODELSCOPE_", "TRANSFORMERS_", "INTRA_CLOUD", "INTER_CLOUD")
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(own) and not name.lower().endswith("_proxy")
        }
        return kept | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(folder / "huggingface"),
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_CACHE": str(folder / "modelscope"),
            "MODELSCOPE_HOME": str(folder / "modelscope-home"),
            "OARLOCK_CACHE": str(folder / "oarlock"),
        }


def _sha1(data):
    return hashlib.sha1(data).hexdigest()


def _commit(files):
    return _sha1(repr(files).encode())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        hub.agents.append(self.headers["User-Agent"])
        routes = {
            rf"/api/v1/{_REPO}/repo/(files|tree)": self._modelscope_list,
            rf"/api/v1/{_REPO}/repo": self._modelscope_file,
            rf"/api/{_REPO}(/revision/(?P<revision>\w+))?": self._info,
            rf"/api/{_REPO}/tree/(?P<revision>\w+)": self._tree,
            r"/((?P<kind>dataset)s/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>\w+)/(?P<path>.+)": self._file,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, unquote(url.path)):
                self.files = hub.repos.get((match["kind"] or "model", match["name"]))
                if self.files is None:
                    return self._send(b'{"Message": "Not found"}', 404, {"X-Error-Code": "RepoNotFound"})
                if (revision := match.groupdict().get("revision")) not in (None, "main"):
                    self.files = hub.commits.get(revision)
                if self.files is None:
                    return self._send(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
                self.commit = _commit(self.files)
                return answer(match.groupdict() | dict(parse_qsl(url.query)))
        hub.unknown.append(self.path)
        self._send(b"{}", 404)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

    def _info(self, asked):
        self._json({"id": asked["name"], "sha": self.commit, "siblings": [{"rfilename": path} for path in self.files]})

    def _tree(self, asked):
        self._json(
            [{"type": "file", "path": path, "size": len(data), "oid": _sha1(data)} for path, data in self.files.items()]
        )

    def _file(self, asked):
        data = self.files.get(asked["path"])
        if data is None:
            return self._send(b"{}", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit})
        if self.command == "GET":
            self.server.hub.fetched.append(asked["path"])
        self._send(data, 200, {"ETag": f'"{_sha1(data)}"', "X-Repo-Commit": self.commit})

    def _modelscope_list(self, asked):
        folders = sorted({path.rpartition("/")[0] for path in self.files} - {""})
        entries = [{"Path": folder, "Type": "tree", "Size": 0} for folder in folders] + [
            {"Path": path, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for path, data in self.files.items()
        ]
        entries = [entry for entry in entries if "Root" not in asked or entry["Path"].startswith(asked["Root"] + "/")]
        size, page = int(asked.get("PageSize", 3000)), int(asked.get("PageNumber", 1))
        self._json({"Code": 200, "Success": True, "Data": {"Files": entries[(page - 1) * size : page * size]}})

    def _modelscope_file(self, asked):
        self._file({"path": asked["FilePath"]})

    def _json(self, value):
        self._send(json.dumps(value).encode(), 200, {"Content-Type": "application/json"})

    def _send(self, body, status, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
