"""What the tests' stand-ins for the Hub share."""

import http.server


class QuietHandler(http.server.BaseHTTPRequestHandler):
    def answer(self, content, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *args):
        pass
