"""Task checkpoints on the Hugging Face Hub. Nothing here imports torch, and only the upload process draws plots."""

from hf_cflat.hub.repository import HubRepo
from hf_cflat.hub.task_upload import TaskUpload
from hf_cflat.hub.upload_queue import UploadQueue

__all__ = ["HubRepo", "TaskUpload", "UploadQueue"]
