import http.client
import os


def get(path):
    connection = http.client.HTTPConnection("127.0.0.1", int(os.environ["HEALTH_PORT"]), timeout=30)
    connection.request("GET", path)
    answer = connection.getresponse()
    return answer.status, answer.read().strip()


assert get("/health") == (200, b"ok")
assert get("/missing")[0] == 404
