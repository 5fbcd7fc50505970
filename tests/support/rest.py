"""As much of Paimon's REST catalog as reading one table needs, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def catalog(table, answers):
    """Yield the catalog's options. `answers` holds the replies to "token" and "auth"."""

    def stored(path):
        return json.loads(table.file_io.read_file_utf8(f"{table.table_path}/{path}"))

    snapshot = stored(f"snapshot/snapshot-{table.snapshot_manager().get_latest_snapshot().id}")
    schema = stored("schema/schema-0")
    schema["options"]["query-auth.enabled"] = "true"
    counts = dict.fromkeys(
        ("recordCount", "fileSizeInBytes", "fileCount", "lastFileCreationTime"), 0
    )
    name = table.identifier.get_table_name()
    described = {"id": "1", "name": name, "path": table.table_path, "isExternal": False}
    fixed = {
        "config": {"defaults": {}},
        name: {**described, "schemaId": 0, "schema": schema},
        "snapshot": {"snapshot": {"snapshot": snapshot, **counts}},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.dumps((fixed | answers)[self.path.partition("?")[0].rpartition("/")[2]])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "metastore": "rest",
                "uri": f"http://127.0.0.1:{server.server_port}",
                "warehouse": "lake",
                "token.provider": "bear",
                "token": "bearer-secret",
                "data-token.enabled": "true",
            }
        finally:
            server.shutdown()
