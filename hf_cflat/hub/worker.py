"""The upload process of an `UploadQueue`. It reads requests from stdin and writes one reply to stdout for each.

Both are pickles, exchanged over pipes with the parent process only.
"""

import os
import pickle
import sys
import threading
from queue import SimpleQueue

from hf_cflat.errors import InputError, SaveError
from hf_cflat.hub.repository import HubRepo
from hf_cflat.hub.task_upload import TaskUpload


def _read_requests(requests: SimpleQueue[tuple[HubRepo, TaskUpload]]) -> None:
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(1)  # The pipe closes when the parent ends, even by SIGKILL.


def _serve_requests() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library's print must not corrupt a reply.
    requests: SimpleQueue[tuple[HubRepo, TaskUpload]] = SimpleQueue()
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()
    while True:
        repo, upload = requests.get()
        reply: str | Exception | None
        try:
            reply = repo.push(upload)
        except (InputError, SaveError) as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve_requests()
